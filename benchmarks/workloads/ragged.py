"""Quick batches of ever-changing size, for finding leaks."""

import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.workloads.support import Workload, paced


class Ragged(Dataset):
    def __len__(self) -> int:
        return 4000

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.full((1 + index * 7919 % 60_000,), float(index))


def collate(samples: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    return {"values": torch.cat(samples), "lengths": torch.tensor([len(sample) for sample in samples])}


def build() -> Workload:
    return DataLoader(Ragged(), batch_size=2, shuffle=True, collate_fn=collate), paced(0)
