"""Loading and the step take turns on one simulated resource, so the loop waits and nothing can overlap."""

import multiprocessing
import random
import time

from torch.utils.data import DataLoader, Dataset

from benchmarks.workloads.support import Workload

# A turn that is asked for this soon counts from the end of the last. Workers would hide such gaps, and really gain.
_GRACE_SECONDS = 0.005


class Lane(Dataset[int]):
    def __init__(self) -> None:
        self._free_at = multiprocessing.Value("d", 0.0)

    def occupy(self, mean_seconds: float) -> None:
        with self._free_at.get_lock():
            now, free_at = time.monotonic(), self._free_at.value
            start = free_at if now < free_at + _GRACE_SECONDS else now
            end = self._free_at.value = start + mean_seconds * random.SystemRandom().uniform(0.7, 1.3)
        time.sleep(max(0, end - now))

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> int:
        self.occupy(0.01)
        return index


def build() -> Workload:
    lane = Lane()
    return DataLoader(lane), lambda _batch: lane.occupy(0.02)
