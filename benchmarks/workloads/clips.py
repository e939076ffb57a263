"""Large, randomly augmented clips with Python work per sample: needs processes and a cheap hand-over."""

import random
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.workloads.support import Workload, paced


class Clips(Dataset):
    def __init__(self) -> None:
        self.frames = torch.randint(0, 256, (24, 3, 256, 256), dtype=torch.uint8)

    def __len__(self) -> int:
        return 20_000

    def __getitem__(self, index: int) -> dict[str, Any]:
        track = [random.random() for _ in range(30_000)]
        start = random.randrange(8)
        return {"video": self.frames[start : start + 16].float(), "motion": sum(x * x for x in track)}


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    return {"video": [each["video"] for each in samples], "motion": torch.tensor([each["motion"] for each in samples])}


def build() -> Workload:
    return DataLoader(Clips(), batch_size=4, shuffle=True, collate_fn=collate), paced(20)
