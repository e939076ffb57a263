"""What `iter()` returns for a loader that is being tuned."""

import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from autotune.job.iterator import FeedIterator
from autotune.job.live.tuner import Tuner
from autotune.job.live.vetting import Vetting
from autotune.loading.feed import Feed
from autotune.model.reading import LEAST_CURABLE_SECONDS

_MAIN_THREAD = threading.main_thread()
# Measuring a batch takes from 30 microseconds to 400 on cold caches, so only one in 17 of the brief ones is.
# Few jobs have that rhythm.
_BRIEF_WAIT_SECONDS, _BRIEF_PERIOD_SECONDS, _UNMEASURED_BATCHES = 0.002, 0.05, 16
_is_profiling = torch._C._autograd._profiler_enabled


class TunedIterator(FeedIterator):
    def __init__(
        self, loader: DataLoader[Any], feed: Feed, tuner: Tuner, vetting: Vetting, mind_limits: Callable[[float], None]
    ) -> None:
        self._tuner, self._vetting, self._mind_limits = tuner, vetting, mind_limits
        self._starts = vetting.state.counters.worker_starts, vetting.state.counters.start_seconds
        if tuner.own.processes:
            snapshot = tuner.guarded(vetting.note_workers_start, feed.recipe.fetching)
            self._snapshot = snapshot  # it holds the dataset, so it must go when this does
        super().__init__(loader, feed)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self._unmeasured = 0
        super()._reset(loader, first_iter)

    def __next__(self) -> Any:
        if not self._unmeasured or threading.get_ident() != _MAIN_THREAD.ident or _is_profiling():
            return self._next_measured()
        stopwatch = self._tuner.stopwatch
        asked, has_batch = stopwatch.ask(), False
        try:
            self._unmeasured -= 1
            batch, has_batch = self._feed.take_unmeasured(), True
            self._num_yielded += 1
            return batch
        finally:
            stopwatch.leave(asked, has_batch=has_batch, is_measured=False)

    def _next_measured(self) -> Any:
        self._unmeasured = 0
        tuner, feed, vetting = self._tuner, self._feed, self._vetting
        asked, has_batch = tuner.stopwatch.ask(), False
        try:
            self._mind_limits(asked)
            if feed.plan.seeding == "batch" and not tuner.own.processes and threading.get_ident() != _MAIN_THREAD.ident:
                # Seeding the global generators from here would disturb the thread that trains.
                feed.plan.seeding, vetting.is_exact = "exact", True
            if (wanted := tuner.settings_for(vetting)) is not feed.settings and wanted != feed.settings:
                is_ready = tuner.guarded(feed.is_ready_for, wanted)
                tuner.held_at = None if is_ready else feed.settings
                feed.retune(tuner.held_at or wanted)
            else:
                tuner.held_at = None
            if vetting.is_watching:
                batch = vetting.watch(feed.recipe.fetching, feed.take, tuner.guarded)
            elif _is_profiling():  # only then is torch's label worth its 20 microseconds
                with torch.autograd.profiler.record_function(self._profile_name):
                    batch = feed.take()
            else:
                batch = feed.take()
            self._num_yielded += 1
            tuner.last_load, tuner.last_surveying, has_batch = feed.last_load, feed.last_surveying, True
            if self._is_brief(asked) and feed.may_go_unmeasured:
                self._unmeasured = _UNMEASURED_BATCHES
            return batch
        finally:
            if (counters := vetting.state.counters).start_seconds != self._starts[1]:
                self._count_starts(counters.worker_starts, counters.start_seconds)
            tuner.stopwatch.leave(asked, has_batch=has_batch)

    def _is_brief(self, asked: float) -> bool:
        latest = self._tuner.controller.latest
        if not (self._tuner.controller.is_settled and latest) or self._vetting.is_watching:
            return False
        is_as_usual = time.perf_counter() - asked < max(LEAST_CURABLE_SECONDS, 2 * latest.wait)
        return is_as_usual and latest.wait < _BRIEF_WAIT_SECONDS and latest.period < _BRIEF_PERIOD_SECONDS

    def _count_starts(self, starts: int, seconds: float) -> None:
        self._tuner.worker_starts += starts - self._starts[0]
        self._tuner.start_seconds += seconds - self._starts[1]
        self._starts = starts, seconds
