"""A small CNN, trained on the CPU, on decoded JPEGs: loading and training compete for the cores."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.workloads.photos import Photos
from benchmarks.workloads.support import Workload, training


def build() -> Workload:
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(narrow, wide, 3, stride=2, padding=1), nn.BatchNorm2d(wide), nn.ReLU())
        for narrow, wide in ((3, 32), (32, 64), (64, 128))
    ]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    return DataLoader(Photos(side=64), batch_size=8, shuffle=True), training(model)
