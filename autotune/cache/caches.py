"""A loader's RAM cache, which all its workers share: whole samples while they never vary, and else their parts."""

import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from autotune.cache import decoders, images, transforms
from autotune.cache.estimate import Surveyor, leave
from autotune.cache.parts import Parts, serving
from autotune.cache.samples import CachedDataset, SampleCache, why_samples_vary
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
    """Return `dataset`, keeping up to `ram_gb` of its samples in memory that all workers share.

    Use it beneath random augmentation. If samples turn out to vary, it warns and stops caching.
    """
    if isinstance(ram_gb, bool) or not isinstance(ram_gb, int | float) or not 0 < ram_gb < 1e6:
        raise AutotuneError(f"ram_gb is {ram_gb!r}. It must be a positive number of gigabytes.")
    if finding := why_samples_vary(dataset):
        raise AutotuneError(f"autotune.cached: {finding}")
    patch_libraries()  # to learn which files native decoders read
    return CachedDataset(SampleCache(dataset, _reserve(len(dataset), ram_gb)))


def open_cache(dataset: Any, ram_gb: float, *, is_watched: bool = True, keeps_samples: bool = True) -> "Cache":
    patch_libraries()
    decoders.reach_imported_names()
    epoch_samples = _STREAM_SAMPLES
    if not isinstance(dataset, IterableDataset):
        epoch_samples = length_of(dataset) or _STREAM_SAMPLES
    store = _reserve(_ENTRIES_A_SAMPLE * epoch_samples, ram_gb)
    samples = None
    if keeps_samples and not why_samples_vary(dataset):
        samples = SampleCache(dataset, store, is_owner=is_watched, has_parts=True)
    store.notes.samples_refused = samples is None
    return Cache(store, samples, Parts(store, epoch_samples))


@functools.cache
def patch_libraries() -> None:
    """Patch the decoders and transforms. Each patch does nothing outside the loading of a cached loader."""
    for module in (decoders, images, transforms):
        module.install()


def _reserve(entries: int, ram_gb: float) -> CacheStore:
    try:
        return CacheStore(entries, int(ram_gb * GB))
    except (OSError, RuntimeError) as error:
        raise AutotuneError(f"Cannot reserve {ram_gb:g} GB for the cache ({error}). Ask for less.") from None


@dataclass(eq=False)
class Cache(Opaque):
    """One loader's cache."""

    store: CacheStore
    samples: SampleCache | None
    parts: Parts

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        patch_libraries()
        decoders.reach_imported_names()

    @property
    def keeps_samples(self) -> bool:
        return self.samples is not None and not self.samples.is_refused()

    def why_empty(self, dataset: Any) -> Finding:
        if self.samples is None:
            return why_samples_vary(dataset) or Finding("cache_finds_nothing")
        if self.samples.is_refused():
            return self.samples.refusal or Finding("cache_finds_nothing")
        if self.store.is_full:
            return Finding("no_room_for_cache")
        return Finding("cache_sees_new_files")

    def follow(self, dataset: Any) -> None:
        """Drop the samples if a loader that was made anew has another dataset. Parts are right for any."""
        if self.samples is not None and self.samples.dataset is not dataset:
            self.samples.refuse(None)
            self.samples = None

    def around(self, fetching: Fetching) -> Fetching:
        dataset = fetching.dataset
        if self.samples is not None and self.keeps_samples and self.samples.dataset is dataset:
            self.samples.begin_epoch()
            dataset = CachedDataset(self.samples)
        return _Through(dataset, fetching.batched, fetching.collate_fn, fetching.drop_last, self)

    def load(self, fetch: Fetch, ticket: Ticket, count: int) -> Any:
        with self.serving(count):
            return fetch(ticket)

    @contextlib.contextmanager
    def serving(self, samples: int) -> Iterator[None]:
        """Serve this thread while it loads that many samples."""
        self.store.mind_memory()
        self.parts.count_samples(samples)
        with serving(self.parts):
            yield


class DryRun(Opaque):
    """A stand-in for a cache, which keeps nothing, and leaves a survey with a few of each process's batches."""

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
        surveyor, began = Surveyor(), time.perf_counter()
        patch_libraries()
        self._surveyed += count
        survey = surveyor.survey
        survey.own_seconds = time.perf_counter() - began
        with serving(surveyor):
            batch = fetch(ticket)
        survey.samples, survey.seconds = count, time.perf_counter() - began - survey.own_seconds
        leave(survey)
        return batch


def through_cache(fetching: Fetching, cache: Cache | DryRun | None) -> Fetching:
    """Return the fetching for one epoch."""
    if cache is None:
        return fetching
    return cache.around(fetching)


@dataclass(frozen=True)
class _Through(Fetching):
    """Fetching that loads each batch through a cache."""

    cache: Cache | DryRun

    def start(self) -> Fetch:
        return functools.partial(self._load, super().start())

    def _load(self, fetch: Fetch, ticket: Ticket) -> Any:
        if self.batched and hasattr(ticket, "__len__"):
            return self.cache.load(fetch, ticket, len(ticket))
        return self.cache.load(fetch, ticket, 1)
