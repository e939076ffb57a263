"""A small table in memory and a real CPU model: workers only get in the way."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.workloads.support import Workload, training


def build() -> Workload:
    torch.manual_seed(0)
    rows = TensorDataset(torch.randn(4096, 64), torch.randint(0, 4, (4096,)))
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 4))
    return DataLoader(rows, batch_size=32, shuffle=True), training(model)
