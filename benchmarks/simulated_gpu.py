"""A simulated asynchronous accelerator: one stream, whose kernels are only time stamps."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any


class SimulatedGpu:
    """Has what autotune uses of `torch.cuda`. It also knows its true idle time, which no real card tells."""

    def __init__(
        self, now: Callable[[], float] = time.perf_counter, sleep: Callable[[float], None] = time.sleep
    ) -> None:
        self.now, self.sleep = now, sleep
        self.free_at = -math.inf
        self.idle_seconds = 0.0
        self.is_capturing = False
        self._step_ends: deque[float] = deque()

    def launch(self, seconds: float) -> None:
        """Queue a kernel, and return at once."""
        start = max(self.now(), self.free_at)
        if math.isfinite(self.free_at):
            self.idle_seconds += start - self.free_at
        self.free_at = start + seconds

    def step(self, seconds: float, queue: str, on_host: Callable[[], object] = bool) -> None:
        """`queue` is how many steps the loop lets the host run ahead, or `copy` for a blocking copy before each."""
        if queue == "copy":
            self.synchronize()
        self.launch(seconds)
        on_host()
        if queue != "copy":
            self._step_ends.append(self.free_at)
            if len(self._step_ends) > int(queue):
                self.wait_until(self._step_ends.popleft())

    def wait_until(self, moment: float) -> None:
        if (left := moment - self.now()) > 0:
            self.sleep(left)

    def synchronize(self, _device: int = 0) -> None:
        self.wait_until(self.free_at)

    def current_stream(self, _device: int) -> "SimulatedGpu":
        return self

    def is_current_stream_capturing(self) -> bool:
        return self.is_capturing

    def Event(self, **_options: Any) -> "SimulatedEvent":
        return SimulatedEvent(self)


class SimulatedEvent:
    """Stamped when the device gets to it: behind what was queued, or at once on an idle device."""

    def __init__(self, gpu: SimulatedGpu) -> None:
        self._gpu = gpu
        self._at = math.inf

    def record(self, _stream: SimulatedGpu) -> None:
        assert not self._gpu.is_capturing
        self._at = max(self._gpu.now(), self._gpu.free_at)

    def query(self) -> bool:
        assert not self._gpu.is_capturing
        return self._gpu.now() >= self._at

    def elapsed_time(self, end: "SimulatedEvent") -> float:
        assert self.query()
        assert end.query()
        return 1000 * (end._at - self._at)
