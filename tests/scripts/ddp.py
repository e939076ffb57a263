"""Data-parallel training over gloo, for torchrun. Every rank logs; rank 0 saves, by renaming a draft."""

import time
from pathlib import Path

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from workload import Classifier, Points, make_parser, report


def save(model, out):
    if distributed.get_rank() == 0:
        torch.save(model.state_dict(), out / "last.pt.tmp")
        (out / "last.pt.tmp").replace(out / "last.pt")


def main():
    args = make_parser().parse_args()
    distributed.init_process_group("gloo")
    out = Path(args.out)
    out.mkdir(parents=True, exist_ok=True)
    model = Classifier(args.step_sleep)
    if (out / "last.pt").exists():
        model.load_state_dict(torch.load(out / "last.pt"))
    parallel = DistributedDataParallel(model)
    dataset = Points(args.size, args.sample_sleep)
    sampler = DistributedSampler(dataset, seed=0)
    loader = DataLoader(dataset, batch_size=args.batch_size, sampler=sampler, num_workers=0)
    optimizer = torch.optim.SGD(parallel.parameters(), lr=0.1)
    step = 0
    started = time.perf_counter()
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            parallel(**batch)["loss"].backward()
            optimizer.step()
            step += 1
            if step % args.save_every == 0:
                save(model, out)
        with (out / "train.log").open("a") as log:
            print(f"rank {distributed.get_rank()} finished epoch {epoch}", file=log)
    save(model, out)
    if distributed.get_rank() == 0:
        report(model, time.perf_counter() - started)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
