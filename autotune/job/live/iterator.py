"""What `iter()` returns for a loader that is being tuned."""

import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from autotune.guess.feed import CheckedFeed
from autotune.job.iterator import CheckedIterator
from autotune.job.live.tuner import LiveTuner
from autotune.tuning.cost import Cost
from autotune.tuning.reading import LEAST_CURABLE_SECONDS

_MAIN_THREAD = threading.main_thread()
# Measuring a batch takes from 30 microseconds to 400 on cold caches, so only one in 17 of the brief ones is.
# Few jobs have that rhythm.
_BRIEF_WAIT_SECONDS, _BRIEF_PERIOD_SECONDS, _UNMEASURED_BATCHES = 0.002, 0.05, 16
_is_profiling = torch._C._autograd._profiler_enabled


class TunedIterator(CheckedIterator):
    """Also tells the tuner how long each batch took."""

    _tuner: LiveTuner

    def __init__(
        self, loader: DataLoader[Any], feed: CheckedFeed, tuner: LiveTuner, mind_limits: Callable[[float], None]
    ) -> None:
        self._mind_limits = mind_limits
        self._starts = feed.state.counters.worker_starts, feed.state.counters.start_seconds
        super().__init__(loader, feed, tuner)

    def _closer(self) -> Callable[[], None]:
        return partial(_close, self._feed, self._tuner)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self._unmeasured = 0
        self._failed_loads: Cost | None = None  # since the last batch, whose wait holds theirs
        super()._reset(loader, first_iter)

    def __next__(self) -> Any:
        if not self._unmeasured or threading.get_ident() != _MAIN_THREAD.ident or _is_profiling():
            return self._next_measured()
        stopwatch = self._tuner.stopwatch
        asked, has_batch = stopwatch.ask(is_measured=False), False
        try:
            self._unmeasured -= 1
            batch, has_batch = self._feed.take_unmeasured(), True
            self._num_yielded += 1
            return batch
        finally:
            stopwatch.leave(asked, has_batch=has_batch, is_measured=False)

    def _next_measured(self) -> Any:
        self._unmeasured = 0
        tuner, feed, evidence = self._tuner, self._feed, self._known.evidence
        asked, has_batch = tuner.stopwatch.ask(), False
        # Tracing slows a batch. The controller leaves out a loader's very first by itself.
        is_traced = evidence.is_on_probation and not tuner.own.processes and tuner.stopwatch.batches > 0
        try:
            self._mind_limits(asked)
            tuner.guarded(tuner.mind_edits)
            if (wanted := tuner.settings_for(self._known)) is not feed.settings and wanted != feed.settings:
                is_ready = tuner.guarded(feed.is_ready_for, wanted)
                tuner.held_at = None if is_ready else feed.settings
                feed.retune(tuner.held_at or wanted)
            else:
                tuner.held_at = None
            tuner.last_deciding = time.perf_counter() - asked
            if _is_profiling():  # only then is torch's label worth its 20 microseconds
                with torch.autograd.profiler.record_function(self._profile_name):
                    batch = feed.take()
            else:
                batch = feed.take()
            self._num_yielded += 1
            tuner.last_load, tuner.last_surveying, has_batch = feed.last_load, feed.last_surveying, True
            if self._failed_loads:
                tuner.last_load, self._failed_loads = feed.last_load.plus(self._failed_loads), None
            tuner.guarded(tuner.note_batch, batch)
            if self._is_brief(asked) and feed.may_go_unmeasured:
                self._unmeasured = _UNMEASURED_BATCHES
            return batch
        except Exception:
            self._failed_loads = feed.last_load.plus(self._failed_loads or Cost())
            raise
        finally:
            if (counters := self._known.state.counters).start_seconds != self._starts[1]:
                self._count_starts(counters.worker_starts, counters.start_seconds)
            tuner.stopwatch.leave(asked, has_batch=has_batch, is_measured=not is_traced)

    def _is_brief(self, asked: float) -> bool:
        latest = self._tuner.controller.latest
        if not (self._tuner.controller.is_settled and latest) or self._known.evidence.is_on_probation:
            return False
        is_as_usual = time.perf_counter() - asked < max(LEAST_CURABLE_SECONDS, 2 * latest.wait)
        return is_as_usual and latest.wait < _BRIEF_WAIT_SECONDS and latest.period < _BRIEF_PERIOD_SECONDS

    def _count_starts(self, starts: int, seconds: float) -> None:
        self._tuner.starts.count += starts - self._starts[0]
        self._tuner.starts.seconds += seconds - self._starts[1]
        self._starts = starts, seconds


def _close(feed: CheckedFeed, tuner: LiveTuner) -> None:
    """After a `break`, workers are stopped outside `next()`, and the loop waits for that too."""
    if feed.settings.processes and tuner.stopwatch.position < (tuner.length or math.inf):
        tuner.guarded(tuner.stopwatch.wait_for, feed.close)
    feed.close()
