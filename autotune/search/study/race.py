"""The last stage: the finalists and the baseline in fresh alternating rounds. Only these timings make claims."""

import math

from autotune.search.study.statistics import LEAST_GAIN, LEAST_PAIRS, PROBABLY, Comparison
from autotune.search.study.timer import SCREEN_SECONDS
from autotune.search.study.trials import Trials
from autotune.tuning.measure import TrialFailed
from autotune.tuning.settings import Settings

_WINDOW_SECONDS = 0.5
_LEAST_WINDOW_SECONDS = 0.2
_SLOWEST_ROUND = 4  # times the usual
_LEAST_ROUNDS, _MOST_ROUNDS = 4, 10
_ROUNDS_FOR_SECOND_BEST, _MOST_ROUNDS_FOR_PRECISION = 5, 6
# We look after every round and at two finalists, so each look must be stricter than the 95% that we promise.
# A small gain takes the most looks, and is what luck can bring.
_CONFIDENCE, _CONFIDENCE_IF_SMALL = 0.99, 0.995
_CONFIDENCE_BETWEEN_FINALISTS = 0.95
_PRECISE_ENOUGH, _PRECISE_SHARE = math.log(1.09), 0.2  # or this share of a large gain
# An unconfirmed gain that could be this large is "too noisy to tell", not "no gain".
_WORTH_KNOWING = 1.1
_LARGE_GAIN = 1.25
_CHANGED_SHARE = 0.25


