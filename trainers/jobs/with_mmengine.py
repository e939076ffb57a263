"""A Runner, which builds the loader from a config, and seeds workers by the count in that config."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dataset import BaseDataset
from mmengine.model import BaseModel
from mmengine.runner import Runner
from PIL import Image
from support import BATCH_SIZE, EPOCHS, classifier, report, slowly

seen: list[int] = []


class Pictures(BaseDataset):
    def load_data_list(self) -> list[dict[str, Any]]:
        return [{"path": str(path), "number": int(path.stem)} for path in sorted(Path("data").rglob("*.png"))]


def load_and_flip(sample: dict[str, Any]) -> dict[str, Any]:
    pixels = torch.tensor(np.asarray(Image.open(slowly(sample["path"])))).permute(2, 0, 1) / 255
    return {"pixels": pixels.flip(2) if np.random.rand() < 0.5 else pixels, "numbers": sample["number"]}


class Model(BaseModel):
    def __init__(self) -> None:
        super().__init__()
        self.layers = classifier()

    def forward(self, pixels: torch.Tensor, numbers: torch.Tensor, mode: str) -> dict[str, torch.Tensor]:
        seen.extend(numbers.tolist())
        return {"loss": torch.nn.functional.cross_entropy(self.layers(pixels), numbers % 2)}


if __name__ == "__main__":
    torch.manual_seed(0)
    runner = Runner(
        Model(),
        work_dir="out",
        train_dataloader={
            "dataset": Pictures(pipeline=[load_and_flip]),
            "batch_size": BATCH_SIZE,
            "num_workers": 0,
            "sampler": {"type": "DefaultSampler", "shuffle": True},
            "collate_fn": {"type": "default_collate"},
        },
        train_cfg={"by_epoch": True, "max_epochs": EPOCHS},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
        default_hooks={"checkpoint": {"type": "CheckpointHook", "interval": 20}},
        randomness={"seed": 0},
    )
    report(runner.train(), seen)
