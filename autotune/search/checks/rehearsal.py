"""Loading a few batches under a setting, apart from the training loop, with notes on what happened."""

import contextlib
import copy
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils.data import get_worker_info

from autotune.dataset import handles
from autotune.dataset.contents import SCALARS, walk
from autotune.dataset.fetching import Fetch, Fetching
from autotune.dataset.generators import Generator, all_generators, states_kept
from autotune.findings.finding import Finding
from autotune.loading.feed import Feed
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.loading.state import trusting_state
from autotune.tuning.settings import Settings

SAMPLES_A_BATCH = 3  # of a rehearsed one


@dataclass
class Notes:
    """What one fetch saw, from where it ran."""

    worker: int = 0
    draws: bool = False
    generators: dict[str, bytes] = field(default_factory=dict)
    shared: list[str] = field(default_factory=list)
    overwrote: frozenset[str] = frozenset()  # files
    counters: frozenset[str] = frozenset()  # the paths in a stream that its last pass moved on


class Witness:
    """A record of the parent's handles, made before the workers start, that tells which of them a worker still uses."""

    def __init__(self, fetching: Fetching) -> None:
        self._offsets = handles.read_offsets()
        self._files = handles.open_files(fetching)
        self._connections = handles.connections(fetching)

    def __getstate__(self) -> dict[str, Any]:
        return {"_connections": {}}  # a spawned worker inherits nothing

    def notes(self, fetching: Fetching) -> Notes:
        info = get_worker_info()
        if info is None:
            return Notes()
        held = self._connections and handles.connections(fetching)
        return Notes(info.id, shared=[f"the {held[key][0]}" for key in held if key in self._connections])

    def moved_files(self) -> list[str]:
        """Return the files whose position has moved here in the parent, which the workers therefore share."""
        names = {descriptor: f"the file in {path}" for descriptor, path in self._files.items()}
        moved = handles.moved_since(self._offsets)
        return [names.get(descriptor, f"the file {path}") for descriptor, (path, _) in moved.items()]


@dataclass(frozen=True)
class Stage:
    """The loader that is rehearsed, and the means to do that without a trace."""

    recipe: Recipe
    start_method: str | None
    pristine: Callable[[], AbstractContextManager[None]]
    progress: Callable[[], None]

    @contextlib.contextmanager
    def untouched(self, *, by_workers: bool = False) -> Iterator[None]:
        """Have the dataset as it was at the start, and afterwards as the training loop left it."""
        fetching = self.recipe.fetching
        positions_kept = handles.offsets_kept() if by_workers else handles.file_objects_rewound(fetching)
        with self.pristine(), positions_kept, states_kept(all_generators(fetching)):
            yield

    @contextlib.contextmanager
    def feed(self, settings: Settings, instrument: Callable[[Fetching], Fetch], **changes: Any) -> Iterator[Feed]:
        settings = settings.updated(pin_memory=False, cache_ram_gb=0)
        recipe = replace(self.recipe, generator=None, in_order=True, **changes)
        # As its own original, so that it behaves as it would in a trainer, without wrap's repairs.
        plan = Plan(settings, settings, start_method=self.start_method, instrument=instrument)
        with contextlib.closing(Feed(recipe, plan, trusting_state())) as feed:
            yield feed


def seed_all(generators: list[Generator], seed: int) -> None:
    for one in generators:
        one.seed(seed)


@contextlib.contextmanager
def entropy_seeded(is_wanted: bool = True) -> Iterator[None]:
    """Make an unseeded `numpy.random.default_rng()`, common inside __getitem__, follow the global generator."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not is_wanted:
        yield
        return
    real = numpy.random.default_rng
    numpy.random.default_rng = lambda seed=None: real(random.getrandbits(64) if seed is None else seed)
    try:
        yield
    finally:
        numpy.random.default_rng = real


def keeps_state(settings: Settings) -> bool:
    """Return whether what loading leaves behind is still there in the next epoch."""
    return settings.persistent_workers or not settings.processes


def other_data(settings: Settings) -> Finding:
    """Return the veto on settings that gave other data than the user's."""
    if settings.processes and settings.stock:
        return Finding("differs_in_workers", "processes")
    if settings.processes:
        return Finding("differs_in_workers", "pooled")
    if settings.collation_queue_size:
        return Finding("differs_without_workers", "any_thread")
    return Finding("differs_without_workers")


def unpicklable_part(recipe: Recipe) -> str | None:
    """Name the innermost part of the dataset, collate function or worker_init_fn that cannot be sent to a worker."""
    inside: str | tuple[str, ...] = ("dataset", "collate_fn", "worker_init_fn")
    culprit = None
    for path, value in [*walk(recipe.fetching), ("worker_init_fn", recipe.worker_init_fn)]:
        if path.startswith(inside) and not isinstance(value, SCALARS) and not _pickles(value):
            inside, culprit = path, value
    if culprit is None:
        return None
    if getattr(culprit, "__name__", "") == "<lambda>":
        return f"{inside} (a lambda)"
    return f"{inside} ({getattr(culprit, '__qualname__', type(culprit).__qualname__)})"


class _Sink:
    """A file that keeps nothing, so that pickling a large dataset takes no memory."""

    def write(self, data: Any) -> None:
        pass


def _pickles(value: Any) -> bool:
    try:
        pickle.Pickler(_Sink(), protocol=5).dump(value)
    except Exception:  # whatever an object's own pickling raises
        return False
    return True


def shortened(ticket: Any) -> Any:
    if isinstance(ticket, list):
        return ticket[:SAMPLES_A_BATCH]
    return copy.copy(ticket)
