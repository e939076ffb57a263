"""A loader's RAM cache, which all its workers share: whole samples while they never vary, and else their parts."""

import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from autotune.cache import decoders as cache_decoders
from autotune.cache import estimate as cache_estimate
from autotune.cache import images as cache_images
from autotune.cache import transforms as cache_transforms
from autotune.cache.parts import SAMPLES_REFUSED, Parts, serving
from autotune.cache.samples import CachedDataset, why_samples_vary
from autotune.cache.store import CacheStore
from autotune.dataset.contents import Opaque
from autotune.dataset.fetching import Fetch, Fetching, Ticket
from autotune.dataset.summary import length_of
from autotune.errors import AutotuneError
from autotune.findings.finding import Finding
from autotune.units import GB

# A stream's length may be unknown, or take an epoch to find.
_STREAM_SAMPLES = 100_000
_ENTRIES_A_SAMPLE = 2
# Quicker batches than this have little to gain, and are not even surveyed.
_LEAST_SURVEYED_SECONDS = 0.01
_SURVEYED_IN_EACH_PROCESS = 64


def cached(dataset: Any, *, ram_gb: float) -> Dataset[Any]:
    """`dataset`, keeping up to `ram_gb` of its samples in memory that all workers share.

    Use it beneath random augmentation. If samples turn out to vary, it warns and stops caching.
    """
    if isinstance(ram_gb, bool) or not isinstance(ram_gb, int | float) or not 0 < ram_gb < 1e6:
        raise AutotuneError(f"ram_gb is {ram_gb!r}. It must be a positive number of gigabytes.")
    if finding := why_samples_vary(dataset):
        raise AutotuneError(f"autotune.cached: {finding}")
    patch_libraries()  # to learn which files native decoders read
    return CachedDataset(dataset, _reserve(len(dataset), ram_gb))


def open_cache(dataset: Any, ram_gb: float, *, is_watched: bool = True, keeps_samples: bool = True) -> "Cache":
    patch_libraries()
    cache_decoders.reach_imported_names()
    samples = None if isinstance(dataset, IterableDataset) else length_of(dataset)
    store = _reserve(_ENTRIES_A_SAMPLE * (samples or _STREAM_SAMPLES), ram_gb)
    whole = None
    if keeps_samples and not why_samples_vary(dataset):
        whole = CachedDataset(dataset, store, is_watched, has_parts=True)
    store.notes[SAMPLES_REFUSED] = whole is None
    return Cache(store, whole, Parts(store, samples or _STREAM_SAMPLES))


@functools.cache
def patch_libraries() -> None:
    """Each patch does nothing outside the loading of a cached loader."""
    for module in (cache_decoders, cache_images, cache_transforms):
        module.install()


def _reserve(entries: int, ram_gb: float) -> CacheStore:
    try:
        return CacheStore(entries, int(ram_gb * GB))
    except (OSError, RuntimeError) as error:
        raise AutotuneError(f"Cannot reserve {ram_gb:g} GB for the cache ({error}). Ask for less.") from None


@dataclass(eq=False)
class Cache(Opaque):
    store: CacheStore
    whole: CachedDataset | None
    parts: Parts

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        patch_libraries()
        cache_decoders.reach_imported_names()

    @property
    def keeps_samples(self) -> bool:
        return self.whole is not None and not self.store.notes[SAMPLES_REFUSED]

    def why_empty(self, dataset: Any) -> Finding:
        if self.keeps_samples:
            return Finding("no_room_for_cache" if self.store.is_full else "cache_sees_new_files")
        refusal = self.whole._books.refusal if self.whole else why_samples_vary(dataset)
        return refusal or Finding("cache_finds_nothing")

    def follow(self, dataset: Any) -> None:
        """A loader that is made anew may have another dataset. Parts are right for any."""
        if self.whole is not None and self.whole.dataset is not dataset:
            self.whole._books.refuse(None)
            self.whole = None

    def around(self, fetching: Fetching) -> Fetching:
        dataset = fetching.dataset
        if self.keeps_samples and self.whole is not None and self.whole.dataset is dataset:
            dataset = self.whole
            dataset._books.hits = dataset._books.asked = 0
        return _Through(dataset, fetching.batched, fetching.collate_fn, fetching.drop_last, self)

    def load(self, fetch: Fetch, ticket: Ticket, count: int) -> Any:
        with self.serving(count):
            return fetch(ticket)

    @contextlib.contextmanager
    def serving(self, samples: int) -> Iterator[None]:
        """While this thread loads that many."""
        self.store.mind_memory()
        self.parts.count_samples(samples)
        with serving(self.parts):
            yield


class DryRun(Opaque):
    """In a cache's place: it keeps nothing, and leaves a survey with a few of each process's batches."""

    def __init__(self, *, at_any_speed: bool = False) -> None:
        self._at_any_speed = at_any_speed
        self._last_seconds = 0.0
        self._surveyed = 0

    def around(self, fetching: Fetching) -> Fetching:
        return _Through(fetching.dataset, fetching.batched, fetching.collate_fn, fetching.drop_last, self)

    def load(self, fetch: Fetch, ticket: Ticket, count: int) -> Any:
        is_wanted = self._last_seconds > _LEAST_SURVEYED_SECONDS and self._surveyed < _SURVEYED_IN_EACH_PROCESS
        if not (is_wanted or self._at_any_speed):
            began = time.perf_counter()
            batch = fetch(ticket)
            self._last_seconds = time.perf_counter() - began
            return batch
        surveyor, began = cache_estimate.Surveyor(), time.perf_counter()
        patch_libraries()
        self._surveyed += count
        survey = surveyor.survey
        survey.own_seconds = time.perf_counter() - began
        with serving(surveyor):
            batch = fetch(ticket)
        survey.samples, survey.seconds = count, time.perf_counter() - began - survey.own_seconds
        cache_estimate.leave(survey)
        return batch


def through_cache(fetching: Fetching, cache: Cache | DryRun | None) -> Fetching:
    """For one epoch."""
    return fetching if cache is None else cache.around(fetching)


@dataclass(frozen=True)
class _Through(Fetching):
    cache: Cache | DryRun

    def start(self) -> Fetch:
        fetch, load, is_batched = super().start(), self.cache.load, self.batched
        return lambda ticket: load(fetch, ticket, len(ticket) if is_batched and hasattr(ticket, "__len__") else 1)
