"""Simulated slow storage, with each of five traits that are common and need no caution."""

import logging
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.workloads.support import Workload, data_folder, paced

SIZE, READ_SECONDS = 100_000, 0.004
_LOG = logging.getLogger(__name__)


class Slow(Dataset):
    def __len__(self) -> int:
        return SIZE

    def __getitem__(self, index: int) -> tuple[torch.Tensor, float]:
        time.sleep(READ_SECONDS)
        return torch.full((256,), float(index)), self.label(index)

    def label(self, index: int) -> float:
        raise NotImplementedError


class Memo(Slow):
    def __init__(self) -> None:
        self.parsed: dict[int, np.ndarray] = {}

    def label(self, index: int) -> float:
        if index not in self.parsed:
            self.parsed[index] = np.full(16, index % 10, np.float32)
        return float(self.parsed[index].mean())


def write_labels(folder: Path) -> None:
    (folder / "labels").write_bytes(bytes(index % 10 for index in range(SIZE)))


class LazyHandle(Slow):
    def __init__(self) -> None:
        self.path = data_folder("harmless", write_labels) / "labels"
        self.file: Any = None

    def label(self, index: int) -> float:
        self.file = self.file or self.path.open("rb")
        self.file.seek(index)
        return float(self.file.read(1)[0])


class Logging(Slow):
    def __init__(self) -> None:
        _LOG.setLevel(logging.DEBUG)
        _LOG.addHandler(logging.FileHandler(os.devnull))

    def label(self, index: int) -> float:
        _LOG.debug("loaded sample %d", index)
        return 0.0


class Frame(Slow):
    def __init__(self) -> None:
        import pandas

        self.frame = pandas.DataFrame({"path": [f"{one}.jpg" for one in range(SIZE)], "label": np.arange(SIZE) % 10})

    def label(self, index: int) -> float:
        return float(self.frame.iloc[index]["label"])


class Records(Slow):
    def __init__(self) -> None:
        self.records = [{"path": f"{one}.jpg", "label": one % 10, "boxes": [[0, 0, 9, 9]]} for one in range(SIZE)]

    def label(self, index: int) -> float:
        return float(self.records[index]["label"])


def _workload(dataset: Slow) -> Workload:
    return DataLoader(dataset, batch_size=16, shuffle=True), paced(20)


def memo() -> Workload:
    return _workload(Memo())


def lazy_handle() -> Workload:
    return _workload(LazyHandle())


def debug_logging() -> Workload:
    return _workload(Logging())


def frame() -> Workload:
    return _workload(Frame())


def records() -> Workload:
    return _workload(Records())
