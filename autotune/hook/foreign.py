"""Loaders that make their own iterator, as stateful ones do. We only see that iterator being constructed."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from autotune.job.adopt import why_unchangeable


def watch_foreign_iterators(notice: Callable[[Any, DataLoader[Any]], object]) -> None:
    construct = _BaseDataLoaderIter.__init__

    def construct_and_notice(iterator: Any, loader: DataLoader[Any]) -> None:
        construct(iterator, loader)
        if why_unchangeable(loader) and not get_worker_info():
            notice(iterator, loader)

    _BaseDataLoaderIter.__init__ = construct_and_notice  # type: ignore[method-assign,assignment]
