"""The parts of a DataLoader that decide what its batches hold. No setting changes them."""

import multiprocessing
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from autotune.dataset.fetching import Fetching, Ticket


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

    def is_same(self, other: "Recipe") -> bool:
        """Whether workers that were started for one can serve the other."""
        mine = self.fetching.dataset, self.fetching.collate_fn, self.worker_init_fn, self.generator, self.tickets
        theirs = other.fetching.dataset, other.fetching.collate_fn, other.worker_init_fn, other.generator, other.tickets
        return all(map(operator.is_, mine, theirs))

    def start_method(self, chosen: str | None) -> str:
        if self.context:
            own = self.context.get_start_method()
        else:
            own = multiprocessing.get_start_method(allow_none=True)
        return chosen or own or multiprocessing.get_all_start_methods()[0]
