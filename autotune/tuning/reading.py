"""A stretch of the real job under one setting, and when it is long enough to go by."""

import math
import statistics
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from autotune.tuning.cost import Cost
from autotune.tuning.rhythm import MOST_BURST, Rhythm
from autotune.tuning.settings import Settings

# Handing a batch over from a thread or a process costs the trainer about this much, so a shorter wait has no cure.
LEAST_CURABLE_SECONDS = 0.0005
_STARVED_SHARE = 0.02
# Ordinary batches vary by less than this share of their time.
_OUTLIER_SPREAD = 0.6
# Of a worker's CPU time. Less than this for a batch is not worth a trial.
_BUSY_POOL_SHARE, _BUSY_POOL_SECONDS = 0.1, 0.0005
# A window is good once its mean is known this well. A noisy one ends at the longest time.
_GOOD_ERROR, _LONGEST_SECONDS, _LEAST_ROUNDS = 0.025, 3.0, 3
_ROUGH_ERROR = 0.15
# Two rounds that differ from the comparison by this share, and by this many errors, settle the matter.
_OBVIOUS_SHARE, _OBVIOUS_ERRORS = 0.25, 4
# A trial that is that far behind, and has lost this much, ends however noisy it is.
_MOST_LOST_SECONDS = 0.5
# A save or a compilation: one gap this long, and this many times the next longest.
_PAUSE_SECONDS, _PAUSE_RATIO = 0.25, 4
_LEAST_BATCHES_BETWEEN_PAUSES = 16
# While all gaps are shorter than the first, a step may be yet to come. It is waited for as long as the second.
_LEAST_STEP_SECONDS, _SECONDS_FOR_A_STEP = 0.0005, 1.0


def likely_refaults(mean_seconds: float, batches: int) -> float:
    """Refaults come and go with the heap's layout, so a few batches are believed only in part: two, by half."""
    return mean_seconds * batches / (batches + 2)


def is_obvious(period: float, other: float, error: float) -> bool:
    """Whether a short look is enough to tell the two periods apart."""
    return abs(period - other) > max(_OBVIOUS_SHARE * other, _OBVIOUS_ERRORS * error)


@dataclass(frozen=True)
class Reading:
    """What a stretch of the job took, in seconds for one batch. The wait and the step go by the device's clock."""

    settings: Settings
    step: float
    wait: float = 0  # with its share of the wait for an epoch's first batch
    load: float = 0
    load_cpu: float = 0
    load_deviation: float = 0
    slowest_load: float = 0
    median_load: float = math.inf
    batches: int = 1
    other_cpu: float = 0  # the trainer's, and that of other loaders' workers
    error: float = 0  # the standard error of the period
    # Among several ranks, a step also holds the wait for the slowest. The quicker steps show it without that.
    step_alone: float | None = None
    native_cpu: float = 0  # of threads that libraries run while they load
    refault_cpu: float = 0  # of `load_cpu`, what a pooled worker would not spend
    load_queued: float = 0  # of `load`, what workers waited for a core, where the system counts that
    pool_cpu: float = 0  # of `load_cpu`, what the trainer waited for its native threads
    start_wait: float = 0  # of `wait`, the share of an epoch's first batch
    first_wait: float = 0  # for that batch

    def wait_beyond_share(self, batches: int, epoch_starts: int) -> float:
        """Return what so many starts of workers cost, beyond the share of one that `wait` gives each batch."""
        if not self.settings.processes:
            return 0
        return epoch_starts * self.first_wait - batches * self.start_wait

    @property
    def pool_share(self) -> float:
        """Of `load_cpu`. Beyond half, the pool's time is its own work, and says nothing of the trainer's."""
        return min(0.5, self.pool_cpu / max(self.load_cpu, 1e-9))

    @property
    def has_busy_pools(self) -> bool:
        is_busy = self.native_cpu > max(_BUSY_POOL_SHARE * self.load_cpu, _BUSY_POOL_SECONDS)
        return is_busy and self.settings.processes > 0 and not self.settings.cap_native_threads

    @property
    def step_cores(self) -> float:
        """Return how many cores the step keeps busy."""
        cpu = self.other_cpu
        if not self.settings.processes:
            cpu -= self.native_cpu
        return cpu / max(self.step, LEAST_CURABLE_SECONDS)

    @property
    def period(self) -> float:
        # A stockpile can hide for a while that the workers are too few.
        return max(self.step + self.wait, self.supply, 1e-9)

    @property
    def supply(self) -> float:
        return self.load / max(1, self.settings.num_workers)

    @property
    def has_outliers(self) -> bool:
        return self.load_deviation > _OUTLIER_SPREAD * self.load and self.slowest_load > 2 * self.step

    @property
    def rare_load(self) -> float:
        """The part of `load` that is its few slow batches'."""
        if not self.has_outliers:
            return 0
        return max(0, self.load - self.median_load)

    @property
    def is_starved(self) -> bool:
        unseen = max(0, self.supply - self.wait - (self.step if self.step_alone is None else self.step_alone))
        return self.wait + unseen > max(_STARVED_SHARE * self.period, LEAST_CURABLE_SECONDS)

    @property
    def waits_only_at_starts(self) -> bool:
        return self.is_starved and not replace(self, wait=self.wait - self.start_wait).is_starved

    @property
    def lacks_workers(self) -> bool:
        """Not if they idle most of the time: a short wait is then the hand-over."""
        are_idle = self.supply < self.step / 2 and self.wait < self.step / 10 and not self.has_outliers
        return self.is_starved and not (are_idle and self.step_alone is None)


