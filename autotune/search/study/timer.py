"""Timing settings, and teaching each reading to the rates and the memory forecast."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from autotune.findings.finding import Finding
from autotune.profiler.costly_lines import CostlyLine
from autotune.search.study.windows import plan_window, seconds_per_batch
from autotune.tuning.measure import (
    MOST_REPLAYED,
    Check,
    Facts,
    LaunchTooShort,
    Measure,
    NeedsWholeEpochs,
    Timing,
    TrialFailed,
    Window,
)
from autotune.tuning.memory import Forecast, Resources
from autotune.tuning.settings import Settings
from autotune.tuning.speed import Rates
from autotune.units import GB

SCREEN_SECONDS = 0.4
_CEILING_SECONDS = 0.3
# A window that takes this many times as long as planned has lost.
_GIVE_UP_FACTOR = 2.0
# A window must meet several of the slow batches to be fair.
_OUTLIER_BATCHES, _MOST_LONGER_FOR_OUTLIERS = 100, 8
_CROWDED_ROUNDS = 4
_CHEAP_WARM_UP_SECONDS = 0.75
# Such batches take a further round to touch all the memory that they will go on using.
_LARGE_BATCH_BYTES = 1_000_000
_REPLAYED_BYTES = 64_000_000
# A step this long, and this many times the usual, was a compilation or a save.
_PAUSE_SECONDS, _PAUSE_STEPS, _MOST_PAUSES = 1.0, 10, 2
# Replaying a step that computes is noisy, so the real steps count where they were a little quicker.
_REPLAY_ERROR = 0.75
# New workers copy pages, fill memos and collect garbage, at 0.1 s a time. These extra warm-ups are tried in turn.
_START_UP_SECONDS = (1.5, 4.0)
# Workers may still be starting if they are this much slower than warm ones, and were if waiting gains that much.
_MAY_BE_STARTING, _WERE_STARTING = 1.15, 1.12


@dataclass(frozen=True)
class Reading:
    """One timed window, and what it means for an epoch."""

    window: Window
    timing: Timing
    period: float  # seconds a batch, over a whole epoch
    cost_seconds: float  # what taking this reading cost the search


class Timer:
    """The readings of every setting, and the models of speed and memory that learn from them."""

    def __init__(self, measure: Measure, facts: Facts, resources: Resources) -> None:
        self._measure = measure
        self._facts = facts
        cores = min(resources.cores / facts.ranks_on_node, facts.cores)
        self.rates = Rates(facts, cores, facts.batch_seconds, 0)
        self.forecast = Forecast(facts, resources, 0, facts.batch, facts.other_loaders)
        self.readings: dict[Settings, list[Reading]] = defaultdict(list)
        self.ceiling: Timing | None = None
        self.epoch_batches = facts.epoch_batches
        self.free_vram_share = facts.free_vram_share
        self.cache_needs_bytes = 0
        self.leaked_bytes = 0.0  # a batch
        self.costly_lines: tuple[CostlyLine, ...] = ()
        self.findings: dict[Finding, None] = {}  # from what the loop did during trials
        self._start_up_batches: dict[str, int] = {}  # by family, once it has been looked into

    @property
    def wait_for_others(self) -> float:
        """Return the part of a step that is spent waiting for other loaders."""
        if self.ceiling is None:
            return 0
        return min(self.ceiling.other_wait, self.rates.step)

    def latest(self, settings: Settings) -> Timing:
        return self.readings[settings][-1].timing

    def pooled(self, settings: Settings) -> Timing:
        return Timing.pooled([reading.timing for reading in self.readings[settings]])

    def standing(self, settings: Settings) -> float:
        """Return its period, unless that is luck: a window may meet no slow batch that its queue cannot cover."""
        return max(self.period(settings), self.rates.stalled_period(settings))

    def cost_seconds(self, members: list[Settings]) -> float:
        """Return what timing each once more would take."""
        return sum(statistics.median(one.cost_seconds for one in self.readings[each]) for each in members)

    def forget(self, settings: Settings) -> None:
        self.readings.pop(settings, None)

    def learn_from(self, settings: Settings, check: Check) -> None:
        self.epoch_batches = self.epoch_batches or check.epoch_batches
        self.forecast.growth_bytes = max(self.forecast.growth_bytes, check.growth_bytes)
        self.leaked_bytes = max(self.leaked_bytes, check.leaked_bytes)
        if settings.cache_ram_gb and not check.veto:
            self.cache_needs_bytes = check.sample_bytes * self._facts.summary["samples"]

    def period(self, settings: Settings) -> float:
        readings = self.readings[settings]
        batches = sum(reading.timing.batches for reading in readings)
        return sum(reading.period * reading.timing.batches for reading in readings) / batches

    def time(self, settings: Settings, seconds: float, *, may_give_up: bool = False, quick: bool = False) -> Reading:
        """Take a reading and keep it. A `quick` one does not wait out the start-up or the stockpile."""
        reading = self._read(settings, seconds, self.cache_share(settings), may_give_up=may_give_up, quick=quick)
        if not quick and self._may_have_timed_the_start_up(reading):
            reading = self._past_the_start_up(reading)
        self.readings[settings].append(reading)
        self.rates.learn(settings, reading.timing)
        if self.forecast.base_bytes:
            self.forecast.learn(settings, reading.timing)
        return reading

    def cold_period(self, settings: Settings) -> float:
        """Time the first epoch of a cache."""
        return self._read(settings, SCREEN_SECONDS, hit_share=0).period

    def _may_have_timed_the_start_up(self, reading: Reading) -> bool:
        settings = reading.window.settings
        if not settings.processes or settings.cache_ram_gb or settings.family in self._start_up_batches:
            return False
        is_long = reading.window.whole_epochs or reading.timing.seconds > _START_UP_SECONDS[0]
        is_explained = reading.timing.as_reading(settings, self.rates.step, reading.period).has_busy_pools
        return not (is_long or is_explained) and self._falls_short(reading)

    def _falls_short(self, reading: Reading) -> bool:
        """Return whether its loads computed for longer than other settings showed, and would lead without that."""
        others = [one for one, readings in self.readings.items() if readings]
        load_cpu = self.rates.load_cpu if others else 0  # the first setting can only go by the step
        settings, timing = reading.window.settings, reading.timing
        warm = self.rates.period_of(settings, timing, load_cpu)
        excess = (timing.load_cpu + timing.load_queued - load_cpu) / settings.processes
        could_lead = warm < min(map(self.period, others), default=math.inf)
        return could_lead and min(timing.period, warm + excess) > _MAY_BE_STARTING * warm

    def _past_the_start_up(self, reading: Reading) -> Reading:
        """Lengthen the warm-up of such workers while that pays. It then holds for all their windows, the race's too."""
        settings, cold_period, needed = reading.window.settings, reading.timing.period, 0
        for seconds in _START_UP_SECONDS:
            self._start_up_batches[settings.family] = batches = round(seconds / cold_period)
            before, reading = reading, self._read(settings, SCREEN_SECONDS, hit_share=0, may_give_up=True)
            if before.timing.period < _WERE_STARTING * reading.timing.period:
                break
            needed = batches
            if not self._falls_short(reading):
                break
        self._start_up_batches[settings.family] = needed
        return reading

    def _read(
        self, settings: Settings, seconds: float, hit_share: float, *, may_give_up: bool = False, quick: bool = False
    ) -> Reading:
        period = self._expected_period(settings, hit_share)
        if self.rates.has_outliers and not quick:
            seconds = max(seconds, min(_OUTLIER_BATCHES * self.rates.step, _MOST_LONGER_FOR_OUTLIERS * seconds))
        if self.rates.is_crowded and not quick:  # the slowest reader sets a round's time, so one round says little
            seconds = max(seconds, _CROWDED_ROUNDS * settings.num_workers * self.rates.step)
        began = self._measure.now()
        give_up_seconds = _GIVE_UP_FACTOR * max(seconds, 4 * period) if may_give_up else math.inf
        # A full warm-up also lets workers touch their memory, so it is skipped only where it is dear.
        is_dear = settings.batches_ahead * period > _CHEAP_WARM_UP_SECONDS
        stockpile_matters = not (quick or (is_dear and self.rates.is_hidden(settings)))
        window, timing = self._run(
            lambda: replace(
                self._plan(settings, period, seconds, stockpile_matters=stockpile_matters),
                cache_hit_share=hit_share,
                give_up_seconds=give_up_seconds,
            )
        )
        period = seconds_per_batch(window, timing, self.rates.step, self.epoch_batches)
        return Reading(window, timing, period, self._measure.now() - began)

    def time_ceiling(self, baseline: Settings, *, may_pin: bool) -> bool:
        """Learn what the step costs alone. Return False if it failed on a replayed batch."""
        first, rates, has_failed = self.readings[baseline][0].timing, self.rates, False
        step_guess = max(first.period - first.wait, first.period / 50)
        # A pinned batch reaches the device sooner, and one that spills VRAM later; the better of the two counts.
        try:
            for pinned in sorted({False, may_pin}):
                timing = self._replay(baseline.updated(pin_memory=pinned), step_guess, first.period)
                self.ceiling = min(self.ceiling or timing, timing, key=lambda one: one.period)
        except TrialFailed:
            has_failed = True
        if self.ceiling is None:
            rates.step, rates.step_cpu = step_guess, max(0, first.trainer_cpu - first.wait_cpu)
        else:
            replayed = self.ceiling.period
            computes = self._facts.device == "cpu" and self.ceiling.trainer_cpu > replayed / 2
            rates.step = replayed
            if computes and not baseline.batches_ahead and step_guess > _REPLAY_ERROR * replayed:
                rates.step = min(step_guess, replayed)
            rates.step_cpu = self.ceiling.trainer_cpu * rates.step / self.ceiling.period
        self.forecast.base_bytes = first.idle_ram_bytes or 1
        self.forecast.learn(baseline, first)
        return not has_failed

    def time_past_the_stockpile(self, settings: Settings) -> None:
        """Replace a quick reading that a full queue may have flattered."""
        if settings.batches_ahead and not self.rates.is_hidden(settings):
            quick = self.readings.pop(settings)
            try:
                self.time(settings, SCREEN_SECONDS)
            finally:
                self.readings[settings] = self.readings[settings] or quick

    def _replay(self, settings: Settings, period: float, most_period: float) -> Timing:
        def plan() -> Window:
            window = replace(
                self._plan(Settings(), period, _CEILING_SECONDS),
                settings=settings,
                replay=True,
                most_replayed=max(1, min(MOST_REPLAYED, _REPLAYED_BYTES // max(1, self.forecast.batch.size_bytes))),
                give_up_seconds=_GIVE_UP_FACTOR * max(_CEILING_SECONDS, 4 * most_period),
            )
            room = (self._measure.most_batches or math.inf) - window.warm - window.lead_batches
            return replace(window, batches=int(max(1, min(window.batches, room))))

        return self._run(plan)[1]

    def _expected_period(self, settings: Settings, hit_share: float) -> float:
        if self.readings.get(settings):
            return self.period(settings)
        if not self.rates.load_cpu and not math.isfinite(self.rates.reading):
            return self._facts.batch_seconds
        return max(self.rates.step, (1 - hit_share) * self.rates.period(settings))

    def cache_share(self, settings: Settings) -> float:
        return min(1.0, settings.cache_ram_gb * GB / max(1, self.cache_needs_bytes))

    def _plan(self, settings: Settings, period: float, seconds: float, *, stockpile_matters: bool = False) -> Window:
        return plan_window(
            settings,
            period=period,
            seconds=seconds,
            accumulation=self._facts.accumulation,
            epoch_batches=self.epoch_batches,
            most_batches=self._measure.most_batches,
            stockpile_matters=stockpile_matters,
            cold_rounds=int(self.forecast.batch.size_bytes > _LARGE_BATCH_BYTES),
            start_up_batches=self._start_up_batches.get(settings.family, 0) * bool(settings.processes),
        )

    def _run(self, plan: Callable[[], Window]) -> tuple[Window, Timing]:
        pauses = 0
        while True:
            try:
                timing = self._measure.time(window := plan())
            except LaunchTooShort:
                continue
            except TrialFailed as failure:
                cuts_epochs = self._facts.is_stream and not self._facts.keeps_epochs_whole
                if cuts_epochs and failure.veto.kind == "crashed" and self._facts.ranks == 1:
                    raise NeedsWholeEpochs from None
                raise
            # Later ones mix in other settings, where torch's code for sending a batch can stand out.
            is_later = any(self.readings.values())
            self.costly_lines = self.costly_lines or tuple(
                line for line in timing.costly_lines if not (is_later and line.place.where.startswith("torch/"))
            )
            self.findings |= dict.fromkeys(timing.findings)
            usual_step = max(self.rates.step, self._facts.batch_seconds) * self._facts.accumulation
            if timing.longest_step > max(_PAUSE_SECONDS, _PAUSE_STEPS * usual_step) and pauses < _MOST_PAUSES:
                pauses += 1
                continue
            self.epoch_batches = timing.epoch_batches or self.epoch_batches
            shares = [share for share in (self.free_vram_share, timing.free_vram_share) if share is not None]
            self.free_vram_share = min(shares, default=None)
            return window, timing
