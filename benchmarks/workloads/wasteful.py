"""Loaders whose workers waste their cores. Each has a twin that was cured by hand."""

import gc
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits
from torch.utils.data import DataLoader, Dataset, default_collate

from benchmarks.workloads.support import Workload, paced

_SAMPLES = 100_000


class Whitened(Dataset[Any]):
    """Frames of features, decorrelated by a few small matrix products, for each of which BLAS wakes every core."""

    def __init__(self) -> None:
        generator = np.random.default_rng(0)
        self.frames = generator.standard_normal((64, 200, 128))
        self.rotations = [np.linalg.qr(one)[0] for one in generator.standard_normal((3, 128, 128))]

    def __len__(self) -> int:
        return _SAMPLES

    def __getitem__(self, index: int) -> Any:
        frames = self.frames[index % len(self.frames)]
        for rotation in self.rotations:
            frames = frames @ rotation
        return frames.mean(0).astype(np.float32)


def _one_thread(_worker: int) -> None:
    threadpool_limits(1)


def blas_threads(init: Any = None) -> Workload:
    return DataLoader(Whitened(), 12, shuffle=True, num_workers=2, worker_init_fn=init), paced(6)


def blas_threads_cured() -> Workload:
    return blas_threads(_one_thread)


def _collate_against_leaks(samples: list[int]) -> Any:
    batch = default_collate(samples)
    gc.collect()
    return batch


def _freeze(_worker: int) -> None:
    gc.freeze()


def collector_pauses(init: Any = None) -> Workload:
    """Each collection walks every object that importing torch made."""
    rows: Any = range(_SAMPLES)
    return DataLoader(rows, 32, num_workers=1, collate_fn=_collate_against_leaks, worker_init_fn=init), paced(8)


def collector_pauses_cured() -> Workload:
    return collector_pauses(_freeze)
