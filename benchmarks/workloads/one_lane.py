"""Loading and the step take turns on one simulated resource, so the loop waits and nothing can overlap."""

import fcntl
import random
import time

from torch.utils.data import DataLoader, Dataset

from benchmarks.workloads.support import Workload, data_folder


def _occupy(mean_seconds: float) -> None:
    with (data_folder("one_lane", lambda folder: (folder / "lock").touch()) / "lock").open() as lane:
        fcntl.flock(lane, fcntl.LOCK_EX)
        time.sleep(mean_seconds * random.SystemRandom().uniform(0.7, 1.3))


class Queueing(Dataset[int]):
    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> int:
        _occupy(0.01)
        return index


def build() -> Workload:
    return DataLoader(Queueing()), lambda _batch: _occupy(0.02)
