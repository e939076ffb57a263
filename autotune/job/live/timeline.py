"""Where the job's time goes: the waits for each loader, and what lies between them."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from autotune.job.live.step_watch import StepWatch
from autotune.loading.pinning import training_cuda_device
from autotune.tuning.reading import LEAST_CURABLE_SECONDS

# A gap in which other loaders deliver more than this is another phase, such as validation, and no step.
_MOST_OTHER_BATCHES = 8


@dataclass
class Timeline:
    """Where the time of the whole job goes."""

    first_asked: float | None = None  # by the wall clock
    batches: int = 0
    wait_seconds: float = 0  # of the main thread
    step_seconds: float = 0
    worker_cpu_seconds: float = 0
    stepping_since: float | None = None
    step_watch: StepWatch = field(default_factory=StepWatch)
    # A loader that a dataset uses is part of that dataset.
    threads_inside: set[int] = field(default_factory=set)


class Stopwatch:
    """One loader's. `on_batch(wait, starved, step, is_first)` is told of a batch once its step is over."""

    def __init__(self, timeline: Timeline, on_batch: Callable[[float, float, float, bool], None]) -> None:
        self.batches = 0
        self.wait_seconds = 0.0
        self.is_in_background = False
        self.position = 0  # in the epoch
        self.watches_the_step = False
        self._timeline = timeline
        self._on_batch = on_batch
        self._owed_wait = 0.0  # in iter(), and at the last epoch's end
        self._held: tuple[float, float, bool, float, int, float] | None = None

    def ask(self) -> float:
        """The loop has come for a batch or an iterator."""
        now, timeline = time.perf_counter(), self._timeline
        timeline.step_watch.end()
        if timeline.stepping_since is not None:
            timeline.step_seconds += now - timeline.stepping_since
            timeline.stepping_since = None
        elif timeline.first_asked is None:
            timeline.first_asked = time.time()
        if held := self._held:
            wait, starved, is_first, left_at, batches, waited = held
            self._held = None
            if timeline.batches - batches <= _MOST_OTHER_BATCHES:
                self._on_batch(wait, starved, max(0, now - left_at - (timeline.wait_seconds - waited)), is_first)
        timeline.threads_inside.add(threading.get_ident())
        return now

    def leave(self, asked: float, *, has_batch: bool, is_measured: bool = True) -> None:
        timeline, thread = self._timeline, threading.get_ident()
        timeline.threads_inside.discard(thread)
        now = time.perf_counter()
        self.wait_seconds += (wait := now - asked)
        self.is_in_background = thread != _MAIN_THREAD.ident
        if not self.is_in_background:
            timeline.wait_seconds += wait
        if not has_batch:
            self._owed_wait += wait
            return
        wait, self._owed_wait = wait + self._owed_wait, 0
        starved = 0 if wait > LEAST_CURABLE_SECONDS and _device_is_busy() else wait
        self.batches += 1
        self.position += 1
        timeline.batches += 1
        timeline.stepping_since = now
        if is_measured:
            self._held = wait, starved, self.position == 1, now, timeline.batches, timeline.wait_seconds
        if self.watches_the_step and not self.is_in_background:
            timeline.step_watch.begin()

    def start_epoch(self, *, last_was_whole: bool) -> None:
        """Call before `ask`. Trainers stop at `len()`, so what followed the last batch was more than its step."""
        if last_was_whole and self.position > 1:
            self._held = None
        self.position = 0


_MAIN_THREAD = threading.main_thread()


def _device_is_busy() -> bool:
    """Whether kernels outlasted the wait, which then cost nothing. This never waits for them."""
    if (device := training_cuda_device()) is None or torch.cuda.is_current_stream_capturing():
        return False
    return not torch.cuda.current_stream(device).query()
