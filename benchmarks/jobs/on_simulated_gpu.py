"""`python -m benchmarks.jobs.on_simulated_gpu STEPS_A_LOAD QUEUE SEED SECONDS WORKERS [LATER]`.

LATER is the steps a load in the second half.
"""

import json
import multiprocessing
import random
import sys
import time
from typing import Any

from torch.utils.data import DataLoader, Dataset

from benchmarks.workloads.support import simulated_gpu

STEP_SECONDS = 0.05


class Stored(Dataset[int]):
    """Storage whose answers take `seconds`, give or take a tenth."""

    def __init__(self, seconds: float, seed: int) -> None:
        self.seconds, self._seed = seconds, seed

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> int:
        time.sleep(self.seconds * random.Random(f"{self._seed} {index}").uniform(0.9, 1.1))
        return index


def main(steps_a_load: str, queue: str, seed: str, seconds: str, own_workers: str, later: str = "") -> None:
    gpu, dataset = simulated_gpu(), Stored(float(steps_a_load) * STEP_SECONDS, int(seed))
    began, half = time.perf_counter(), dict[str, Any]()
    for _ in DataLoader(dataset, num_workers=int(own_workers)):
        gpu.step(STEP_SECONDS, queue)
        now, workers = time.perf_counter(), len(multiprocessing.active_children())
        if now - began > float(seconds):
            break
        if not half and now - began > float(seconds) / 2:
            half = {"at": gpu.free_at, "idle": gpu.idle_seconds, "workers": workers}
            dataset.seconds = float(later or steps_a_load) * STEP_SECONDS
    idle = (gpu.idle_seconds - half["idle"]) / (gpu.free_at - half["at"])
    print(json.dumps({"idle": idle, "workers": workers, "workers_at_half": half["workers"]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
