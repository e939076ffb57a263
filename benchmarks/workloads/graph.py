"""Cheap samples, a heavy collate and a batch of many small tensors."""

import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.workloads.support import Workload, paced

EDGE_TYPES = 40


class Subgraphs(Dataset):
    def __init__(self) -> None:
        self.edges = torch.randint(0, 20_000, (64, EDGE_TYPES, 2, 128), generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.edges[index % 64]


def collate(samples: list[torch.Tensor]) -> dict[str, dict[str, torch.Tensor]]:
    batch = {}
    for kind, edges in enumerate(torch.cat(samples, dim=2)):
        nodes, local = torch.unique(edges, return_inverse=True)
        batch[f"kind{kind}"] = {"nodes": nodes, "edge_index": local}
    return batch


def build() -> Workload:
    return DataLoader(Subgraphs(), batch_size=16, shuffle=True, collate_fn=collate), paced(20)
