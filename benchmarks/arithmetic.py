"""Comparing speeds that were timed in alternating rounds."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from scipy.special import stdtrit

T = TypeVar("T")


@dataclass(frozen=True)
class Ratio:
    """With its 95% interval."""

    value: float
    low: float
    high: float


def alternating(entrants: Sequence[T], rounds: int) -> Iterator[tuple[int, T]]:
    """Forwards, then backwards, so that drift favours nobody."""
    for number in range(rounds):
        for entrant in reversed(entrants) if number % 2 else entrants:
            yield number, entrant


def paired_ratio(speeds: Sequence[float], against: Sequence[float]) -> Ratio:
    """The geometric mean of the rounds' ratios, with Student's interval."""
    logs = [math.log(speed / other) for speed, other in zip(speeds, against, strict=True)]
    mean = statistics.fmean(logs)
    margin = float(stdtrit(len(logs) - 1, 0.975)) * statistics.stdev(logs) / math.sqrt(len(logs))
    return Ratio(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


def growth(readings: Sequence[float]) -> tuple[float, float]:
    """The peaks of the second and the last quarter; the first is warm-up."""
    quarter = len(readings) // 4
    return max(readings[quarter : 2 * quarter]), max(readings[-quarter:])
