"""Loading a few batches under a setting, apart from the training loop, with notes on what happened."""

import contextlib
import copy
import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils.data import get_worker_info

from autotune.dataset import handles
from autotune.dataset.contents import SCALARS, walk
from autotune.dataset.fetching import Fetch, Fetching
from autotune.dataset.generators import (
    all_generators,
    states_kept,
)
from autotune.findings.finding import Finding
from autotune.loading.feed import Feed
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.loading.state import trusting_state
from autotune.search.checks import epochs
from autotune.tuning.settings import Settings


@dataclass
class Notes:
    """What one fetch saw, from where it ran."""

    worker: int = 0
    draws: bool = False
    generators: dict[str, bytes] = field(default_factory=dict)
    shared: list[str] = field(default_factory=list)
    overwrote: frozenset[str] = frozenset()  # files


class Witness:
    """Made before the workers start; tells afterwards which of the parent's handles a worker still uses."""

    def __init__(self, fetching: Fetching) -> None:
        self._offsets = handles.read_offsets()
        self._files = handles.open_files(fetching)
        self._connections = handles.connections(fetching)

    def __reduce__(self) -> Any:
        return _NoWitness, ()  # a spawned worker inherits nothing

    def notes(self, fetching: Fetching) -> Notes:
        info = get_worker_info()
        if info is None:
            return Notes()
        held = handles.connections(fetching)
        return Notes(info.id, shared=[f"the {held[key][0]}" for key in held if key in self._connections])

    def moved_files(self) -> list[str]:
        """Asked in the parent: a position that moved there is one that the workers share."""
        return [
            f"the file in {self._files[descriptor]}" if descriptor in self._files else f"the file {path}"
            for descriptor, (path, _) in handles.moved_since(self._offsets).items()
        ]


class _NoWitness:
    def notes(self, fetching: Fetching) -> Notes:
        info = get_worker_info()
        return Notes(info.id if info else 0)


@dataclass(frozen=True)
class Stage:
    recipe: Recipe
    start_method: str | None
    pristine: Callable[[], AbstractContextManager[None]]
    progress: Callable[[], None]

    @contextlib.contextmanager
    def untouched(self, *, by_workers: bool = False) -> Iterator[None]:
        """The dataset as it was at the start; afterwards, as the training loop left it."""
        fetching = self.recipe.fetching
        positions_kept = handles.offsets_kept() if by_workers else handles.file_objects_rewound(fetching)
        with self.pristine(), positions_kept, states_kept(all_generators(fetching)):
            yield

    @contextlib.contextmanager
    def feed(self, settings: Settings, instrument: Callable[[Fetching], Fetch], **changes: Any) -> Iterator[Feed]:
        settings = settings.updated(pin_memory=False, cache_ram_gb=0)
        recipe = replace(self.recipe, generator=None, in_order=True, **changes)
        # As its own original, so that it behaves as it would in a trainer, without wrap's repairs.
        feed = Feed(
            recipe, Plan(settings, settings, start_method=self.start_method, instrument=instrument), trusting_state()
        )
        try:
            yield feed
        finally:
            feed.close()


def other_data(settings: Settings) -> Finding:
    if settings.threads:
        return Finding("differs_in_threads")
    if not settings.processes:
        return Finding("differs_without_workers", "any_thread" if settings.collation_queue_size else "setting")
    return Finding("differs_in_workers", "processes" if settings.stock else "pooled")


def other_epochs(settings: Settings, fetching: Fetching) -> Finding:
    if settings.persistent_workers:
        return Finding("frozen_epoch", change=epochs.has_epoch_setter(fetching) or "a change between epochs")
    return Finding("counts_its_epochs")


def unpicklable_part(recipe: Recipe) -> str | None:
    """The innermost part of the dataset, collate function or worker_init_fn that cannot reach a spawned worker."""
    culprit = None
    for path, value in [*walk(recipe.fetching), ("worker_init_fn", recipe.worker_init_fn)]:
        is_inside = path.startswith(culprit[0]) if culprit else path in ("dataset", "collate_fn", "worker_init_fn")
        if is_inside and not isinstance(value, SCALARS) and not _pickles(value):
            culprit = path, value
    if culprit is None:
        return None
    path, value = culprit
    is_lambda = getattr(value, "__name__", "") == "<lambda>"
    return f"{path} ({'a lambda' if is_lambda else getattr(value, '__qualname__', type(value).__qualname__)})"


class _Sink:
    def write(self, data: Any) -> None:
        pass


def _pickles(value: Any) -> bool:
    try:
        pickle.Pickler(_Sink(), protocol=5).dump(value)
    except Exception:  # whatever an object's own pickling raises
        return False
    return True


def shortened(ticket: Any, most: int) -> Any:
    return ticket[:most] if isinstance(ticket, list) else copy.copy(ticket)
