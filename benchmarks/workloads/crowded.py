"""Simulated storage that serves six readers at once, and delivers less in total to more."""

import os
import time
import uuid

from torch.utils.data import DataLoader

from benchmarks.workloads.remote import Remote
from benchmarks.workloads.support import Workload, data_folder, paced

READ_SECONDS, BEST_READERS = 0.018, 6


class Crowded(Remote):
    def __init__(self) -> None:
        self.readers = data_folder("crowded", lambda _folder: None)

    def wait(self, index: int) -> None:
        # Each read leaves a file named for when it ends, so one left by a killed worker stops counting.
        now = time.time()
        others = sum(float(name.partition("-")[0]) > now for name in os.listdir(self.readers))
        seconds = READ_SECONDS * max(1, (others + 1) / BEST_READERS) ** 2
        marker = self.readers / f"{now + seconds}-{uuid.uuid4().hex}"
        marker.touch()
        time.sleep(seconds)
        marker.unlink(missing_ok=True)


def build() -> Workload:
    dataset = Crowded()
    for marker in dataset.readers.iterdir():
        marker.unlink(missing_ok=True)
    return DataLoader(dataset, batch_size=8, shuffle=True), paced(20)
