"""What a cache did for each batch, and from that, what it gains and how large it will grow."""

import math
import statistics
import threading
from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from autotune.tuning.reading import likely_refaults

# What a hit costs, as measured on one machine: a look-up and unpickling, and two copies.
_HIT_SECONDS, _HIT_BYTES_A_SECOND = 50e-6, 2e9
_LATEST_BATCHES = 64
# A saving counts from this many standard errors, or once it halves the cost.
_ERRORS_OF_A_SAVING, _SURE_RATIO = 4, 2


class _Left(threading.local):
    """The survey of the batch that this thread loaded last."""

    survey: "Survey | None" = None


_left = _Left()


def hit_seconds(entries: int, size_bytes: float) -> float:
    return entries * _HIT_SECONDS + size_bytes / _HIT_BYTES_A_SECOND


class PlainCost(NamedTuple):
    """The seconds that a sample takes without the cache."""

    anywhere: float
    refaults: float  # on top, outside pooled workers


@dataclass
class Survey:
    """What a cache did for one batch, or for all that were added to it. Its seconds are a thread's on a core."""

    samples: int = 0  # that were loaded while it was on
    hits: int = 0
    misses: int = 0
    kept_bytes: int = 0
    own_seconds: float = 0  # on keeping results, which a plain run would not spend
    is_typical: bool = True  # not if it was traced, or decoded more than was asked for
    # The seconds a sample of the latest batches that had no hit, and of those that had hits and kept nothing.
    plain: list[float] = field(default_factory=list)
    served: list[float] = field(default_factory=list)
    served_samples: int = 0
    refaults: list[float] = field(default_factory=list)  # what `plain` leaves out, outside pooled workers
    # Of all batches that had a hit. The seconds are without `own_seconds`.
    helped_samples: int = 0
    helped_seconds: float = 0
    has_decoded: bool = False  # a library's result was kept or served
    failure: str | None = None  # of our own code
    functions: dict[str, str | None] = field(default_factory=dict)  # by name: why not kept, or None if it is
    entries: list[tuple[bytes, int]] | None = None  # for sizing: key and bytes, each time that one was needed

    def conclude(self, samples: int, seconds: float) -> None:
        """Its batch took that long."""
        if self.hits:
            self.helped_samples, self.helped_seconds = samples, seconds - self.own_seconds
        if self.is_typical and not self.hits:
            self.plain = [(seconds - self.own_seconds) / samples]
        elif self.is_typical and not self.kept_bytes:
            self.served, self.served_samples = [seconds / samples], samples

    def set_refaults_apart(self, share: float) -> None:
        """That share of its batch's time went on page faults that a pooled worker would not have."""
        self.refaults = [share * seconds for seconds in self.plain]
        self.plain = [(1 - share) * seconds for seconds in self.plain]

    def add(self, other: "Survey") -> None:
        self.samples += other.samples
        self.hits += other.hits
        self.misses += other.misses
        self.kept_bytes += other.kept_bytes
        self.own_seconds += other.own_seconds
        self.plain = (self.plain + other.plain)[-_LATEST_BATCHES:]
        self.served = (self.served + other.served)[-_LATEST_BATCHES:]
        self.refaults = (self.refaults + other.refaults)[-_LATEST_BATCHES:]
        self.served_samples += other.served_samples
        self.helped_samples += other.helped_samples
        self.helped_seconds += other.helped_seconds
        self.has_decoded |= other.has_decoded
        self.failure = self.failure or other.failure
        self.functions = other.functions | self.functions
        if self.entries is not None:
            self.entries += other.entries or []

    @property
    def plain_cost(self) -> PlainCost:
        refaults = likely_refaults(statistics.fmean(self.refaults or [0]), len(self.refaults))
        return PlainCost(statistics.median(self.plain), refaults)

    def before_and_after(self, least_batches: int, known_before: PlainCost | None = None) -> tuple[float, float] | None:
        """Return the seconds that a sample takes without the cache and with it, once both have been measured.

        With what an earlier process measured, one batch will do, and the lower figure counts.
        """
        if len(self.served) < least_batches:
            return None
        if len(self.plain) >= least_batches:
            return sum(self.plain_cost), statistics.median(self.served)
        if known_before and self.plain:
            return min(known_before.anywhere, *self.plain) + known_before.refaults, statistics.median(self.served)
        return None

    def spared_seconds(self, least_batches: int, known_before: PlainCost | None) -> float:
        """Return the loading that the cache has saved, less its own cost. A difference that may be chance is none."""
        if (costs := self.before_and_after(least_batches, known_before)) is None:
            return 0
        before, after = costs
        # The few plain batches may agree by luck, so they are taken to vary at least as the served ones do.
        error = max(_deviation(self.served), _deviation(self.plain)) / math.sqrt(len(self.plain))
        if before - after < _ERRORS_OF_A_SAVING * error and before < _SURE_RATIO * after:
            return 0
        return max(0, before * self.helped_samples - self.helped_seconds - self.own_seconds)

    def needed_bytes(self, epoch_samples: int) -> int:
        """Return the size for an epoch.

        Samples may share files. How many were met once, and how many twice, tells how many are yet to be met.
        """
        entries = self.entries or []
        sizes = dict(entries)
        # Reading a shard from end to end meets it once.
        counts = Counter(key for key, _ in groupby(key for key, _ in entries))
        once = [key for key, count in counts.items() if count == 1]
        twice = sum(count == 2 for count in counts.values())
        unmet = max(0.0, epoch_samples / max(1, self.samples) - 1)
        # Chao's estimate, with the count that it divides by taken low: too large a cache costs nothing.
        surely_twice = twice - 2 * math.sqrt(twice)
        if surely_twice > 0:
            unmet = min(unmet, len(once) / (2 * surely_twice))
        return int(sum(sizes.values()) + unmet * sum(sizes[key] for key in once))


def _deviation(values: list[float]) -> float:
    """`statistics.pstdev` works in fractions, which is too slow to do for each batch."""
    return math.dist(values, [statistics.fmean(values)] * len(values)) / math.sqrt(len(values))


def leave(survey: Survey) -> None:
    """Leave it for whoever reports on the batch that this thread has just loaded."""
    _left.survey = survey


def take_left() -> Survey | None:
    survey, _left.survey = _left.survey, None
    return survey
