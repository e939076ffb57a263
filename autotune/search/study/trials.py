"""Trying settings against a baseline: each is vetted, then timed, and rejected if either fails."""

import contextlib
from collections.abc import Callable

from autotune.errors import AutotuneError
from autotune.findings.finding import Finding
from autotune.search.study.options import Options
from autotune.search.study.statistics import LEAST_GAIN
from autotune.search.study.timer import SCREEN_SECONDS, Reading, Timer
from autotune.search.study.vetting import Vetting
from autotune.tuning.measure import Check, Facts, Measure, TrialFailed
from autotune.tuning.memory import Resources
from autotune.tuning.settings import Settings

# With more waiting than this, the ceiling alone does not end the search.
_MOST_WAIT_AT_CEILING = 0.1


class Trials:
    """What one search knows: its baseline, its readings, and what is held against which settings."""

    def __init__(
        self, measure: Measure, facts: Facts, resources: Resources, options: Options, say: Callable[[str], None]
    ) -> None:
        self.measure = measure
        self.facts = facts
        self.options = options
        self.say = say
        self.timer = Timer(measure, facts, resources)
        self.vetting = Vetting(measure, facts, options, self.timer)
        self.baseline = facts.own
        self.faults: list[tuple[Settings, Finding]] = []  # in the user's own settings
        self.proposers: dict[Settings, str] = {}
        self.cache_prospect: Check | None = None  # without --cache, what it would hold

    def establish_baseline(self, launch_fault: Finding | None) -> None:
        """Time the user's settings, or the nearest sound ones, and then how fast anything could be."""
        if launch_fault:
            self._retreat(launch_fault)
        if self.options.pin_memory == "never":
            self.baseline = self.baseline.updated(pin_memory=False)
        while fault := self._fault_in_baseline():
            if not self.baseline.num_workers:
                raise AutotuneError(f"Nothing could be measured: even without workers, {fault}")
            self.say(f"your {self.baseline.describe()}: {fault.cause}")
            self._retreat(fault)
            self.measure.launch(self.baseline, f"with {self.baseline.describe()}")
        self.say(f"yours ({self.baseline.describe()}): {1 / self.timer.period(self.baseline):.1f} batches/s")
        if not self.timer.time_ceiling(self.baseline, may_pin=self.vetting.may_pin):
            self.leave_unchecked("The ceiling is unknown: the step failed on a replayed batch.")
        if self.timer.ceiling:
            self.say(f"ceiling (data costs nothing): {1 / self.timer.ceiling.period:.1f} batches/s")
        self.timer.time_past_the_stockpile(self.baseline)
        if self.facts.other_loaders:
            with contextlib.suppress(TrialFailed):
                self.timer.forecast.other_loaders = self.measure.other_loaders()

    def _retreat(self, fault: Finding) -> None:
        faulty = self.baseline
        self.faults.append((faulty, fault))
        self.vetting.vetoes.add(faulty, fault)
        self.timer.forget(faulty)
        if fault.scope == "persistence" and faulty.persistent_workers:
            self.baseline = faulty.updated(persistent_workers=False)
        else:
            self.baseline = faulty.updated(num_workers=0)

    def _fault_in_baseline(self) -> Finding | None:
        try:
            if self.baseline.processes and (veto := self.vetting.check(self.baseline, self.baseline).veto):
                return veto
            self.timer.time(self.baseline, SCREEN_SECONDS, quick=True, may_give_up=True)
        except TrialFailed as failure:
            return failure.veto
        return None

    def baseline_is_at_ceiling(self) -> bool:
        reading, rates = self.timer.readings[self.baseline][-1], self.timer.rates
        keeps_up = reading.period <= rates.step * LEAST_GAIN
        lost_share = self._lost_share()
        if self.facts.device != "cpu":
            return keeps_up and not self.ceiling_is_in_doubt()
        contention = reading.timing.worker_cpu / rates.cores / reading.period
        if lost_share + contention < LEAST_GAIN - 1:
            return True
        return bool(self.baseline.batches_ahead) and keeps_up and lost_share < _MOST_WAIT_AT_CEILING

    def ceiling_is_in_doubt(self) -> bool:
        """Return whether the user's settings reach it and yet wait. A device may hide that, or the replay was slow."""
        keeps_up = self.timer.period(self.baseline) <= self.timer.rates.step * LEAST_GAIN
        return keeps_up and self._lost_share() >= _MOST_WAIT_AT_CEILING

    def _lost_share(self) -> float:
        reading = self.timer.readings[self.baseline][-1]
        restarts = reading.period - reading.timing.period
        return (reading.timing.wait + restarts) / reading.period

    def timed(self, family: str | None = None) -> list[Settings]:
        """Return the timed settings that are still eligible."""
        return [
            one
            for one, readings in self.timer.readings.items()
            if readings and family in (None, one.family)
            if one == self.baseline or not self.vetting.objection(one)
        ]

    def fastest(self, family: str) -> Settings | None:
        return min(self.timed(family), key=self.timer.period, default=None)

    def attempt(self, settings: Settings) -> float | None:
        """Return the period of a setting that passes every check, or None."""
        if self.vetting.objection(settings):
            return None
        if veto := self.vetting.verify(settings, self.baseline):
            self.reject(settings, veto)
            return None
        if not (reading := self.time_or_reject(settings, may_give_up=True)):
            return None
        pins_nothing = settings.pin_memory and self.facts.can_pin and not reading.timing.arrived_pinned
        if pins_nothing and not self.vetting.is_forced_to_pin(settings):
            self.reject(settings, Finding("not_pinned", type=reading.timing.batch.type_name))
            return None
        self.say(f"{settings.describe()}: {1 / reading.period:.1f} batches/s")
        return reading.period

    def time_or_reject(
        self, settings: Settings, seconds: float = SCREEN_SECONDS, *, may_give_up: bool = False
    ) -> Reading | None:
        try:
            reading = self.timer.time(settings, seconds, may_give_up=may_give_up)
        except TrialFailed as failure:
            self.reject(settings, failure.veto)
            return None
        if settings != self.baseline and (veto := self.vetting.objection(settings)):  # by what this window showed
            self.say(f"{settings.describe()}: rejected, {veto.cause}")
            return None
        return reading

    def reject(self, settings: Settings, veto: Finding) -> None:
        self.vetting.vetoes.add(settings, veto)
        self.say(f"{settings.describe()}: rejected, {veto.cause}")

    def leave_unchecked(self, sentence: str) -> None:
        self.vetting.unchecked.append(sentence)
