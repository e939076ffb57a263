"""Very large samples in a batch class of their own: bound by moving bytes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.workloads.support import Workload, data_folder, paced


@dataclass
class Tracks:
    sequence: torch.Tensor
    targets: torch.Tensor
    mask: torch.Tensor | None = None


def write_targets(folder: Path) -> None:
    np.save(folder / "targets.npy", np.random.default_rng(0).random((16, 1024, 2048), np.float32).astype(np.float16))


class Genome(Dataset):
    def __init__(self) -> None:
        self.path = data_folder("genome", write_targets) / "targets.npy"

    def __len__(self) -> int:
        return 4000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        targets = torch.from_numpy(np.load(self.path, mmap_mode="c")[index % 16]).float()
        return torch.full((4, 65536), float(index)), targets


def collate(samples: list[tuple[torch.Tensor, torch.Tensor]]) -> Tracks:
    sequences, targets = zip(*samples, strict=True)
    return Tracks(torch.stack(sequences), torch.stack(targets))


def build() -> Workload:
    return DataLoader(Genome(), batch_size=4, shuffle=True, collate_fn=collate), paced(25)
