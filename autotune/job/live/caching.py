"""When each loader of the job is cached, and what is said of it."""

import contextlib
import math
import os
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset

from autotune.cache import place
from autotune.cache.caches import Cache, open_cache
from autotune.cache.estimate import PlainCost, Survey, hit_seconds
from autotune.cache.notice import new_notice
from autotune.cache.parts import Terms
from autotune.cache.samples import why_samples_vary
from autotune.cache.store import Store, shared_store
from autotune.cache.values import pack_exactly
from autotune.errors import AutotuneError
from autotune.findings.cache import contents, holding, prospect, refusals
from autotune.findings.finding import Finding
from autotune.guess.evidence import PROBATION_BATCHES
from autotune.guess.stock import why_wrong_on_stock
from autotune.job.live.footprint import ranks_here, usable_cores
from autotune.job.live.options import Options
from autotune.job.live.tuner import LiveTuner
from autotune.job.watching import say
from autotune.tuning.reading import Reading
from autotune.units import GB

# The job is starved if it waits this share of a step, and the cores are the limit if feeding it takes this share.
_STARVED_SHARE, _FULL_SHARE = 0.05, 0.75
_LEAST_LOAD_SECONDS, _LEAST_COMPUTING_SHARE = 0.002, 0.25
# Until samples are seen to come again, keeping them may take this share of the loading. A job that trains, and so
# will most likely have another epoch, may keep a whole one that costs little.
_RISKED_SHARE, _RISKED_SECONDS, _RISKED_SECONDS_FOR_AN_EPOCH = 0.005, 0.05, 1.5
_MOST_MISSES_A_HIT = 10
_MEASURED_BATCHES, _BATCHES_TO_JUDGE, _MOST_COST_LEFT = 3, 8, 0.9
_BATCHES_ON_TRUST, _SAMPLES_TO_JUDGE, _WAITING_RATIO = 200, 256, 1.5
_SAMPLES_TO_FIND_A_CALL = 64
_BATCHES_BEFORE_A_WORD, _BATCHES_BEFORE_ONE_TIMING = 4, 16
_LEAST_GAIN = 1.2
_SECONDS_UNTIL_WARM, _HITS_A_MISS_WHEN_WARM = 10, 2
# These are left as the user or a profile set them up.
_HANDS_OFF = ("only_watching", "has_a_profile")
_NOTHING = contextlib.nullcontext()


