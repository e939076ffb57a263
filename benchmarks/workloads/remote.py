"""Simulated network storage: bound by latency, so it wants far more workers than cores."""

import time

import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.workloads.support import Workload, paced


class Remote(Dataset):
    def __len__(self) -> int:
        return 50_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        self.wait(index)
        return torch.full((3, 32, 32), float(index)), index

    def wait(self, index: int) -> None:
        time.sleep(0.025)


def build() -> Workload:
    return DataLoader(Remote(), batch_size=8, shuffle=True), paced(20)
