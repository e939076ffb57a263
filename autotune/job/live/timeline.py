"""Where the job's time goes: the waits for each loader, and what lies between them."""

import math
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from autotune.job.live.step_watch import StepWatch
from autotune.loading.accelerator import NO_STAMP, DeviceClock, Stamp

# A gap in which other loaders deliver more than this is another phase, such as validation, and no step.
_MOST_OTHER_BATCHES = 8
_MAIN_THREAD = threading.main_thread()


@dataclass
class Timeline:
    """Where the time of the whole job goes, by the host's clock."""

    first_asked: float | None = None  # by the wall clock
    batches: int = 0
    wait_seconds: float = 0  # of the main thread
    step_seconds: float = 0
    worker_cpu_seconds: float = 0
    stepping_since: float | None = None
    between_epochs_seconds: float = 0
    ended_at: float | None = None  # when the loop last went on without a batch
    last_to_deliver: "Stopwatch | None" = None
    step_watch: StepWatch = field(default_factory=StepWatch)
    device: DeviceClock = field(default_factory=DeviceClock)
    # A loader that a dataset uses is part of that dataset.
    threads_inside: set[int] = field(default_factory=set)


class Lap(NamedTuple):
    """One batch: how long the device waited for it, and then took for its step. Without a device, the host's times."""

    wait: float
    step: float
    is_first: bool  # of its epoch


class _Wait(NamedTuple):
    """One call of `iter()` or `next()`."""

    host_seconds: float
    asked: Stamp
    left: Stamp

    @property
    def seconds(self) -> float:
        if math.isnan(on_device := self.left.seconds - self.asked.seconds):
            return self.host_seconds
        return on_device


class _Delivery(NamedTuple):
    """A batch as it was handed over, with the timeline's counts at that moment."""

    waits: list[_Wait]
    is_first: bool
    left_at: float
    batches: int
    wait_seconds: float


class _Step(NamedTuple):
    """A step that the host has finished, and the device perhaps not."""

    delivery: _Delivery
    host_seconds: float
    end: Stamp
    receive: Callable[[Lap], None]

    @property
    def seconds(self) -> float:
        start = self.delivery.waits[-1].left
        waits_for_others = self.end.idle_seconds - start.idle_seconds
        if math.isnan(on_device := self.end.seconds - start.seconds - waits_for_others):
            return self.host_seconds
        return on_device


