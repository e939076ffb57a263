"""What has been seen of one loader's cache: whether it is needed, worth the risk, and pays."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from autotune.cache.caches import Cache
from autotune.cache.estimate import PlainCost, Survey, hit_seconds
from autotune.cache.parts import Terms
from autotune.cache.store import Store
from autotune.guess.evidence import PROBATION_BATCHES
from autotune.job.live.tuner import LiveTuner
from autotune.job.watching import say
from autotune.tuning.reading import Reading

# The job is starved if it waits this share of a step, and the cores are the limit if feeding it takes this share.
_STARVED_SHARE, _FULL_SHARE = 0.05, 0.75
_LEAST_LOAD_SECONDS, _LEAST_COMPUTING_SHARE = 0.002, 0.25
# Until samples are seen to come again, keeping them may take this share of the loading. A job that trains, and so
# will most likely have another epoch, may keep a whole one that costs little.
_RISKED_SHARE, _RISKED_SECONDS, _RISKED_SECONDS_FOR_AN_EPOCH = 0.005, 0.05, 1.5
_MOST_MISSES_A_HIT = 10
# Finding out whether samples share files keeps fewer than the root of their number: 2% of so many.
_SAMPLES_OF_A_LONG_EPOCH, _LEAST_SAMPLES_A_FILE = 2000, 3
_MEASURED_BATCHES, _BATCHES_TO_JUDGE, _MOST_COST_LEFT = 3, 8, 0.9
_BATCHES_ON_TRUST, _SAMPLES_TO_JUDGE, _WAITING_RATIO = 200, 256, 1.5
_SAMPLES_TO_FIND_A_CALL = 64
_BATCHES_BEFORE_ONE_TIMING = 16
_SECONDS_UNTIL_WARM, _HITS_A_MISS_WHEN_WARM = 10, 2


@dataclass
class CachedLoader:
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
    functions: list[CodeType] | None = None  # that `--cache` would try to keep; the dataset may be gone by the report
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

    @property
    def _may_share_files(self) -> bool:
        """Whether its hits so far, and one more, would foretell many. Among n draws from m files, n * n / 2m repeat."""
        survey, samples = self.survey, (self.tuner.length or 0) * self.batch_size
        files = (survey.hits + survey.misses) ** 2 / (2 * (survey.hits + 1))
        return samples >= max(_SAMPLES_OF_A_LONG_EPOCH, files * _LEAST_SAMPLES_A_FILE)

    def is_worth_the_risk(self, *, job_trains: bool) -> bool:
        tuner, survey = self.tuner, self.survey
        if self.samples_come_again:
            return True
        if survey.samples and self.cache.terms.store is None:  # it does not flicker
            return False
        for_an_epoch = survey.own_seconds
        if tuner.length and survey.samples:
            for_an_epoch *= tuner.length * self.batch_size / survey.samples
        if self._may_share_files or (job_trains and for_an_epoch < _RISKED_SECONDS_FOR_AN_EPOCH):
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
    def costs(self) -> tuple[float, float] | None:
        """The seconds that a batch takes on a core, without the cache and with it."""
        costs = self.survey.before_and_after(_MEASURED_BATCHES, self.known_cost)
        return costs and (costs[0] * self.batch_size, costs[1] * self.batch_size)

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
