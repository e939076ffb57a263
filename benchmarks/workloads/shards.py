"""Samples stored in shard files, read shuffled: each one loads its whole shard. Wants a RAM cache."""

from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.workloads.support import Workload, data_folder, paced

SHARDS, PER_SHARD = 6, 40


def write_shards(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for index in range(SHARDS):
        np.savez(folder / f"{index}.npz", images=rng.random((PER_SHARD, 256, 256, 3), np.float32))


class Shards(Dataset):
    def __init__(self) -> None:
        self.folder = data_folder("shards", write_shards)

    def __len__(self) -> int:
        return SHARDS * PER_SHARD

    def __getitem__(self, index: int) -> torch.Tensor:
        with np.load(self.folder / f"{index // PER_SHARD}.npz") as shard:
            return torch.from_numpy(shard["images"][index % PER_SHARD].copy())


def build() -> Workload:
    return DataLoader(Shards(), batch_size=4, shuffle=True), paced(20)
