"""Nothing to gain, and every step costs 2 s. Steps are tallied in the file that STEP_TALLY names."""

import os
import time
from typing import Any

from torch.utils.data import DataLoader

from benchmarks.workloads.photos import Photos
from benchmarks.workloads.support import Workload


def step(_batch: Any) -> None:
    with open(os.environ.get("STEP_TALLY", os.devnull), "ab") as tally:
        tally.write(b".")
    time.sleep(2)


def build() -> Workload:
    return DataLoader(Photos(), batch_size=2, shuffle=True), step
