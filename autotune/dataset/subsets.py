"""Seeing through a dataset that only picks samples from another, as torch's `Subset` does."""

from numbers import Integral
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from autotune.dataset.contents import attributes_of
from autotune.dataset.raw import is_array


def unwrapped(dataset: Any) -> tuple[Any, tuple[type, ...]]:
    """Return the dataset that the samples come from, and the types of the subsets around it."""
    subsets: list[Any] = []
    while (inner := _picked_from(dataset)) is not None and not any(one is dataset for one in subsets):
        subsets.append(dataset)
        dataset = inner
    return dataset, tuple(map(type, subsets))


def _picked_from(dataset: Any) -> Any:
    """Return the dataset that it holds, if all else that it holds are indices."""
    held = [value for value in attributes_of(dataset).values() if not _are_indices(value)]
    if len(held) != 1 or not issubclass(type(held[0]), Dataset) or issubclass(type(dataset), IterableDataset):
        return None
    return held[0]


def _are_indices(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(issubclass(kind, Integral) for kind in set(map(type, value)))
    if type(value) is torch.Tensor:
        return value.ndim == 1 and value.dtype in (torch.int32, torch.int64)
    if is_array(value):
        return bool(value.ndim == 1 and value.dtype.kind in "iu")
    return type(value) is range
