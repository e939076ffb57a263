"""The parts of a DataLoader that decide what its batches hold. No setting changes them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, _DatasetKind

# What the sampler yields for one batch: a list of indices, a lone index, or placeholders for a stream.
Ticket = Any
Fetch = Callable[[Ticket], Any]

# Taken now, because a worker later puts its own function in that place.
_create_fetcher: Any = _DatasetKind.create_fetcher


@dataclass(frozen=True)
class Fetching:
    dataset: Any
    batched: bool
    collate_fn: Callable[[Any], Any]
    drop_last: bool

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def start(self) -> Fetch:
        """Torch's own ticket-to-batch function, for one epoch."""
        kind = _DatasetKind.Iterable if self.is_stream else _DatasetKind.Map
        fetch: Fetch = _create_fetcher(kind, self.dataset, self.batched, self.collate_fn, self.drop_last).fetch
        return fetch


@dataclass(frozen=True)
class Recipe:
    """Holds no reference to the loader, so that dropping the loader still stops its workers at once."""

    fetching: Fetching
    tickets: Iterable[Ticket]
    batch_size: int | None
    generator: torch.Generator | None
    worker_init_fn: Callable[[int], None] | None
    context: Any
    timeout_seconds: float
    in_order: bool

    @classmethod
    def of_loader(cls, loader: DataLoader[Any]) -> "Recipe":
        return cls(
            fetching=Fetching(loader.dataset, loader._auto_collation, loader.collate_fn, loader.drop_last),
            tickets=loader._index_sampler,
            batch_size=loader.batch_size,
            generator=loader.generator,
            worker_init_fn=loader.worker_init_fn,
            context=loader.multiprocessing_context,
            timeout_seconds=float(loader.timeout),
            in_order=loader.in_order,
        )
