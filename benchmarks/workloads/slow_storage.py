"""Simulated storage that needs more workers than any rule gives, under a step that keeps retaking the GIL."""

import time

from torch.utils.data import DataLoader

from benchmarks.workloads.remote import Remote
from benchmarks.workloads.support import Workload, paced


class Shifting(Remote):
    def wait(self, index: int) -> None:
        time.sleep(0.003 if index < 8000 else 0.018)


class Objects(Remote):
    def __len__(self) -> int:
        return 200_000


def shifting() -> Workload:
    """Six times slower from the thousandth batch on."""
    return DataLoader(Shifting(), batch_size=8), paced(20, launches=1500)


def objects() -> Workload:
    return DataLoader(Objects(), batch_size=32, shuffle=True, num_workers=4), paced(20, launches=1500)
