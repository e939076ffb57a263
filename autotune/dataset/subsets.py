"""Seeing through a dataset that only picks samples from another, as torch's `Subset` does."""

from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from autotune.dataset.contents import attributes_of
from autotune.dataset.raw import is_array


def unwrapped(dataset: Any) -> tuple[Any, tuple[type, ...]]:
    """Return the dataset that the samples come from, and the types of the subsets around it."""
    held = [value for value in attributes_of(dataset).values() if not _are_indices(value)]
    if len(held) != 1 or not issubclass(type(held[0]), Dataset) or isinstance(dataset, IterableDataset):
        return dataset, ()
    inner, subsets = unwrapped(held[0])
    return inner, (type(dataset), *subsets)


def _are_indices(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(hasattr(type(one), "__index__") for one in (*value[:1], *value[-1:]))
    if type(value) is torch.Tensor:
        return value.ndim == 1 and value.dtype in (torch.int32, torch.int64)
    if is_array(value):
        return bool(value.ndim == 1 and value.dtype.kind in "iu")
    return type(value) is range