@dataclass
class _Loader:
    """One loader's cache, and what has been seen of it."""

    tuner: LiveTuner
    cache: Cache
    cores: float
    first_dataset: Callable[[], Any]
    could_keep_samples: bool = False
    survey: Survey = field(default_factory=Survey)
    epochs: int = 0
    batches: int = 0  # when it was last minded
    timed_at: int = 0  # when a batch was last loaded without it, for comparison
    is_needed: bool = False
    known_cost: PlainCost | None = None  # once the cache has paid here or in an earlier process
    is_given_up: bool = False
    has_spoken: bool = False

    @property
    def batch_size(self) -> int:
        return self.tuner.described.get("batch_size") or 1

    @property
    def key(self) -> bytes:
        """Under which the store keeps `known_cost`."""
        return f"{self.tuner.name} {self.tuner.described.get('dataset')}".encode(errors="replace")

    def recall(self, store: Store) -> None:
        if type(cost := store.get(self.key)[0]) is tuple:
            self.known_cost, self.is_needed = PlainCost(*cost), True

    def catch_up(self) -> None:
        state, survey = self.tuner.known.state, self.survey
        self.batches = self.tuner.stopwatch.batches
        if state.survey.samples or state.survey.plain:
            self.tuner.controller.note_flux(is_over=not self._is_warming(state.survey))
            survey.add(state.survey)
            state.survey = Survey()
            self.tuner.spared_seconds = survey.spared_seconds(_MEASURED_BATCHES, self.known_cost)

    def _is_warming(self, latest: Survey) -> bool:
        """Whether a trial would be out of date before it could pay. A first worker is always worth having."""
        tuner, stopwatch = self.tuner, self.tuner.stopwatch
        if not (latest.kept_bytes and self.is_needed and tuner.length and tuner.controller.settings.processes):
            return False
        if self.batches > tuner.length:
            return self.batches <= 2 * tuner.length and latest.misses * _HITS_A_MISS_WHEN_WARM > latest.hits
        period = stopwatch.mean_step + stopwatch.wait_seconds / max(1, self.batches)
        return (tuner.length - self.batches) * period < _SECONDS_UNTIL_WARM

    @property
    def is_short_of_cores(self) -> bool:
        """Whether the job waits, and more workers could not end that."""
        stopwatch, controller = self.tuner.stopwatch, self.tuner.controller
        step, cost = stopwatch.mean_step, self.tuner.last_load
        last = Reading(self.tuner.own, step, wait=cost.seconds, load=cost.seconds, load_cpu=cost.cpu_seconds)
        latest = controller.latest or last
        has_waited = stopwatch.idle_seconds > _STARVED_SHARE * step * stopwatch.batches
        if stopwatch.batches < PROBATION_BATCHES or latest.load_cpu < _LEAST_LOAD_SECONDS:
            return False
        if not (step and has_waited and latest.is_starved):
            return False
        # Workers that share a core each get only their part of it.
        if latest.load_cpu < _LEAST_COMPUTING_SHARE * latest.load * min(
            1, self.cores / max(1, latest.settings.processes)
        ):
            return False
        is_at_its_best = controller.is_settled and latest.wait > _STARVED_SHARE * latest.step
        return is_at_its_best or latest.load_cpu + latest.other_cpu > _FULL_SHARE * self.cores * latest.step

    @property
    def samples_come_again(self) -> bool:
        is_a_later_epoch = self.epochs > 1 and self.batches >= (self.tuner.length or 0)
        # With persistent workers, one iterator serves all epochs.
        is_a_later_epoch |= self.batches > (self.tuner.length or math.inf)
        return is_a_later_epoch or self.survey.hits * _MOST_MISSES_A_HIT > self.survey.misses

    def is_worth_the_risk(self, *, job_trains: bool) -> bool:
        tuner, survey = self.tuner, self.survey
        if self.samples_come_again:
            return True
        if survey.samples and self.cache.terms.store is None:  # it does not flicker
            return False
        for_an_epoch = survey.own_seconds
        if tuner.length and survey.samples:
            for_an_epoch *= tuner.length * self.batch_size / survey.samples
        if job_trains and for_an_epoch < _RISKED_SECONDS_FOR_AN_EPOCH:
            return True
        return survey.own_seconds < _RISKED_SECONDS + _RISKED_SHARE * tuner.known.state.counters.load_cpu_seconds

    def is_due_for_timing(self, *, is_trusted: bool) -> bool:
        """Whether one batch should load without it. One at a time hides behind those that are loaded ahead."""
        wait = _BATCHES_ON_TRUST if is_trusted else _MEASURED_BATCHES
        if self.known_cost and not self.survey.plain:  # so that a short trial of a sweep can tell what it gained
            wait = _BATCHES_BEFORE_ONE_TIMING
        if len(self.survey.plain) >= _MEASURED_BATCHES or self.survey.served_samples < wait * self.batch_size:
            return False
        return self.batches > self.timed_at + self.tuner.controller.settings.batches_ahead + 1

    @property
    def pays(self) -> bool | None:
        costs = self.survey.before_and_after(_MEASURED_BATCHES)
        if costs is None:
            return None
        return costs[1] <= _MOST_COST_LEFT * costs[0]

    @property
    def is_too_quick(self) -> bool:
        """Whether it loads a sample in less time than a hit takes."""
        plain, counters = self.survey.plain, self.tuner.known.state.counters
        is_waiting = counters.load_seconds > _WAITING_RATIO * counters.load_cpu_seconds  # which hits spare too
        if is_waiting or self.survey.samples < _SAMPLES_TO_JUDGE:
            return False
        if len(plain) >= _MEASURED_BATCHES and statistics.median(plain) < hit_seconds(1, 0):
            return True
        return len(self.survey.served) >= _BATCHES_TO_JUDGE and self.pays is False

    @property
    def is_useless(self) -> bool:
        survey = self.survey
        if self.pays is not None:
            return len(survey.served) >= _BATCHES_TO_JUDGE and not self.pays
        if not (survey.hits or survey.misses):
            return survey.samples >= max(_SAMPLES_TO_FIND_A_CALL, _BATCHES_TO_JUDGE * self.batch_size)
        return not survey.hits and survey.samples > 3 * (self.tuner.length or math.inf) * self.batch_size

    def give_up(self, why: str) -> None:
        self.is_given_up = True
        self.cache.follow(None)
        self.cache.set_terms(Terms())
        say(f"{self.tuner.name} is not cached: {why}")

    def words(self) -> str:
        cache, survey, store = self.cache, self.survey, self.cache.store
        has_results = cache.keeps_samples or survey.has_decoded or None in survey.functions.values()
        # Torch's own workers send no surveys.
        if store is None or not store.held_bytes or (survey.samples and not has_results):
            return f"holds nothing: no sample, function or decoded file could be kept.{refusals(survey.functions)}"
        costs = survey.before_and_after(_MEASURED_BATCHES, self.known_cost)
        held = holding(
            store.held_bytes,
            contents(cache.keeps_samples, survey.functions),
            is_full=store.is_full,
            hit_share=survey.hits / max(1, survey.hits + survey.misses),
            costs=costs and (costs[0] * self.batch_size, costs[1] * self.batch_size),
        )
        if cache.keeps_samples or None in survey.functions.values():
            return held
        return held + refusals(survey.functions)