class Batch(NamedTuple):
    """The seconds that one took to load and to train on."""

    load: float
    step: float
    is_first: bool  # of its epoch


@dataclass
class Window:
    """Counts in rounds. Workers deliver in bursts, one batch each, and a trainer may take several at once."""

    settings: Settings
    skip: int  # batches that say more about the change than about the setting
    least_seconds: float
    against: float | None = None  # a period to compare with
    to_beat: float = math.inf  # the period of a trial's rival
    hurried_seconds: float = 0.1  # the least, if the matter is obvious
    may_skip_less: bool = False  # where that would take long
    is_cut_short: bool = False
    rhythm: Rhythm = field(default_factory=Rhythm)
    batches: list[Batch] = field(default_factory=list)  # all of them, as they were
    last_pause: int | None = None  # the batch after which one was left out
    seconds: float = 0  # the skipped batches too
    waited: float = 0  # of those seconds
    _steps: list[float] = field(default_factory=list)
    _loads: list[float] = field(default_factory=list)
    _first_waits: list[float] = field(default_factory=list)
    _rounds: list[float] = field(default_factory=list)
    _step_sum: float = 0
    _longest_step: float = 0
    _wait_sum: float = 0
    _cost_sum: Cost = field(default_factory=Cost)
    _round_began: tuple[int, float] = (0, 0)
    _round_sum: float = 0
    _round_squares: float = 0

    @property
    def taken(self) -> int:
        return len(self.batches)

    def add(self, wait: float, step: float, cost: Cost, *, is_first: bool = False) -> bool:
        """One batch and the step that followed it. True once there are enough."""
        self.seconds += wait + step
        self.waited += wait
        self.batches.append(Batch(cost.seconds, step, is_first))
        if self.taken <= self.skip:
            if self.may_skip_less and self.seconds > _LONGEST_SECONDS + 2 * cost.seconds:
                self.skip = self.taken
            if self.taken == self.skip and self._is_within_a_burst():
                self.skip += 1
            return False
        if self._is_a_pause(step):
            step, self.last_pause = self._usual_step, self.taken
        self._longest_step = max(self._longest_step, step)
        self._steps.append(step)
        self._loads.append(cost.seconds)
        self._step_sum += step
        self._cost_sum = self._cost_sum.plus(cost)
        if is_first:
            self._first_waits.append(wait)
        else:
            self._wait_sum += wait
        count, total = len(self._steps), self._step_sum + self._wait_sum
        size = count - self._round_began[0]
        is_smooth = total - self._round_began[1] > _LONGEST_SECONDS / _LEAST_ROUNDS and self._wait_sum < total / 10
        if (size < self.settings.round_batches and not is_smooth) or 10 * step * count < self._step_sum:
            return False
        may_await_a_step = count < MOST_BURST and self.seconds < _SECONDS_FOR_A_STEP
        if self._is_within_a_burst() or (self._longest_step < _LEAST_STEP_SECONDS and may_await_a_step):
            return False
        self._rounds.append(period := (total - self._round_began[1]) / size)
        self._round_began = count, total
        self._round_sum += period
        self._round_squares += period * period
        seconds = total + sum(self._first_waits)
        if self.is_cut_short:
            return True
        return seconds >= min(self.hurried_seconds, self.least_seconds) and self._is_enough(seconds, seconds / count)

    def _is_within_a_burst(self) -> bool:
        burst, least_step = self.rhythm.burst, self.rhythm.least_step
        if self.batches[-1].step >= least_step:
            return False
        return self.taken < 2 * burst or any(one.step >= least_step for one in self.batches[-2 * burst :])

    def _is_a_pause(self, step: float) -> bool:
        """Two settings cannot be compared by windows of which only one met a checkpoint."""
        if step < _PAUSE_SECONDS or self.rhythm.burst > 1:
            return False
        is_rare = self.last_pause is None or self.taken - self.last_pause >= _LEAST_BATCHES_BETWEEN_PAUSES
        return is_rare and _LEAST_STEP_SECONDS < max(self._longest_step, self._usual_step) < step / _PAUSE_RATIO

    @property
    def _usual_step(self) -> float:
        if self._steps:
            return self._step_sum / len(self._steps)
        return self.rhythm.usual_gap

    def _is_enough(self, seconds: float, period: float) -> bool:
        rounds = len(self._rounds)
        is_far_behind = rounds >= 2 and period > (1 + _OBVIOUS_SHARE) * self.to_beat
        if is_far_behind and seconds * (1 - self.to_beat / period) > _MOST_LOST_SECONDS:
            return True
        if rounds >= _LEAST_ROUNDS and seconds >= self.least_seconds:
            return seconds >= _LONGEST_SECONDS or self._error() <= _GOOD_ERROR * period or self._is_behind()
        if rounds < 2 or seconds < self.hurried_seconds:
            return False
        if self.against is None:
            return self._wait_sum + sum(self._first_waits[1:]) > _OBVIOUS_SHARE * seconds
        return is_obvious(period, self.against, self._error())

    def _is_behind(self) -> bool:
        """A trial that shows no gain is not worth timing precisely."""
        period = (self._step_sum + self._wait_sum) / len(self._steps)
        return period > self.to_beat and self._error() < _ROUGH_ERROR * period

    @property
    def can_be_judged(self) -> bool:
        """Whether it is long enough, though more batches would make it more precise."""
        return len(self._rounds) >= _LEAST_ROUNDS and self._round_began[1] >= self.least_seconds

    @property
    def is_empty(self) -> bool:
        return not self._steps

    def _error(self) -> float:
        count = len(self._rounds)
        spread = self._round_squares - self._round_sum**2 / max(1, count)
        return math.sqrt(max(0, spread) / max(1, count * (count - 1)))

    def reading(
        self, epoch_batches: float, likely_first_wait: float, other_cores: float, *, has_peers: bool = False
    ) -> Reading:
        """`likely_first_wait` is what an epoch's start adds to one load, for a window that met none."""
        steps, count, firsts = sorted(self._steps), len(self._steps), self._first_waits
        if count > 2 and self.rhythm.burst == 1 and steps[-1] > max(_PAUSE_SECONDS, _PAUSE_RATIO * steps[-2]):
            steps.pop()
        step, load = statistics.fmean(steps), statistics.fmean(self._loads)
        later = max(1, count - len(firsts))
        wait = self._wait_sum / later
        if firsts:
            first_wait = statistics.fmean(firsts)
        else:
            # The other workers' first batches come with it, and are not waited for.
            first_wait = max(wait, load - max(0, self.settings.num_workers - 1) * wait) + likely_first_wait
        share = 1 / epoch_batches
        load_cpu = self._cost_sum.cpu_seconds / count
        real = [one for one in steps if one > step / 50] or [0]  # the others lie between accumulated batches
        return Reading(
            self.settings,
            step=step,
            wait=wait * (1 - share) + first_wait * share,
            start_wait=first_wait * share,
            first_wait=first_wait,
            load=load,
            load_cpu=load_cpu,
            load_deviation=math.sqrt(max(0, sum(one * one for one in self._loads) / count - load * load)),
            native_cpu=self._cost_sum.native_seconds / count,
            refault_cpu=self._cost_sum.refault_seconds / count,
            load_queued=self._cost_sum.queued_seconds / count,
            pool_cpu=self._cost_sum.pool_seconds / count,
            batches=count,
            slowest_load=max(self._loads),
            median_load=statistics.median_low(self._loads),
            other_cpu=max(0, other_cores * (step + wait) - (0 if self.settings.processes else load_cpu)),
            error=self._error(),
            step_alone=real[len(real) // 10] * len(real) / len(steps) if has_peers else None,
        )
