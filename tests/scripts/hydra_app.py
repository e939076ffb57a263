"""A Hydra application whose fixed run folder gets its YAML files rewritten and its log appended to at each start."""

import logging
import time
from pathlib import Path

import hydra
import torch
from torch.utils.data import DataLoader
from workload import Classifier, Points, report

log = logging.getLogger(__name__)


@hydra.main(version_base="1.3", config_path=".", config_name="hydra_app")
def main(config):
    checkpoint = Path(config.out) / "last.pt"
    model = Classifier(config.step_sleep)
    if checkpoint.exists():
        model.load_state_dict(torch.load(checkpoint))
    loader = DataLoader(Points(config.size, config.sample_sleep), config.batch_size, shuffle=True, num_workers=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = 0
    started = time.perf_counter()
    for epoch in range(config.epochs):
        for batch in loader:
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()
            step += 1
            if step % config.save_every == 0:
                torch.save(model.state_dict(), checkpoint)
        log.info("finished epoch %d", epoch)
    torch.save(model.state_dict(), checkpoint)
    report(model, time.perf_counter() - started)


if __name__ == "__main__":
    main()
