"""Seventeen precomputed samples: an epoch is so short that restarting workers dominates."""

from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.workloads.support import Workload, data_folder, paced


def write_latents(folder: Path) -> None:
    torch.manual_seed(0)
    for index in range(17):
        sample = {"latents": torch.randn(128, 16, 16), "conditions": torch.randn(1024, 3840).half()}
        torch.save(sample, folder / f"{index}.pt")


class Latents(Dataset):
    def __init__(self) -> None:
        self.files = sorted(data_folder("latents", write_latents).glob("*.pt"))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {name: tensor.float() for name, tensor in torch.load(self.files[index]).items()}


def build() -> Workload:
    return DataLoader(Latents(), batch_size=1, shuffle=True), paced(20)
