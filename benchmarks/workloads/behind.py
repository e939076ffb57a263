"""A simulated device works for 100 ms after each launch, which hides the loading."""

import time
from typing import Any

from torch.utils.data import DataLoader

from benchmarks.workloads.remote import Remote
from benchmarks.workloads.support import Workload


def build() -> Workload:
    free_at = 0.0

    def step(_batch: Any) -> None:
        nonlocal free_at
        time.sleep(max(0, free_at - time.perf_counter()))
        free_at = time.perf_counter() + 0.1

    return DataLoader(Remote(), batch_size=2), step
