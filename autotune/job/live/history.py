"""The course of one loader's run, in a bounded size however long that is."""

import multiprocessing
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from autotune.probe.pages import pages_of
from autotune.profile.evidence import RunTimeline, SettingChange, Stretch
from autotune.tuning.reading import Reading
from autotune.tuning.settings import Settings
from autotune.units import GB

_MOST_STRETCHES, _MOST_CHANGES = 240, 40
_FIRST_STRETCH_SECONDS = 0.5
# Counting pages takes milliseconds a process.
_COUNTING_SHARE = 0.003
# A killed job's profile lacks at most this share of the run, within these limits.
_UNSAVED_SHARE, _LEAST_SAVE_SECONDS, _MOST_SAVE_SECONDS = 0.1, 2.0, 60.0


@dataclass
class _Span:
    """Readings that are drawn as one."""

    end: float = 0
    waited: float = 0
    seconds: float = 0
    workers: int = 0
    ram_bytes: int = 0

    def add(self, later: "_Span") -> "_Span":
        self.end, self.workers = later.end, later.workers
        self.waited += later.waited
        self.seconds += later.seconds
        self.ram_bytes = max(self.ram_bytes, later.ram_bytes)
        return self


def _job_bytes() -> int:
    processes = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
    return sum(pages_of(pid).proportional for pid in processes if pid)


class History:
    """When the stretches grow too many, neighbours are joined, and later ones are twice as long."""

    def __init__(
        self, own: Settings, clock: Callable[[], float] = time.perf_counter, job_bytes: Callable[[], int] = _job_bytes
    ) -> None:
        self._clock, self._job_bytes = clock, job_bytes
        self._began = clock()
        self._spans: list[_Span] = []
        self._stretch_seconds = _FIRST_STRETCH_SECONDS
        self._changes: list[SettingChange] = []
        self._kept = own
        self._count_at = self._save_at = 0.0

    def note(self, reading: Reading, kept: Settings) -> bool:
        """Add a reading, after which the tuner keeps those settings. Return whether the profile is due to be saved."""
        now = self._clock() - self._began
        if kept != self._kept:
            self._kept = kept
            self._changes.append(SettingChange(now, kept.describe()))
            if len(self._changes) > _MOST_CHANGES:  # the first and the latest tell the most
                del self._changes[_MOST_CHANGES // 2]
        waited, seconds = reading.wait * reading.batches, reading.period * reading.batches
        self._add(_Span(now, waited, seconds, reading.settings.num_workers))
        if now < self._save_at:
            return False
        self._save_at = now + min(max(_UNSAVED_SHARE * now, _LEAST_SAVE_SECONDS), _MOST_SAVE_SECONDS)
        return True

    def _add(self, span: _Span) -> None:
        spans = self._spans
        if len(spans) > 1 and spans[-1].end - spans[-2].end < self._stretch_seconds:
            spans[-1].add(span)
            return
        if len(spans) == _MOST_STRETCHES:
            spans[:] = [first.add(second) for first, second in zip(spans[::2], spans[1::2], strict=True)]
            self._stretch_seconds = max(2 * self._stretch_seconds, span.end / len(spans))
        if span.end >= self._count_at:
            span.ram_bytes = self._job_bytes()
            self._count_at = span.end + (self._clock() - self._began - span.end) / _COUNTING_SHARE
        spans.append(span)

    def timeline(self) -> RunTimeline | None:
        stretches = [
            Stretch(one.end, round(one.waited / one.seconds, 3), one.workers, one.ram_bytes / GB or None)
            for one in self._spans
        ]
        if not stretches:
            return None
        return RunTimeline(stretches, list(self._changes))
