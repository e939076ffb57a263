"""Where one loader's time goes, line by line, from samples of a few of its batches."""

import operator
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from autotune.profiler.costly_lines import CostlyLine, Place
from autotune.profiler.stack_samples import Samples

T = TypeVar("T")

# Shorter calls end before a thread could look at them, and cannot keep a trainer waiting.
_LEAST_CALL_SECONDS = 0.0003
# Starting the thread. A look also holds the loading up for about as long as it takes.
_START_SECONDS, _COST_RATIO = 0.0001, 2
# The first looks may cost more, so that a short job gets an answer. After many, little is learnt.
_FEW_LOOKS, _MANY_LOOKS, _PACE_RATIO = 100, 3000, 4
# A line is named once it has been seen for about five looks.
_LEAST_SEEN_SECONDS, _LEAST_SHARE, _MOST_LINES = 0.02, 0.1, 3


@dataclass(frozen=True)
class Tally:
    seen_seconds: float = 0  # in the calls that were sampled
    seconds: float = 0
    computing: float = 0
    waiting: float = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*map(operator.add, vars(self).values(), vars(other).values()))


class Stage:
    """Calls of one kind. All are timed, and some are sampled. One thread at a time calls the methods."""

    def __init__(self, share_of_job: float, *, samples_first_call: bool = False) -> None:
        self.seconds = 0.0
        self.holding_up = 0.0  # the same, with calls that ran side by side counted once
        self._tallies: defaultdict[Place | None, Tally] = defaultdict(Tally)
        self._share, self._samples_first_call = share_of_job, samples_first_call
        self._calls = self._sampled_at = self._sampled = self._look_count = 0
        self._busy = self._spent = self._due = 0.0

    def wants_samples(self) -> bool:
        """Of the call that is about to be made."""
        is_slow = self.seconds > _LEAST_CALL_SECONDS * self._calls if self._calls else self._samples_first_call
        if not is_slow or (now := time.perf_counter()) < self._due:
            return False
        cost = _START_SECONDS + _COST_RATIO * self._spent / max(1, self._sampled)
        pace = _PACE_RATIO ** ((self._look_count < _FEW_LOOKS) - (self._look_count > _MANY_LOOKS))
        self._due = now + cost / (self._share * pace)
        return True

    def count(self, seconds: float, samples: Samples | None, side_by_side: int = 1) -> None:
        self._calls += 1
        self.seconds += seconds
        self.holding_up += seconds / side_by_side
        if samples is None:
            return
        stands_for, self._sampled_at = self._calls - self._sampled_at, self._calls
        self._sampled += 1
        self._spent += samples.cpu_seconds
        self._look_count += len(samples.looks)
        self._busy += stands_for * samples.busy_seconds
        for place, seen, is_waiting in samples.looks:
            weight = stands_for * seen
            self._tallies[place] += Tally(seen, weight, weight * (is_waiting is False), weight * (is_waiting is True))

    def tallies(self, seconds: float) -> Iterator[tuple[Place | None, Tally]]:
        """Scaled to `seconds` in all. A thread that looked busy may have been in line for a core, which is neither."""
        whole = sum(self._tallies.values(), Tally())
        scale, on_a_core = seconds / (whole.seconds or 1), min(1, self._busy / (whole.computing or 1))
        for place, one in self._tallies.items():
            yield (
                place,
                Tally(one.seen_seconds, scale * one.seconds, scale * on_a_core * one.computing, scale * one.waiting),
            )

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        samples, began = Samples() if self.wants_samples() else None, time.perf_counter()
        try:
            return samples.of(function, *arguments) if samples else function(*arguments)
        finally:
            self.count(time.perf_counter() - began, samples)


class LineProfile:
    """Give it to a feed as `LoaderState.lines`. Several may share one, in turn."""

    def __init__(self, share_of_job: float = 0.004) -> None:
        self.loading = Stage(share_of_job / 2)
        # A sampler may do an epoch's work in `iter()` or for its first ticket, which a few later ones would not show.
        self.sampler_start, self.first_ticket, self.later_tickets = (
            Stage(share_of_job / 6, samples_first_call=is_once) for is_once in (True, True, False)
        )
        self._stages = self.loading, self.sampler_start, self.first_ticket, self.later_tickets

    @property
    def seconds(self) -> float:
        """Of all workers together, and the sampler."""
        return sum(stage.seconds for stage in self._stages)

    def costliest(self, share_of_epochs: float = 1) -> list[CostlyLine]:
        """The worst first. A worker's second counts for less than the sampler's, since workers run side by side.

        Where only a share of each epoch was run, only that share of its start counts.
        """
        starts = self.sampler_start, self.first_ticket
        seconds = {stage: stage.holding_up * (share_of_epochs if stage in starts else 1) for stage in self._stages}
        total = sum(seconds.values())
        tallies: defaultdict[Place | None, Tally] = defaultdict(Tally)
        for stage in self._stages:
            for place, tally in stage.tallies(seconds[stage]):
                tallies[place] += tally
        lines = [
            CostlyLine(
                place, one.seconds / total, one.waiting / known if (known := one.computing + one.waiting) else None
            )
            for place, one in tallies.items()
            if place and one.seen_seconds >= _LEAST_SEEN_SECONDS and one.seconds >= _LEAST_SHARE * total
        ]
        return sorted(lines, key=lambda line: -line.share)[:_MOST_LINES]
