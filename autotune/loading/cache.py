"""A RAM cache of samples that all workers share."""

import operator
import threading
import warnings
from dataclasses import replace
from typing import Any

from torch.utils.data import Dataset, IterableDataset, default_collate

from autotune.dataset.contents import walk
from autotune.dataset.generators import global_states
from autotune.errors import AutotuneError
from autotune.loading.cache_store import MISSING, CacheStore
from autotune.loading.digest import digest
from autotune.loading.packing import pack
from autotune.loading.recipe import Fetching
from autotune.loading.summary import length_of
from autotune.units import GB

BENEATH_AUGMENTATION = "Put autotune.cached(dataset, ram_gb=...) beneath the part that varies."
# The first samples stored are loaded twice, and after that one hit in so many is loaded again.
_CHECKED_FIRST = 8
_HITS_BETWEEN_CHECKS = 256


def cached(dataset: Any, *, ram_gb: float) -> Dataset[Any]:
    """`dataset`, keeping up to `ram_gb` of its samples in memory that all workers share.

    Use it beneath random augmentation. If samples turn out to vary, it warns and stops caching.
    """
    if isinstance(ram_gb, bool) or not isinstance(ram_gb, int | float) or not 0 < ram_gb < 1e6:
        raise AutotuneError(f"ram_gb is {ram_gb!r}. It must be a positive number of gigabytes.")
    if reason := why_uncacheable(dataset):
        raise AutotuneError(f"Cannot cache this dataset: {reason}")
    return CachedDataset(dataset, open_cache(dataset, ram_gb))


def open_cache(dataset: Any, ram_gb: float) -> CacheStore:
    try:
        return CacheStore(len(dataset), int(ram_gb * GB))
    except (OSError, RuntimeError) as error:
        raise AutotuneError(f"Cannot reserve {ram_gb:g} GB for the cache ({error}). Ask for less.") from None


def why_uncacheable(dataset: Any) -> str | None:
    if isinstance(dataset, IterableDataset) or length_of(dataset) is None or not hasattr(dataset, "__getitem__"):
        return "only a map-style dataset with a length can be cached."
    for path, value in walk(Fetching(dataset, True, default_collate, False)):
        if callable(getattr(type(value), "set_epoch", None)) or path.endswith((".epoch", "._epoch", ".current_epoch")):
            return f"its samples can depend on the epoch ({path}). {BENEATH_AUGMENTATION}"
    return None


def through_cache(fetching: Fetching, store: CacheStore | None) -> Fetching:
    return fetching if store is None else replace(fetching, dataset=CachedDataset(fetching.dataset, store))


class CachedDataset(Dataset[Any]):
    """Checks samples where they are loaded: loading one up front could open handles that workers then share."""

    def __init__(self, dataset: Any, store: CacheStore) -> None:
        self.dataset = dataset
        self._store = store
        self._hits = 0

    def __len__(self) -> int:
        return len(self.dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __getitem__(self, index: Any) -> Any:
        sample = self._recall(index)
        if sample is MISSING:
            before = self._generators()
            sample = self.dataset[index]
            self._remember([index], [sample], before, lambda: [self.dataset[index]])
        return sample

    def __getitems__(self, indices: list[Any]) -> Any:
        load_many = getattr(self.dataset, "__getitems__", None)
        if not load_many:
            return [self[index] for index in indices]
        samples = [self._recall(index) for index in indices]
        missing = [index for index, sample in zip(indices, samples, strict=True) if sample is MISSING]
        if not missing:
            return samples
        before = self._generators()
        loaded = load_many(missing)
        if not isinstance(loaded, list) or len(loaded) != len(missing):
            self._refuse("its __getitems__ returns whole batches, not samples.")
            return loaded if len(missing) == len(indices) else load_many(indices)
        self._remember(missing, loaded, before, lambda: load_many(missing))
        fresh = iter(loaded)
        return [next(fresh) if sample is MISSING else sample for sample in samples]

    def _recall(self, index: Any) -> Any:
        slot = _slot(index)
        sample = MISSING if self._store.refused else self._store.get(slot)
        if sample is MISSING:
            return sample
        self._hits += 1
        if self._hits % _HITS_BETWEEN_CHECKS == 1:
            load_many = getattr(self.dataset, "__getitems__", None)
            fresh = load_many([index])[0] if load_many else self.dataset[index]
            if digest(fresh) != digest(sample):
                self._refuse(f"sample {slot} has changed since it was stored. {BENEATH_AUGMENTATION}")
            return fresh
        return sample

    def _generators(self) -> object:
        # In any other thread, the trainer's own draws would look like the dataset's.
        is_alone = threading.current_thread() is threading.main_thread()
        return global_states() if is_alone and not self._store.refused else None

    def _remember(self, indices: list[Any], samples: list[Any], generators: object, load_again: Any) -> None:
        slots = map(_slot, indices)
        wanted = [(slot, sample) for slot, sample in zip(slots, samples, strict=True) if self._store.wants(slot)]
        if self._store.refused or not wanted:
            return
        if generators != self._generators() or (
            self._store.stored < _CHECKED_FIRST and digest(samples) != digest(load_again())
        ):
            self._refuse(f"its samples are random. {BENEATH_AUGMENTATION}")
            return
        for slot, sample in wanted:
            try:
                packed = pack(sample, for_one_reader=False)
            except Exception as error:  # whatever a sample's own pickling raises
                self._refuse(f"its samples cannot be pickled ({error}).")
                return
            self._store.put(slot, packed)

    def _refuse(self, reason: str) -> None:
        if not self._store.refused:
            self._store.refuse()
            warnings.warn(f"autotune has stopped caching {type(self.dataset).__name__}: {reason}", stacklevel=2)


def _slot(index: Any) -> int:
    """-1, which is never stored, for keys and slices."""
    if getattr(index, "ndim", 0):
        return -1
    try:
        return operator.index(index)
    except TypeError:
        return -1
