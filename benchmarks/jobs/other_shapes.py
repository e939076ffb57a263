"""`python -m benchmarks.jobs.other_shapes SHAPE [by-hand]`. Reads and steps are simulated."""

import json
import sys
import time
import warnings
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset


class Reads(Dataset):
    def __init__(self, count: int, seconds: float) -> None:
        self.count, self.seconds = count, seconds

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(self.seconds)
        return torch.full((8,), float(index))


def workers(count: int) -> dict[str, Any]:
    return {"num_workers": count, "persistent_workers": True} if "by-hand" in sys.argv else {}


def slow_validation() -> None:
    training = DataLoader(Reads(480, 0.008), 8, shuffle=True, num_workers=4, persistent_workers=True)
    validation = DataLoader(Reads(480, 0.008), 8, **workers(16))
    for _ in range(20):
        for _ in training:
            time.sleep(0.025)
        for _ in validation:
            time.sleep(0.005)


def two_loaders() -> None:
    labelled = DataLoader(Reads(100_000, 0.0002), 4, shuffle=True, **workers(1))
    unlabelled = DataLoader(Reads(100_000, 0.003), 28, shuffle=True, **workers(6))
    for _ in islice(zip(labelled, unlabelled, strict=False), 1500):
        time.sleep(0.02)


def inference() -> None:
    for _ in DataLoader(Reads(2400, 0.005), 4, **workers(4)):
        time.sleep(0.008)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", message="This DataLoader will create")
    began = time.perf_counter()
    globals()[sys.argv[1]]()
    print(json.dumps({"speed": 1 / (time.perf_counter() - began)}))
