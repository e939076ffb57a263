"""The parts of a DataLoader that turn indices into a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe, _DatasetKind

# What the sampler yields for one batch: a list of indices, a lone index, or placeholders for a stream.
Ticket = Any
Fetch = Callable[[Ticket], Any]


@dataclass(frozen=True)
class Fetching:
    """A dataset with its collate function."""

    dataset: Any
    batched: bool
    collate_fn: Callable[[Any], Any]
    drop_last: bool

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def is_datapipe(self) -> bool:
        return isinstance(self.dataset, IterDataPipe | MapDataPipe)

    @property
    def roots(self) -> dict[str, Any]:
        return {"dataset": self.dataset, "collate_fn": self.collate_fn}

    def start(self) -> Fetch:
        """Torch's own ticket-to-batch function, for one epoch."""
        kind = _DatasetKind.Iterable if self.is_stream else _DatasetKind.Map
        fetcher = _DatasetKind.create_fetcher(kind, self.dataset, self.batched, self.collate_fn, self.drop_last)
        fetch: Fetch = fetcher.fetch
        return fetch
