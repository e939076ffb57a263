"""One read in 50 takes fifty times as long, and holds up every batch behind it."""

import time

from torch.utils.data import DataLoader

from benchmarks.workloads.remote import Remote
from benchmarks.workloads.support import Workload, paced


class Outliers(Remote):
    def wait(self, index: int) -> None:
        time.sleep(0.15 if index % 50 == 0 else 0.003)


def build() -> Workload:
    return DataLoader(Outliers(), batch_size=8, shuffle=True), paced(20)
