"""Where one loader's time goes, line by line, from samples of a few of its batches."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from autotune.profiler.causes import MAY_WAIT, Cause, cause_of
from autotune.profiler.costly_lines import CostlyLine, Cure, Place
from autotune.profiler.stack_samples import Samples
from autotune.profiler.work import Work

T = TypeVar("T")
Sight = tuple[Place | None, Work]

# Shorter calls end before a thread could look at them, and cannot keep a trainer waiting.
_LEAST_CALL_SECONDS = 0.0003
# Starting and ending the thread. A look also holds the loading up for about as long as it takes.
_START_SECONDS, _COST_RATIO = 0.0005, 2
# The first looks may cost more, so that a short job gets an answer. After many, little is learnt.
_FEW_LOOKS, _MANY_LOOKS, _PACE_RATIO = 100, 3000, 4
# A line is named once it has been seen for about five looks.
_LEAST_SEEN_SECONDS, _LEAST_SHARE, _MOST_LINES = 0.02, 0.1, 3
_LEAST_REPRESENTED_SHARE = 0.4
# Finding a cause may walk the user's source, so that is done for at most a hundred sites.
_LEAST_EXAMINED_SHARE = 0.01


@dataclass
class Tally:
    """The time spent at one place. `computing` and `waiting` are the seconds that are known to be either."""

    seen_seconds: float = 0  # in the calls that were sampled
    seconds: float = 0
    computing: float = 0
    waiting: float = 0

    def add(self, other: "Tally") -> None:
        self.seen_seconds += other.seen_seconds
        self.seconds += other.seconds
        self.computing += other.computing
        self.waiting += other.waiting

    @property
    def is_notable(self) -> bool:
        """For a tally in shares of the whole."""
        return self.seen_seconds >= _LEAST_SEEN_SECONDS and self.seconds >= _LEAST_SHARE

    @property
    def waiting_share(self) -> float | None:
        if not (self.computing or self.waiting):
            return None
        return self.waiting / (self.computing + self.waiting)


class Stage:
    """Calls of one kind. All are timed, and some are sampled. One thread at a time calls the methods."""

    def __init__(self, share_of_job: float, *, samples_first_call: bool = False) -> None:
        self.seconds = 0.0
        self.holding_up = 0.0  # the same, with calls that ran side by side counted once
        self._tallies: defaultdict[Sight, Tally] = defaultdict(Tally)
        self._share_of_job = share_of_job
        self._samples_first_call = samples_first_call
        self._calls = 0
        self._sampled_calls = 0
        self._last_sampled_call = 0
        self._looks = 0
        self._busy_seconds = 0.0
        self._represented_seconds = 0.0  # had each sampled call been like those that it stands for
        self._looking_seconds = 0.0
        self._next_sample_at = 0.0

    def wants_samples(self) -> bool:
        """Return whether to sample the call that is about to be made."""
        if not self._calls and not self._samples_first_call:
            return False
        if self.seconds < _LEAST_CALL_SECONDS * self._calls or (now := time.perf_counter()) < self._next_sample_at:
            return False
        cost = _START_SECONDS + _COST_RATIO * self._looking_seconds / max(1, self._sampled_calls)
        share = self._share_of_job
        if self._looks < _FEW_LOOKS:
            share *= _PACE_RATIO
        elif self._looks > _MANY_LOOKS:
            share /= _PACE_RATIO
        self._next_sample_at = now + cost / share
        return True

    def count(self, seconds: float, samples: Samples | None, side_by_side: int = 1) -> None:
        """Count one call. A sampled one stands for all the calls since the last."""
        self._calls += 1
        self.seconds += seconds
        self.holding_up += seconds / side_by_side
        if samples is None:
            return
        stands_for = self._calls - self._last_sampled_call
        self._last_sampled_call = self._calls
        self._sampled_calls += 1
        self._looking_seconds += samples.cpu_seconds
        self._represented_seconds += stands_for * seconds
        self._looks += len(samples.looks)
        self._busy_seconds += stands_for * samples.busy_seconds
        for look in samples.looks:
            tally, weight = self._tallies[look.place, look.work], stands_for * look.seconds
            tally.seen_seconds += look.seconds
            tally.seconds += weight
            if look.is_waiting:
                tally.waiting += weight
            elif look.is_waiting is not None:
                tally.computing += weight

    def tallies(self, seconds: float) -> Iterator[tuple[Sight, Tally]]:
        """Yield the tally of each thing seen, scaled to `seconds` in all, or less if costly calls were missed."""
        represented = self._represented_seconds * self._calls / max(1, self._last_sampled_call)
        if represented < _LEAST_REPRESENTED_SHARE * self.seconds:
            seconds *= represented / self.seconds
        scale = seconds / (sum(tally.seconds for tally in self._tallies.values()) or 1)
        # A thread that looked busy may have been in line for a core, which is neither computing nor waiting.
        on_a_core = min(1, self._busy_seconds / (sum(tally.computing for tally in self._tallies.values()) or 1))
        for sight, tally in self._tallies.items():
            computing = scale * on_a_core * tally.computing
            yield sight, Tally(tally.seen_seconds, scale * tally.seconds, computing, scale * tally.waiting)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        samples, began = None, time.perf_counter()
        try:
            if not self.wants_samples():
                return function(*arguments)
            samples = Samples()
            return samples.of(function, *arguments)
        finally:
            self.count(time.perf_counter() - began, samples)


class LineProfile:
    """The stages of one loader: its loading and its sampler. Several feeds may share one, in turn."""

    def __init__(self, share_of_job: float = 0.004) -> None:
        self.is_cached = False
        self._share_of_job = share_of_job
        self.loading = Stage(share_of_job / 2)
        # A sampler may do an epoch's work in `iter()` or for its first ticket, which a few later ones would not show.
        self.sampler_start = Stage(share_of_job / 6, samples_first_call=True)
        self.first_ticket = Stage(share_of_job / 6, samples_first_call=True)
        self.later_tickets = Stage(share_of_job / 6)

    def note_served_batch(self) -> None:
        """The cache has served one and kept nothing new. What it spares from now on needs no cure."""
        if not self.is_cached:
            self.is_cached, self.loading = True, Stage(self._share_of_job / 2)

    @property
    def _stages(self) -> tuple[Stage, ...]:
        return self.loading, self.sampler_start, self.first_ticket, self.later_tickets

    @property
    def seconds(self) -> float:
        """The time of all workers together, and the sampler."""
        return sum(stage.seconds for stage in self._stages)

    def costliest(self, share_of_epochs: float = 1) -> list[CostlyLine]:
        """Return the worst lines first. If only a share of each epoch was run, that share of its start counts."""
        tallies: defaultdict[Place | None, Tally] = defaultdict(Tally)
        for (place, _), tally in self._shares(share_of_epochs):
            tallies[place].add(tally)
        lines = [
            CostlyLine(place, tally.seconds, tally.waiting_share)
            for place, tally in tallies.items()
            if place and tally.is_notable
        ]
        return sorted(lines, key=lambda line: -line.share)[:_MOST_LINES]

    def cures(self) -> list[Cure]:
        """Return the known causes, the worst first. One may be spread over several lines."""
        sightings: defaultdict[tuple[str, str], list[tuple[Cure, Tally]]] = defaultdict(list)
        for (place, work), tally in self._shares(1):
            if place and tally.seconds > _LEAST_EXAMINED_SHARE and (cause := self._cause_of(work)):
                cure = Cure(*cause, place.where, tally.seconds, is_users=work.site is not None)
                sightings[cause.kind, cause.detail].append((cure, tally))
        cures = []
        for seen in sightings.values():
            total, worst = Tally(), max((cure for cure, _ in seen), key=lambda cure: cure.share)
            for _, tally in seen:
                total.add(tally)
            if total.is_notable and (worst.kind in MAY_WAIT or (total.waiting_share or 0) < 0.5):
                cures.append(worst._replace(share=total.seconds))
        if any(cure.kind == "seeks_in_video" for cure in cures):  # so it decodes only what it needs
            cures = [cure for cure in cures if cure.kind != "decodes_video"]
        return sorted(cures, key=lambda cure: -cure.share)

    def _cause_of(self, work: Work) -> Cause | None:
        if self.is_cached and work.is_ours:  # the source names a decoder, which does not run
            return None
        if work.kind == "resizes_pictures" and not self.is_cached:  # one cure serves both
            work = work._replace(kind="decodes_pictures")
        return cause_of(work)

    def _shares(self, share_of_epochs: float) -> Iterator[tuple[Sight, Tally]]:
        """A worker's second counts for less than the sampler's, since workers run side by side."""
        seconds = {stage: stage.holding_up for stage in self._stages}
        seconds[self.sampler_start] *= share_of_epochs
        seconds[self.first_ticket] *= share_of_epochs
        total = sum(seconds.values()) or 1
        for stage in self._stages:
            yield from stage.tallies(seconds[stage] / total)
