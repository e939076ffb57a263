"""Datasets that several tests use. They live in a module so that spawned workers can import them."""

import os
import random
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from autotune import Profile

# Large enough for the pool to lend its buffer instead of copying.
LARGE = 40_000


def pipeline(workers=0, **settings):
    return Profile(pipeline={"num_workers": workers, **settings})


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (got.dtype, got.shape, got.layout) == (expected.dtype, expected.shape, expected.layout)
        assert torch.equal(got.to_dense(), expected.to_dense())
    elif isinstance(expected, np.ndarray):
        assert (got.dtype, got.shape, got.tolist()) == (expected.dtype, expected.shape, expected.tolist())
    elif isinstance(expected, dict):
        assert list(got) == list(expected)
        assert_same(list(got.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for mine, theirs in zip(got, expected, strict=True):
            assert_same(mine, theirs)
    elif hasattr(expected, "__dict__"):
        assert_same(vars(got), vars(expected))
    else:
        assert got == expected


def seed_everything(seed=0):
    for seeder in (random.seed, np.random.seed, torch.manual_seed):
        seeder(seed)


def next_draws():
    return random.random(), np.random.rand(), np.random.randn(), torch.rand(1).item()


def seeded_epochs(loader, count=3):
    torch.manual_seed(0)
    return [(list(loader), torch.rand(1)) for _ in range(count)]


@dataclass(frozen=True)
class Pair:
    inputs: object
    mask: object = None


class Numbers(Dataset):
    def __init__(self, length=12):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index


class Large(Numbers):
    def __getitem__(self, index):
        return torch.full((LARGE,), float(index)), index


class Pids(Numbers):
    def __getitem__(self, index):
        return os.getpid()


class Augmented(Numbers):
    def __getitem__(self, index):
        return index, torch.rand(1), random.random(), np.random.rand()


class Curriculum(Numbers):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return 1000 * self.epoch + index


class Sharded(IterableDataset):
    def __init__(self, length=30):
        self.length = length

    def indices(self):
        info = get_worker_info()
        return range(info.id, self.length, info.num_workers) if info else range(self.length)

    def __iter__(self):
        return ((torch.full((LARGE,), float(index)), torch.rand(1)) for index in self.indices())
