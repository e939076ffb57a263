"""What caching beneath the augmentation would take and save, found by going through its motions and storing nothing."""

import math
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from autotune.cache.parts import Parts
from autotune.cache.store import LEAST_MAPPED_BYTES
from autotune.dataset.contents import MISSING
from autotune.handover.packing import Packed

# An entry's header, its rounding and its word in the index.
_ENTRY_BYTES = 160

# What a hit costs, as measured on one machine: a look-up and unpickling, and two copies.
_HIT_SECONDS, _HIT_BYTES_A_SECOND = 30e-6, 2e9


class _Left(threading.local):
    """The survey of the batch that this thread loaded last."""

    survey: "Survey | None" = None


_left = _Left()


def hit_seconds(entries: int, size_bytes: int) -> float:
    return entries * _HIT_SECONDS + size_bytes / _HIT_BYTES_A_SECOND


@dataclass
class Survey:
    """What a cache would have kept and saved for some samples."""

    samples: int = 0
    seconds: float = 0  # that loading them took
    saved_seconds: float = 0  # of those, on what would be kept
    entries: list[tuple[bytes, int]] = field(default_factory=list)  # key and bytes, each time that one was needed
    own_seconds: float = 0  # that surveying added, which a plain run would not spend

    def add(self, other: "Survey") -> None:
        self.samples += other.samples
        self.seconds += other.seconds
        self.saved_seconds += other.saved_seconds
        self.entries += other.entries
        self.own_seconds += other.own_seconds

    @property
    def saved_share(self) -> float:
        if self.seconds <= 0:
            return 0
        return min(1.0, max(0.0, self.saved_seconds / self.seconds))

    def needed_bytes(self, epoch_samples: int) -> int:
        """Return the size for an epoch.

        Samples may share files. How many were met once, and how many twice, tells how many are yet to be met.
        """
        sizes = dict(self.entries)
        # Reading a shard from end to end meets it once.
        counts = Counter(key for key, _ in groupby(key for key, _ in self.entries))
        once = [key for key, count in counts.items() if count == 1]
        twice = sum(count == 2 for count in counts.values())
        unmet = max(0.0, epoch_samples / max(1, self.samples) - 1)
        # Chao's estimate, with the count that it divides by taken low: too large a cache costs nothing.
        surely_twice = twice - 2 * math.sqrt(twice)
        if surely_twice > 0:
            unmet = min(unmet, len(once) / (2 * surely_twice))
        return int(sum(sizes.values()) + unmet * sum(sizes[key] for key in once))


class Surveyor(Parts):
    """Parts that always miss, and note what they were asked to keep."""

    is_on, is_full, contents_repeat = True, False, True

    def __init__(self) -> None:
        self.survey = Survey()

    def get(self, key: bytes) -> Any:
        return MISSING

    def keep(self, key: bytes, value: Any, **options: Any) -> None:
        began = time.perf_counter()
        super().keep(key, value, **options)
        self.survey.own_seconds += time.perf_counter() - began

    def _put(self, key: bytes, packed: Packed, seconds: float) -> None:
        self.survey.entries.append((key, _ENTRY_BYTES + len(packed.skeleton) + packed.buffer_bytes))
        copied = sum(len(buffer) for buffer in packed.buffers if len(buffer) < LEAST_MAPPED_BYTES)
        self.survey.saved_seconds += seconds - hit_seconds(1, copied)

    def count_content(self, *, is_hit: bool) -> None:
        pass


def leave(survey: Survey) -> None:
    """Leave it for whoever reports on the batch that this thread has just loaded."""
    _left.survey = survey


def take_left() -> Survey | None:
    survey, _left.survey = _left.survey, None
    return survey
