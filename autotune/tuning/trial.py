"""Whether a setting that is being tried has beaten the one that is kept."""

import enum
import math
from dataclasses import dataclass, field
from statistics import fmean, geometric_mean, stdev

from autotune.tuning.reading import Reading
from autotune.tuning.settings import Settings

# Below the first ratio a trial has lost, and only from the second can it win.
_NO_GAIN, _LEAST_GAIN = 1.02, 1.03
_AS_FAST = 0.985
# Of the wait that a trial saved, this much may turn up in the step before alternating pairs are needed.
_STEADY_SHARE = 0.25
# By Student's t, three pairs reach this by chance about one time in 40, and five one time in 140.
_LEAST_PAIRS, _MOST_PAIRS, _ERRORS_OF_A_GAIN = 3, 5, 4.2


class Verdict(enum.Enum):
    """What the readings so far say of a trial."""

    WON = enum.auto()
    LOST = enum.auto()
    NEEDS_ANOTHER_PAIR = enum.auto()


@dataclass(frozen=True)
class _Pair:
    """A reading of the kept settings, and the trial's that followed it."""

    before: Reading
    after: Reading

    @property
    def gain(self) -> float:
        return self.before.period / self.after.period

    @property
    def noise(self) -> float:
        return math.hypot(self.before.error, self.after.error) / self.after.period

    @property
    def fewer_workers_will_do(self) -> bool:
        before, after = self.before, self.after
        if after.settings.processes >= before.settings.processes:
            return False
        are_enough = not before.lacks_workers or _AS_FAST * after.supply < before.supply
        is_as_fed = not after.is_starved or (before.is_starved and after.wait < 1.5 * before.wait)
        return are_enough and is_as_fed and self.gain > _AS_FAST - self.noise

    @property
    def more_workers_deliver_less(self) -> bool:
        are_more = self.after.settings.num_workers > self.before.settings.num_workers > 0
        return are_more and self.after.supply > 1.1 * self.before.supply

    @property
    def supply_has_improved(self) -> bool:
        has_improved = self.before.is_starved and self.after.supply < 0.85 * self.before.supply
        return has_improved and self.gain > _AS_FAST - 2 * self.noise

    @property
    def only_the_wait_has_fallen(self) -> bool:
        """A step that stayed the same shows that the machine did too, so one pair will do."""
        before, after = self.before, self.after
        saved, added = before.period - before.step - after.period + after.step, after.step - before.step
        if not before.settings.batches_ahead:  # loading that has warmed up since is not the trial's doing
            saved -= max(0, before.load - after.load)
        doubt = self.noise
        if after.wait <= 0.1 * after.period:  # however much the earlier wait varied, none is less
            doubt = after.error / after.period
        return added < _STEADY_SHARE * saved and saved - max(0, added) > max(_LEAST_GAIN - 1, 2 * doubt) * after.period


@dataclass
class Trial:
    """Settings that are compared with the kept ones, in alternating pairs of readings."""

    settings: Settings
    is_the_users: bool = False
    has_peers: bool = False
    gains: list[float] = field(default_factory=list)  # of each pair so far

    def judge(self, before: Reading, after: Reading) -> Verdict:
        pair = _Pair(before, after)
        self.gains.append(pair.gain)
        if pair.fewer_workers_will_do:
            return Verdict.WON
        if self.is_the_users and not self.has_peers and not pair.only_the_wait_has_fallen:
            return self._judge_going_back()
        if pair.more_workers_deliver_less:
            return Verdict.LOST
        # The job gets faster only once every rank has moved, so each must go by what it can deliver.
        if (self.has_peers and pair.supply_has_improved) or pair.only_the_wait_has_fallen:
            return Verdict.WON
        if after.has_outliers and not before.has_outliers and len(self.gains) == 1:
            self.gains.clear()  # the earlier reading was lucky
            return Verdict.NEEDS_ANOTHER_PAIR
        return self._judge_all_pairs(pair)

    def _judge_going_back(self) -> Verdict:
        """A change is undone if the user's settings are no slower over two pairs."""
        if geometric_mean(self.gains) < _AS_FAST:
            return Verdict.LOST
        if len(self.gains) < 2:
            return Verdict.NEEDS_ANOTHER_PAIR
        return Verdict.WON

    def _judge_all_pairs(self, latest: _Pair) -> Verdict:
        logs = [math.log(gain) for gain in self.gains]
        if fmean(logs) < math.log(_NO_GAIN) or latest.gain < _AS_FAST:
            return Verdict.LOST
        if len(logs) < _LEAST_PAIRS:
            return Verdict.NEEDS_ANOTHER_PAIR
        error = max(latest.noise, stdev(logs)) / math.sqrt(len(logs))
        if fmean(logs) > max(math.log(_LEAST_GAIN), _ERRORS_OF_A_GAIN * error):
            return Verdict.WON
        if len(logs) < _MOST_PAIRS:
            return Verdict.NEEDS_ANOTHER_PAIR
        return Verdict.LOST
