"""A loader's cache, which all its workers share: whole samples while they never vary, and else their parts."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from autotune.cache import calls, functions, images, parts, place, transforms, volumes
from autotune.cache.estimate import Survey, leave
from autotune.cache.notice import Notice
from autotune.cache.parts import Parts, Terms, UsualCalls, serving
from autotune.cache.samples import CachedDataset, SampleCache, why_samples_vary
from autotune.cache.store import Store, private_store
from autotune.dataset.contents import Opaque
from autotune.dataset.fetching import Fetch, Fetching, Ticket
from autotune.errors import AutotuneError
from autotune.findings.finding import Finding
from autotune.units import GB

# Quicker batches than this have nothing to gain, and their reports would be a cost.
_LEAST_SURVEYED_SECONDS = 0.001


def cached(dataset: Any, *, ram_gb: float | None = None) -> Any:
    """Return a dataset that keeps up to `ram_gb` of its samples, or a function that keeps its results.

    All workers share them. Use it beneath random augmentation: if results turn out to vary, it warns and stops.
    """
    if isinstance(dataset, staticmethod | classmethod):
        return type(dataset)(cached(dataset.__func__, ram_gb=ram_gb))
    if isinstance(dataset, FunctionType):
        if ram_gb is not None:
            raise AutotuneError("ram_gb is for a dataset. On a function, write @autotune.cached with no arguments.")
        if not os.environ.get(place.OFF_VARIABLE):
            patch_libraries()  # to learn which files native decoders read
            calls.reach_imported_names()
        return functions.marked(dataset)
    if callable(dataset) and not hasattr(dataset, "__getitem__"):
        raise AutotuneError(
            f"autotune.cached needs a dataset or a plain function, not {dataset!r}. Put it above a def."
        )
    if isinstance(ram_gb, bool) or not isinstance(ram_gb, int | float) or not 0 < ram_gb < 1e6:
        raise AutotuneError(f"ram_gb is {ram_gb!r}. It must be a positive number of gigabytes.")
    if finding := why_samples_vary(dataset):
        raise AutotuneError(f"autotune.cached: {finding}")
    if os.environ.get(place.OFF_VARIABLE):
        return dataset
    patch_libraries()  # to learn which files native decoders read
    return CachedDataset(SampleCache(dataset, _private(ram_gb * GB)))


def open_cache(
    dataset: Any,
    ram_gb: float,
    *,
    is_watched: bool = True,
    keeps_samples: bool = True,
    keeps_functions: bool = False,
    parts_store: Store | None = None,
) -> "Cache":
    """Return a cache that was asked for."""
    cache = Cache(Terms(parts_store or _private(ram_gb * GB), is_asked_for=True), has_room_for_both=bool(parts_store))
    if keeps_functions:
        cache.functions_of = dataset
    cache.patch()
    if keeps_samples and not why_samples_vary(dataset):
        cache.samples = SampleCache(dataset, _private(ram_gb * GB), is_owner=is_watched, has_parts=True)
    return cache


@functools.cache
def patch_libraries() -> None:
    """Each patch does nothing outside the loading of a cached loader."""
    for module in (calls, images, parts, transforms, volumes):
        module.install()


def _private(limit_bytes: float) -> Store:
    try:
        return private_store(limit_bytes)
    except OSError as error:
        raise AutotuneError(str(Finding("no_place_for_cache", error=str(error)))) from None


@dataclass(eq=False)
class Cache(Opaque):
    """One loader's cache. The trainer may change its terms between batches, and sends them along with each."""

    terms: Terms = field(default_factory=Terms)
    samples: SampleCache | None = None
    functions_of: Any = None  # the dataset whose pure functions are kept
    has_room_for_both: bool = False  # parts have the node's store, and so take nothing of the samples' budget
    lists_entries: bool = False  # in its surveys
    notice: Notice | None = None  # for a loader whose own workers read ahead
    _is_patched: bool = False
    _usual: UsualCalls = field(default_factory=UsualCalls)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _is_patched=False)
        if self.terms.store:
            self.patch()

    def set_terms(self, terms: Terms) -> None:
        self.terms = terms
        if self.notice:
            self.notice.post(terms)

    def patch(self) -> None:
        if self._is_patched:
            return
        self._is_patched = True
        with contextlib.suppress(Exception):  # what is not patched is only not kept
            patch_libraries()
            calls.reach_imported_names()
            if self.functions_of is not None:
                functions.install(self.functions_of)

    @property
    def keeps_samples(self) -> bool:
        return self.samples is not None and not self.samples.is_refused()

    @property
    def store(self) -> Store | None:
        """The one that is in use. Where whole samples are kept, their parts would only take room."""
        if self.samples and self.keeps_samples:
            return self.samples.store
        return self.terms.store

    @property
    def held_bytes(self) -> int:
        return self.store.held_bytes if self.store else 0

    def why_empty(self, dataset: Any) -> Finding:
        if self.store and self.store.is_closed:
            return Finding("cache_was_dropped")
        if self.store is None or self.store.is_full:
            return Finding("no_room_for_cache")
        if self.samples is None:
            return why_samples_vary(dataset) or Finding("cache_finds_nothing")
        if self.samples.is_refused():
            return self.samples.refusal or Finding("cache_finds_nothing")
        return Finding("cache_sees_new_files")

    def follow(self, dataset: Any) -> None:
        """Drop the samples if a loader that was made anew has another dataset. Parts are right for any."""
        if self.functions_of is not None:
            self.functions_of = dataset
        if self.samples is not None and self.samples.dataset is not dataset:
            self.samples.refuse(None)
            self.samples = None

    def around(self, fetching: Fetching) -> Fetching:
        dataset = fetching.dataset
        if self.samples is not None and self.keeps_samples and self.samples.dataset is dataset:
            self.samples.begin_epoch()
            dataset = CachedDataset(self.samples)
        return _Through(dataset, fetching.batched, fetching.collate_fn, fetching.drop_last, self)

    @contextlib.contextmanager
    def serving(self, samples: int, *, is_whole_batch: bool = True) -> Iterator[None]:
        """Serve this thread while it loads that many samples, and leave a survey of it."""
        survey = Survey(
            is_typical=is_whole_batch and sys.gettrace() is None, entries=[] if self.lists_entries else None
        )
        terms = self.terms
        if store := terms.store:
            self.patch()
        began = time.thread_time()
        if store is None:
            yield
        elif (whole := self.samples) and self.keeps_samples:
            survey.samples, hits, own_seconds = samples, whole.hits, whole.own_seconds
            kept_bytes = whole.kept_bytes
            with self._parts_beside_samples(store, survey):
                yield
            if whole.refusal and whole.refusal.kind == "cache_was_stale":  # so may its functions' results be
                store.close()
            survey.hits, survey.kept_bytes = whole.hits - hits, whole.kept_bytes - kept_bytes
            if not survey.hits:
                survey.own_seconds = whole.own_seconds - own_seconds
            survey.misses = samples - survey.hits
        else:
            survey.samples = samples
            with store.kept_open(), serving(Parts(terms, survey, self._usual)):
                store.give_way()
                yield
        survey.conclude(max(1, samples), seconds := time.thread_time() - began)
        if store or seconds > _LEAST_SURVEYED_SECONDS:
            leave(survey)

    @contextlib.contextmanager
    def _parts_beside_samples(self, store: Store, survey: Survey) -> Iterator[None]:
        """They serve the rest of a batch in which samples turn out to vary, and volumes in any case."""
        if not self.has_room_for_both:
            yield
            return
        of_parts = Survey(functions=survey.functions)
        with store.kept_open(), serving(Parts(self.terms, of_parts, self._usual)):
            store.give_way()
            yield
        survey.is_typical &= of_parts.is_typical and not of_parts.hits
        survey.failure = of_parts.failure


