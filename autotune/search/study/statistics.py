"""Comparing two settings from paired timings."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.profile.evidence import Gain

# Pairs in one minute agree better than that minute does with a whole run; this allows for the difference.
# Work for the CPU differs more from one launch to the next than waiting does.
_SYSTEMATIC_ERROR, _MORE_FOR_CPU_WORK = 0.05, 0.15
# A smaller gain is not worth changing anything for.
LEAST_GAIN = 1.03
LEAST_PAIRS = 3
PROBABLY = 0.8


@dataclass(frozen=True)
class Comparison:
    """Paired timings, judged by Student's t on the logarithms of their ratios, in which shared drift cancels."""

    log_ratios: Sequence[float]

    @classmethod
    def of(cls, slower_seconds: Sequence[float], faster_seconds: Sequence[float]) -> "Comparison":
        return cls([math.log(old / new) for old, new in zip(slower_seconds, faster_seconds, strict=False)])

    @property
    def ratio(self) -> float:
        return math.exp(statistics.fmean(self.log_ratios))

    def margin(self, confidence: float) -> float:
        """Return the one-sided margin of error, as a logarithm."""
        pairs = len(self.log_ratios)
        if pairs < LEAST_PAIRS:
            return math.inf
        return t_quantile(pairs - 1, confidence) * statistics.stdev(self.log_ratios) / math.sqrt(pairs)

    def is_gain(self, confidence: float) -> bool:
        """Return whether it is surely above 1, and probably worth a change. A mean that just gets there is luck."""
        mean = math.log(self.ratio)
        return mean > self.margin(confidence) and mean - self.margin(PROBABLY) >= math.log(LEAST_GAIN)

    def gain(self, cpu_share: float = 0) -> Gain:
        """Return the ratio with its interval. `cpu_share` is of the slower side's time."""
        # The error lies in the size of a gain, so a small one has little.
        systematic = min(_SYSTEMATIC_ERROR + _MORE_FOR_CPU_WORK * cpu_share, abs(math.log(self.ratio)) / 2)
        spread = math.exp(math.hypot(self.margin(0.975), systematic))
        return Gain(self.ratio, self.ratio / spread, self.ratio * spread, len(self.log_ratios))


def t_quantile(degrees: int, confidence: float) -> float:
    """Return Student's t. With t = sqrt(degrees) * tan(angle), its density is a power of the angle's cosine."""

    def area(angle: float) -> float:
        total = angle if degrees % 2 else math.sin(angle)
        for power in range(3 - degrees % 2, degrees, 2):
            total = (math.cos(angle) ** (power - 1) * math.sin(angle) + (power - 1) * total) / power
        return total

    low, high = 0.0, math.pi / 2
    wanted = (2 * confidence - 1) * area(high)
    while high - low > 1e-12:
        middle = (low + high) / 2
        if area(middle) < wanted:
            low = middle
        else:
            high = middle
    return math.sqrt(degrees) * math.tan(low)
