"""When each loader of the job is cached."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from autotune.cache import place
from autotune.cache.caches import Cache, open_cache
from autotune.cache.candidates import candidate_codes
from autotune.cache.notice import new_notice
from autotune.cache.parts import Terms
from autotune.cache.samples import why_samples_vary
from autotune.cache.store import Store, shared_store
from autotune.cache.values import pack_exactly
from autotune.errors import AutotuneError
from autotune.findings.finding import Finding
from autotune.job.live.cache_report import what_it_holds, what_the_flag_would_do
from autotune.job.live.cached_loader import CachedLoader
from autotune.job.live.footprint import ranks_here, usable_cores
from autotune.job.live.options import Options
from autotune.job.live.tuner import LiveTuner
from autotune.job.watching import say
from autotune.units import GB

_BATCHES_BEFORE_A_WORD = 4
# These are left as the user or a profile set them up.
_HANDS_OFF = ("only_watching", "has_a_profile")
_NOTHING = contextlib.nullcontext()


class Caches:
    """The cache of each loader of the job. Unless it was asked for, it is on only while it pays, or soon may."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._is_off = options.watch or bool(os.environ.get(place.OFF_VARIABLE))
        self._loaders: dict[LiveTuner, CachedLoader] = {}
        self._store: Store | None = None

    def bytes_for(self, tuner: LiveTuner) -> int:
        """Return what a profile must allow for, if the loader's speed is the cache's doing."""
        loader = self._loaders.get(tuner)
        if loader is None or not (self._options.cache or loader.survey.hits):
            return 0
        return loader.cache.held_bytes

    def is_wanted_for(self, tuner: LiveTuner) -> bool:
        loader = self._loaders.get(tuner)
        return loader is not None and not loader.is_given_up and (self._options.cache or loader.is_needed)

    def for_an_epoch(self, tuner: LiveTuner, dataset: Any) -> Cache | None:
        if self._is_off:
            return None
        if (loader := self._loaders.get(tuner)) is None:
            loader = CachedLoader(tuner, self._new_cache(tuner, dataset), usable_cores(), tuner.source)
            self._loaders[tuner] = loader
            loader.could_keep_samples = tuner.length is not None and not why_samples_vary(dataset)
            # Validation decodes as training does, with less of a step to hide behind.
            loader.is_needed = any(one.is_needed and not one.is_given_up for one in self._loaders.values())
            if not self._options.cache and place.may_be_filled() and (store := self._shared_store()):
                loader.recall(store)
        loader.epochs += 1
        loader.could_keep_samples &= loader.first_dataset() is dataset  # another's would be dropped
        loader.cache.follow(dataset)
        self._mind(loader)
        return loader.cache

    def while_only_timed(self, tuner: LiveTuner, loader: Any = None) -> contextlib.AbstractContextManager[None]:
        """For torch's own iterator. The workers that it forks meanwhile go on using the cache."""
        if not (self._options.cache and tuner.only_timed) or tuner.only_timed.kind in _HANDS_OFF:
            return _NOTHING
        if loader is not None:
            tuner.guarded(self.for_an_epoch, tuner, loader.dataset)
        if known := self._loaders.get(tuner):
            return known.cache.serving(known.batch_size)
        return _NOTHING

    def _new_cache(self, tuner: LiveTuner, dataset: Any) -> Cache:
        if not self._options.cache or (store := self._shared_store()) is None:
            return Cache(notice=new_notice() if tuner.own.processes else None)
        # Whole samples cannot outlast the run, and would keep their parts from doing so.
        is_whole = not (
            tuner.only_timed or isinstance(dataset, IterableDataset) or place.DIRECTORY_VARIABLE in os.environ
        )
        own_gb = store.limit_bytes / ranks_here() / GB
        try:
            return open_cache(dataset, own_gb, keeps_samples=is_whole, keeps_functions=True, parts_store=store)
        except AutotuneError as error:
            say(f"{tuner.name} is not cached: {error}")
            return Cache()

    def _shared_store(self) -> Store | None:
        if self._store is None and not self._is_off:
            try:
                limit = (self._options.ram_budget_bytes or math.inf) / 2
                self._store = shared_store(limit, may_use_ram=self._options.cache)
            except OSError as error:
                self._is_off = True
                say(str(Finding("no_place_for_cache", error=str(error))))
        return self._store

    def mind(self) -> None:
        """Call it before each batch."""
        for loader in self._loaders.values():
            if loader.batches != loader.tuner.stopwatch.batches and not loader.is_given_up:
                loader.tuner.guarded(self._mind, loader)

    def _mind(self, loader: CachedLoader) -> None:
        loader.catch_up()
        loader.is_needed = loader.is_needed or loader.is_short_of_cores
        if loader.is_needed and loader.functions is None and (dataset := loader.tuner.source()) is not None:
            loader.functions = candidate_codes(dataset)
        if failure := loader.survey.failure:
            loader.give_up(str(Finding("own_error", error=failure)))
        elif not self._options.cache:
            loader.cache.set_terms(self._terms_for(loader))
        elif loader.cache.keeps_samples and loader.is_too_quick:
            loader.give_up("its samples load about as fast as kept ones would")
        elif not loader.has_spoken and loader.batches >= min(_BATCHES_BEFORE_A_WORD, loader.tuner.length or math.inf):
            loader.has_spoken = True
            say(f"so far, the cache of {loader.tuner.name} {what_it_holds(loader)}")

    def _terms_for(self, loader: CachedLoader) -> Terms:
        loader.is_given_up = loader.is_given_up or loader.tuner.has_failed or (loader.is_needed and loader.is_useless)
        job_trains = any(one.trains for one in self._loaders)
        if loader.is_given_up or not (loader.is_needed and loader.is_worth_the_risk(job_trains=job_trains)):
            return Terms()
        if loader.is_due_for_timing(is_trusted=any(one.known_cost for one in self._loaders.values())):
            loader.timed_at = loader.batches
            return Terms(is_timed=True)
        if store := self._shared_store():
            loader.cache.patch()  # here, or each worker that is forked would have to
        if store and not loader.known_cost and loader.pays:
            loader.known_cost = loader.survey.plain_cost
            store.put(loader.key, pack_exactly(tuple(loader.known_cost)))
        return Terms(store, is_on_trial=not loader.samples_come_again)

    def lines(self, tuners: list[LiveTuner]) -> Iterator[str]:
        """For the end of the job's summary: one line, on the loader that it mattered most to."""
        loaders = [self._loaders[one] for one in tuners if one in self._loaders]
        if not loaders:
            return
        loader = max(loaders, key=lambda one: one.tuner.stopwatch.wait_seconds + one.tuner.spared_seconds)
        loader.catch_up()
        if (self._options.cache and not loader.is_given_up) or (loader.survey.hits and loader.cache.held_bytes):
            yield f"  The cache of {loader.tuner.name} {what_it_holds(loader)}"
        elif not self._options.cache and (words := what_the_flag_would_do(loader)):
            yield f"  For {loader.tuner.name}, {words}"