class Stopwatch:
    """One loader's. When a step ends on the host, `receiver()` says who gets its lap once the device has caught up."""

    def __init__(self, timeline: Timeline, receiver: Callable[[], Callable[[Lap], None]]) -> None:
        self.batches = self.epochs = 0
        self.wait_seconds = 0.0
        self.hidden_seconds = 0.0  # of those, while the device was busy
        self.mean_step = 0.0  # by the device's clock
        self.is_in_background = False
        self.position = 0  # in the epoch
        self.watches_the_step = False
        self._timeline = timeline
        self._receiver = receiver
        self._pid = os.getpid()
        self._laps = 0
        self._turns: Counter[Stopwatch] = Counter()  # how often it has delivered right after each other loader
        self._asked = NO_STAMP
        self._waits: list[_Wait] = []  # in iter(), and at the last epoch's end
        self._unread: deque[_Wait] = deque()
        self._delivery: _Delivery | None = None
        self._steps: deque[_Step] = deque()

    @property
    def idle_seconds(self) -> float:
        """How long the device has waited for this loader."""
        return max(0, self.wait_seconds - self.hidden_seconds)

    @property
    def loop_seconds(self) -> float:
        """How long the loop over it has taken."""
        return self.idle_seconds + self.mean_step * self.batches

    @property
    def takes_turns(self) -> bool:
        return any(map(self.alternates_with, self._turns))

    def alternates_with(self, other: "Stopwatch") -> bool:
        """As under `zip`. The workers of each then go on while the job waits for the other."""
        turns = max(self._turns[other], other._turns[self])
        return turns > min(self.batches, other.batches) / 2

    def ask(self, *, is_measured: bool = True) -> float:
        """The loop has come for a batch or an iterator."""
        now, timeline, thread = time.perf_counter(), self._timeline, threading.get_ident()
        timeline.step_watch.end()
        if timeline.stepping_since is not None:
            timeline.step_seconds += now - timeline.stepping_since
            timeline.stepping_since = None
        elif timeline.first_asked is None:
            timeline.first_asked = time.time()
        elif timeline.ended_at is not None:
            timeline.between_epochs_seconds += now - timeline.ended_at
        timeline.ended_at = None
        self._asked = NO_STAMP
        if (is_measured or self._delivery) and thread == _MAIN_THREAD.ident:
            self._asked = timeline.device.stamp()
        if self._delivery:
            self._end_step(self._delivery, now)
        while self._steps and self._steps[0].end.is_read:
            self._report(self._steps.popleft())
        timeline.threads_inside.add(thread)
        return now

    def _end_step(self, delivery: _Delivery, now: float) -> None:
        self._delivery, timeline = None, self._timeline
        if timeline.batches - delivery.batches <= _MOST_OTHER_BATCHES:
            seconds = now - delivery.left_at - (timeline.wait_seconds - delivery.wait_seconds)
            self._steps.append(_Step(delivery, seconds, self._asked, self._receiver()))

    def _report(self, step: _Step) -> None:
        waited = sum(one.seconds for one in step.delivery.waits)
        lap = Lap(waited, max(0, step.seconds), step.delivery.is_first)
        self._laps += 1
        self.mean_step += (lap.step - self.mean_step) / self._laps
        step.receive(lap)

    def leave(self, asked: float, *, has_batch: bool, is_measured: bool = True) -> None:
        """The loop goes on, with a batch or without."""
        timeline, thread = self._timeline, threading.get_ident()
        timeline.threads_inside.discard(thread)
        left = NO_STAMP
        if self._asked is not NO_STAMP and thread == _MAIN_THREAD.ident:
            left = timeline.device.stamp(ends_a_wait=True)
        now = time.perf_counter()
        self.wait_seconds += now - asked
        self.is_in_background = thread != _MAIN_THREAD.ident
        if not self.is_in_background:
            timeline.wait_seconds += now - asked
        self._waits.append(_Wait(now - asked, self._asked, left))
        if left is not NO_STAMP:  # until the device gets there, it is busy
            self.hidden_seconds += now - asked
            self._unread.append(self._waits[-1])
        while self._unread and self._unread[0].left.is_read:
            self.hidden_seconds -= self._unread.popleft().seconds
        if not has_batch:
            timeline.ended_at = now
            return
        if (last := timeline.last_to_deliver) is not self:
            timeline.last_to_deliver = self
            if last is not None:
                self._turns[last] += 1
        waits, self._waits = self._waits, []
        self.batches += 1
        self.position += 1
        timeline.batches += 1
        timeline.stepping_since = now
        if is_measured:
            self._delivery = _Delivery(waits, self.position == 1, now, timeline.batches, timeline.wait_seconds)
        if self.watches_the_step and not self.is_in_background:
            timeline.step_watch.begin()

    def wait_for(self, action: Callable[[], None]) -> None:
        """Do it, and count it as waiting if it holds up the loop: not at exit, in a fork or in another thread."""
        thread = threading.get_ident()
        is_the_loops = thread == _MAIN_THREAD.ident and os.getpid() == self._pid and _MAIN_THREAD.is_alive()
        if not is_the_loops or thread in self._timeline.threads_inside:
            action()
            return
        asked = self.ask()
        try:
            action()
        finally:
            self.leave(asked, has_batch=False)

    def start_epoch(self, *, last_was_whole: bool) -> None:
        """Call before `ask`. Trainers stop at `len()`, so what followed the last batch was more than its step."""
        if last_was_whole and self.position > 1:
            self._delivery = None
        self.position = 0
        self.epochs += 1