class Caches:
    """The cache of each loader of the job. Unless it was asked for, it is on only while it pays, or soon may."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._is_off = options.watch or bool(os.environ.get(place.OFF_VARIABLE))
        self._loaders: dict[LiveTuner, _Loader] = {}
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
            loader = _Loader(tuner, self._new_cache(tuner, dataset), usable_cores(), tuner.source)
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

    def _mind(self, loader: _Loader) -> None:
        loader.catch_up()
        loader.is_needed = loader.is_needed or loader.is_short_of_cores
        if failure := loader.survey.failure:
            loader.give_up(str(Finding("own_error", error=failure)))
        elif not self._options.cache:
            loader.cache.set_terms(self._terms_for(loader))
        elif loader.cache.keeps_samples and loader.is_too_quick:
            loader.give_up("its samples load about as fast as kept ones would")
        elif not loader.has_spoken and loader.batches >= min(_BATCHES_BEFORE_A_WORD, loader.tuner.length or math.inf):
            loader.has_spoken = True
            say(f"the cache of {loader.tuner.name} so far {loader.words()}")

    def _terms_for(self, loader: _Loader) -> Terms:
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
            yield f"  The cache of {loader.tuner.name} {loader.words()}"
        elif not self._options.cache and (words := _prospect(loader)):
            yield f"  For {loader.tuner.name}, {words}"


def _prospect(loader: _Loader) -> str | None:
    """Return what keeping whole samples would take and gain."""
    tuner, evidence = loader.tuner, loader.tuner.known.evidence
    latest, samples = tuner.controller.latest, tuner.described.get("samples")
    if not (latest and latest.is_starved and latest.load and samples and loader.could_keep_samples):
        return None
    if tuner.stopwatch.is_in_background:  # the job may not wait for it at all
        return None
    if tuner.known.state.drawn_from or evidence.has_changed or evidence.last_miss or not evidence.batch_bytes:
        return None
    held = {hold.finding.kind for hold in evidence.holds.values() if hold.finding}
    # Such loads are not kept.
    if why_wrong_on_stock(evidence) or evidence.assigned or held & {"loading_has_effect", "batch_is_the_datasets"}:
        return None
    share = 1 - hit_seconds(loader.batch_size, evidence.batch_bytes) / latest.load
    restarts = tuner.habits.restart_seconds / max(1, tuner.stopwatch.batches)  # which no cache spares
    gain = latest.period / max(latest.period - latest.wait + restarts, latest.period * (1 - share), 1e-9)
    if gain < _LEAST_GAIN:
        return None
    return prospect(evidence.batch_bytes * samples // loader.batch_size, True, share, gain)