class Race:
    """Paired timings of the finalists against the baseline, which go on until each is decided."""

    def __init__(self, trials: Trials, finalists: list[Settings]) -> None:
        self._trials = trials
        self._running = [trials.baseline, *finalists]
        self.periods: dict[Settings, list[float]] = {settings: [] for settings in self._running}
        self.is_finished = False

    def _round_seconds(self) -> float:
        return self._trials.timer.cost_seconds(self._running)

    def least_seconds(self) -> float:
        return 2 * self._trials.measure.launch_seconds + (_LEAST_ROUNDS + 1.5) * self._round_seconds()

    def run(self) -> None:
        trials, measure = self._trials, self._trials.measure
        planned_end = measure.deadline
        self._allow(self.least_seconds())
        round_seconds = self._round_seconds()
        slowest = max(map(trials.timer.standing, self._running[1:]))
        # What earlier trials left in a process, such as a grown heap, could pass for a small gain only.
        is_large = slowest * _LARGE_GAIN < trials.timer.period(trials.baseline)
        if not is_large:
            self._launch_afresh(round_seconds)
        affordable = (measure.deadline - measure.now()) / (_LEAST_ROUNDS + 1) / round_seconds
        seconds = (SCREEN_SECONDS if is_large else _WINDOW_SECONDS) * min(1, affordable / 1.5)
        seconds = max(_LEAST_WINDOW_SECONDS, seconds)
        for number in range(1, _MOST_ROUNDS + 1):
            began = measure.now()
            self._allow(_SLOWEST_ROUND * self._round_seconds())
            self._round(seconds, reverse=number % 2 == 0)
            if number == 1 and is_large and self._has_step_changed(slowest):
                self.periods = {settings: [] for settings in self._running}
                self._allow(self.least_seconds())
                self._launch_afresh(round_seconds)
                continue
            rounds = len(self.periods[trials.baseline])
            if len(self._running) > 1:
                gains = (f"{self.against_baseline(settings).ratio:.2f}x" for settings in self._running[1:])
                trials.say(f"confirming, round {rounds}: {' and '.join(gains)}")
            self._drop_the_decided()
            is_late = 2 * measure.now() - began > planned_end and rounds >= LEAST_PAIRS
            if len(self._running) == 1 or (is_late and not self._may_overrun()):
                break
        self.is_finished = True

    def _has_step_changed(self, period: float) -> bool:
        """Return whether the step's cost has changed, as when replayed batches wreck a model and it skips steps."""
        readings = self._trials.timer.readings[self._trials.baseline]
        first, last = (one.timing.period - one.timing.wait for one in (readings[0], readings[-1]))
        return abs(last - first) > _CHANGED_SHARE * max(first, period)

    def _launch_afresh(self, round_seconds: float) -> None:
        trials, measure = self._trials, self._trials.measure
        if measure.deadline - measure.now() > 1.5 * measure.launch_seconds + _LEAST_ROUNDS * round_seconds:
            sound = None if trials.baseline == trials.facts.own else trials.baseline
            measure.launch(sound, "to confirm in a fresh process")
        else:
            trials.leave_unchecked(
                "The budget left no time to confirm in a fresh launch; the settings were compared in the first."
            )

    def _allow(self, seconds: float) -> None:
        """Put the deadline off. Only a budget of the user's own may cut a round short."""
        measure = self._trials.measure
        if self._trials.options.budget_seconds is None:
            measure.deadline = max(measure.deadline, measure.now() + seconds)

    def _may_overrun(self) -> bool:
        """Return whether a large gain would be lost for want of confirming it."""
        comparisons = map(self.against_baseline, self._running[1:])
        is_at_stake = any(one.ratio > _LARGE_GAIN and not _is_confirmed(one) for one in comparisons)
        return is_at_stake and self._trials.options.budget_seconds is None

    def _round(self, seconds: float, *, reverse: bool) -> None:
        trials = self._trials
        periods = {}
        for settings in sorted(self._running, key=self._running.index, reverse=reverse):
            try:
                periods[settings] = trials.timer.time(settings, seconds).period
            except TrialFailed as failure:
                if settings == trials.baseline:
                    raise
                trials.reject(settings, failure.veto)
                self._running.remove(settings)
                del self.periods[settings]
        for settings, period in periods.items():  # only whole rounds count
            self.periods[settings].append(period)

    def _drop_the_decided(self) -> None:
        finalists = self._running[1:]
        rounds = len(self.periods[self._trials.baseline])
        for settings in finalists:
            if self._is_futile(settings) or self._trials.vetting.objection(settings):
                self._running.remove(settings)
        if rounds < LEAST_PAIRS:
            return
        if len(self._running) == 3:
            between = self._between(*self._running[1:])
            if between.is_gain(_CONFIDENCE_BETWEEN_FINALISTS):
                loader = self.against_baseline(self._running[1])
                is_at_stake = loader.ratio > _WORTH_KNOWING and not _is_confirmed(loader)
                if self._is_settled(self._running[1], 2) or (rounds >= _ROUNDS_FOR_SECOND_BEST and not is_at_stake):
                    del self._running[1]
            elif _is_confirmed(self.against_baseline(self._running[1])) and (
                between.ratio < LEAST_GAIN or (rounds >= _LEAST_ROUNDS and between.ratio < _WORTH_KNOWING)
            ):
                del self._running[2]
        if len(self._running) == 2 and self._is_settled(self._running[1], 1):
            del self._running[1]

    def _is_futile(self, settings: Settings) -> bool:
        comparison = self.against_baseline(settings)
        rounds = len(comparison.log_ratios)
        if rounds < LEAST_PAIRS:
            return rounds > 1 and max(comparison.log_ratios) < 0
        if comparison.ratio < 1 or (rounds > LEAST_PAIRS and comparison.ratio < LEAST_GAIN):
            return True
        return comparison.ratio * math.exp(comparison.margin(PROBABLY)) < LEAST_GAIN

    def _is_settled(self, settings: Settings, slack: float) -> bool:
        comparison = self.against_baseline(settings)
        rounds = len(comparison.log_ratios)
        if rounds < _LEAST_ROUNDS:  # so few pairs can agree by chance
            slack /= 2
        wanted = max(_PRECISE_ENOUGH * slack, _PRECISE_SHARE * math.log(comparison.ratio))
        is_precise = comparison.margin(0.975) <= wanted or rounds >= _MOST_ROUNDS_FOR_PRECISION
        return _is_confirmed(comparison) and is_precise

    def _between(self, old: Settings, new: Settings) -> Comparison:
        return Comparison.of(self.periods[old], self.periods[new])

    def against_baseline(self, settings: Settings) -> Comparison:
        return self._between(self._trials.baseline, settings)

    def _raced(self) -> list[Settings]:
        return [one for one, periods in self.periods.items() if periods and one != self._trials.baseline]

    def winners(self) -> tuple[Settings, Settings | None]:
        """Return the `loader` answer, and the `pipeline` answer if there is one."""
        loader, pipeline = self._trials.baseline, None
        for settings in self._raced():
            if not _is_confirmed(self.against_baseline(settings)) or self._trials.vetting.objection(settings):
                continue
            if settings.stock:
                loader = settings
            elif self._between(loader, settings).is_gain(_CONFIDENCE_BETWEEN_FINALISTS):
                pipeline = settings
        return loader, pipeline

    def could_hide_a_gain(self) -> bool:
        comparisons = map(self.against_baseline, self._raced())
        return any(one.ratio >= LEAST_GAIN and one.gain().high > _WORTH_KNOWING for one in comparisons)


def _is_confirmed(comparison: Comparison) -> bool:
    if comparison.ratio < _LARGE_GAIN:
        return comparison.is_gain(_CONFIDENCE_IF_SMALL)
    return comparison.is_gain(_CONFIDENCE)