def through_cache(fetching: Fetching, cache: Cache | None) -> Fetching:
    """Return the fetching for one epoch."""
    if cache is None:
        return fetching
    return cache.around(fetching)


@dataclass(frozen=True)
class _Through(Fetching):
    """Fetching that loads each batch through a cache."""

    cache: Cache

    def start(self) -> Fetch:
        is_in_turn = self.batched and not self.is_stream and not getattr(self.dataset, "__getitems__", None)
        return CachedFetch(self.cache, super().start(), self.batched, is_in_turn)


@dataclass
class CachedFetch(Opaque):
    """Loads one epoch's batches through a cache."""

    cache: Cache
    plain: Fetch
    is_batched: bool
    is_in_turn: bool  # torch only iterates over the ticket

    def __call__(self, ticket: Ticket) -> Any:
        cache, samples = self.cache, 1
        if self.is_batched and hasattr(ticket, "__len__"):
            samples = len(ticket)
        if cache.notice and cache.notice.is_for_this_process and cache.terms == Terms():
            if terms := cache.notice.read():
                cache.terms = terms
            elif self.is_in_turn and type(ticket) is list:
                return self._load_minding(cache.notice, ticket)
        with cache.serving(samples):
            batch = self.plain(ticket)
        if cache.samples:
            cache.samples.mind_batch(batch)
        return batch

    def _load_minding(self, notice: Notice, ticket: list[Any]) -> Any:
        """Begin without the cache, and go on with it as soon as it is on."""

        def indices() -> Iterator[Any]:
            for done, index in enumerate(ticket):
                if self.cache.terms.store is None and (terms := notice.read()):
                    served.close()
                    self.cache.terms = terms
                    served.enter_context(self.cache.serving(len(ticket) - done, is_whole_batch=False))
                yield index

        with contextlib.ExitStack() as served:
            served.enter_context(self.cache.serving(len(ticket)))
            return self.plain(indices())
