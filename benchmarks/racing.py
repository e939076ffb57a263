"""Timing contenders in alternating rounds, and comparing their speeds."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from scipy.special import stdtrit

from benchmarks.contenders import Contender, stock_grid
from benchmarks.plan import CORES, Plan

# Takes a contender, the window's seconds and a seed; gives batches per second.
Timer = Callable[[Contender, float, int], float]
_FINALISTS = 3


@dataclass(frozen=True)
class Ratio:
    """A ratio of speeds, with its 95% interval."""

    value: float
    low: float
    high: float

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


def alternating(entrants: Sequence[Any], rounds: int) -> Iterator[tuple[int, Any]]:
    """Yield each round's number with its entrants: forwards, then backwards, so that drift favours nobody."""
    for number in range(rounds):
        yield from ((number, entrant) for entrant in entrants)
        entrants = entrants[::-1]


def paired_ratio(speeds: Sequence[float], against: Sequence[float]) -> Ratio:
    """Return the geometric mean of the rounds' ratios, with Student's interval."""
    logs = [math.log(speed / other) for speed, other in zip(speeds, against, strict=True)]
    mean = statistics.fmean(logs)
    margin = float(stdtrit(len(logs) - 1, 0.975)) * statistics.stdev(logs) / math.sqrt(len(logs))
    return Ratio(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


def race(timer: Timer, entrants: Iterable[Contender], rounds: int, seconds: float) -> dict[Contender, list[float]]:
    """Return each entrant's speed in each round. A round's number seeds its shuffle."""
    speeds: dict[Contender, list[float]] = {contender: [] for contender in entrants}
    for number, contender in alternating(list(speeds), rounds):
        speeds[contender].append(timer(contender, seconds, number))
    return speeds


def finalists(timer: Timer, plan: Plan) -> list[Contender]:
    """Return the grid's leaders after one short window each. A lucky window must then hold up in a race."""
    screened = race(timer, stock_grid(CORES), 1, plan.window_seconds / 2)
    return sorted(screened, key=screened.__getitem__, reverse=True)[:_FINALISTS]
