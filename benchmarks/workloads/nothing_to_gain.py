"""Loops that no setting speeds up, where all that a tuner can do is cost time."""

from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.workloads.support import Workload, paced


def _rows(workers: int = 0) -> DataLoader[Any]:
    return DataLoader(TensorDataset(torch.zeros(400_000, 8)), batch_size=4, shuffle=True, num_workers=workers)


def step_1ms() -> Workload:
    return _rows(), paced(1)


def step_10ms() -> Workload:
    return _rows(), paced(10)


def step_10ms_workers() -> Workload:
    return _rows(2), paced(10)
