"""A RAM cache of samples that all workers share."""

import operator
import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch.utils.data import Dataset, IterableDataset, default_collate

from autotune.dataset.contents import MISSING, Opaque, walk
from autotune.dataset.digest import digest
from autotune.dataset.fetching import Fetching
from autotune.dataset.generators import Generator, all_generators, marks
from autotune.dataset.summary import length_of
from autotune.errors import AutotuneError
from autotune.loading.cache_sources import DatasetWatch, changed_file, files_read
from autotune.loading.cache_store import CacheStore
from autotune.loading.packing import pack
from autotune.model.findings import Finding
from autotune.units import GB

# The first samples stored are loaded twice, and after that one hit in so many is loaded again.
_CHECKED_FIRST = 8
_HITS_BETWEEN_CHECKS = 256

_Load = Callable[[list[Any]], Any]


def cached(dataset: Any, *, ram_gb: float) -> Dataset[Any]:
    """`dataset`, keeping up to `ram_gb` of its samples in memory that all workers share.

    Use it beneath random augmentation. If samples turn out to vary, it warns and stops caching.
    """
    if isinstance(ram_gb, bool) or not isinstance(ram_gb, int | float) or not 0 < ram_gb < 1e6:
        raise AutotuneError(f"ram_gb is {ram_gb!r}. It must be a positive number of gigabytes.")
    if finding := why_uncacheable(dataset):
        raise AutotuneError(f"autotune.cached: {finding}")
    return open_cache(dataset, ram_gb)


def open_cache(dataset: Any, ram_gb: float, *, is_watched: bool = True) -> "CachedDataset":
    try:
        return CachedDataset(dataset, CacheStore(len(dataset), int(ram_gb * GB)), is_watched)
    except (OSError, RuntimeError) as error:
        raise AutotuneError(f"Cannot reserve {ram_gb:g} GB for the cache ({error}). Ask for less.") from None


def why_uncacheable(dataset: Any) -> Finding | None:
    if isinstance(dataset, IterableDataset) or length_of(dataset) is None or not hasattr(dataset, "__getitem__"):
        return Finding("cache_needs_length")
    for path, value in walk(Fetching(dataset, True, default_collate, False)):
        if callable(getattr(type(value), "set_epoch", None)) or path.endswith((".epoch", "._epoch", ".current_epoch")):
            return Finding("cache_depends_on_epoch", path=path)
    return None


def through_cache(fetching: Fetching, cache: "CachedDataset | None") -> Fetching:
    """For one epoch."""
    if cache is None:
        return fetching
    cache._books.hits = cache._books.asked = 0
    return replace(fetching, dataset=cache)


class _Books(Opaque):
    def __init__(self, store: CacheStore, name: str) -> None:
        self.hits = self.asked = 0
        self.refusal: Finding | None = None
        self.generators: list[Generator] | None = None
        self._store, self._name = store, name

    def refuse(self, finding: Finding) -> None:
        if not self._store.refused:
            self._store.refuse()
            self.refusal = finding
            warnings.warn(f"autotune has stopped caching {self._name}: {finding}", stacklevel=2)


class CachedDataset(Dataset[Any]):
    """Checks samples where they are loaded: loading one up front could open handles that workers then share."""

    def __init__(self, dataset: Any, store: CacheStore, is_owner: bool = True) -> None:
        self.dataset = dataset
        self._store = store
        self._books = _Books(store, type(dataset).__name__)
        self._watch = DatasetWatch(dataset, self._books.refuse, is_owner=is_owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedDataset, (self.dataset, self._store)

    def _share(self) -> tuple[Any, ...]:
        self._watch.look(wholly=True)
        return CachedDataset, (self.dataset, self._store, False)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __getitem__(self, index: Any) -> Any:
        return self._samples([index], self._load_each)[0]

    def __getitems__(self, indices: list[Any]) -> Any:
        return self._samples(list(indices), getattr(self.dataset, "__getitems__", None))

    def _load_each(self, indices: list[Any]) -> list[Any]:
        return [self.dataset[index] for index in indices]

    def _samples(self, indices: list[Any], load: _Load | None) -> Any:
        books = self._books
        if not self._store.refused:
            self._watch.look(wholly=books.asked == 0)
            books.asked = 0 if books.asked + len(indices) >= len(self) else books.asked + len(indices)
        if self._store.refused:
            return (load or self._load_each)(indices)
        with self._watch.loading():
            samples = [self._recall(index, load or self._load_each) for index in indices]
            missing = [index for index, sample in zip(indices, samples, strict=True) if sample is MISSING]
            if self._store.refused:  # those recalled before may be stale too
                return (load or self._load_each)(indices)
            if load is None:  # one by one, so that each depends on its own files only
                loaded = [self._load_and_keep([index], self._load_each)[0] for index in missing]
            else:
                loaded = self._load_and_keep(missing, load) if missing else []
        if load and not (isinstance(loaded, list) and len(loaded) == len(missing)):
            return loaded if len(missing) == len(indices) else load(indices)
        fresh = iter(loaded)
        return [next(fresh) if sample is MISSING else sample for sample in samples]

    def _recall(self, index: Any, load: _Load) -> Any:
        if (entry := self._store.get(_slot(index))) is MISSING:
            return MISSING
        sample, stamps = entry
        self._books.hits += 1
        if file := changed_file(stamps):
            self._books.refuse(Finding("cache_outdated", what=file))
        elif self._books.hits % _HITS_BETWEEN_CHECKS == 1 and digest(load([index])[0]) != digest(sample):
            self._books.refuse(Finding("cache_outdated", what=f"sample {_slot(index)}"))
        return sample

    def _load_and_keep(self, indices: list[Any], load: _Load) -> Any:
        if self._books.generators is None:
            self._books.generators = all_generators(Fetching(self.dataset, True, default_collate, False))
        states = partial(marks, self._books.generators)
        before, store, refuse = states(), self._store, self._books.refuse
        with files_read() as stamps:
            samples = load(indices)
        if not isinstance(samples, list) or len(samples) != len(indices):
            refuse(Finding("cache_gets_whole_batches"))
            return samples
        wanted = [(slot, one) for slot, one in zip(map(_slot, indices), samples, strict=True) if store.wants(slot)]
        if store.refused or not wanted:
            return samples
        has_drawn = before != states()
        if has_drawn and threading.current_thread() is not threading.main_thread():
            return samples  # the trainer may have, so these are only left out
        if has_drawn or (store.stored < _CHECKED_FIRST and digest(samples) != digest(load(indices))):
            refuse(Finding("cache_random"))
            return samples
        try:
            for slot, sample in wanted:
                store.put(slot, pack((sample, stamps), for_one_reader=False))
        except Exception as error:  # whatever a sample's own pickling raises
            refuse(Finding("cache_cannot_pickle", error=str(error)))
        return samples


ForkingPickler.register(CachedDataset, CachedDataset._share)


def _slot(index: Any) -> int:
    """-1, which is never stored, for keys and slices."""
    if getattr(index, "ndim", 0):
        return -1
    try:
        return operator.index(index)
    except TypeError:
        return -1
