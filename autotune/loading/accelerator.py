"""The device that the job trains on, and its clock. A step returns long before its kernels have run."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from autotune.loading import pinning


def kind() -> str:
    """Return torch's name for the type of device that this process trains on."""
    if torch.cuda.is_initialized():
        return "cuda"
    if torch.xpu.is_initialized():
        return "xpu"
    if torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        return "mps"
    return "cpu"


def synchronize() -> None:
    """Wait for all kernels. Only a search may, since its job is thrown away."""
    for index in pinning.cuda_devices_in_use():
        torch.cuda.synchronize(index)
    if device := timed_device():
        device.module.synchronize(device.number)
    elif kind() == "mps":
        torch.mps.synchronize()


class Event(Protocol):
    """A timing event of torch. The device notes the time when it gets to it."""

    def record(self, stream: Any, /) -> None: ...

    def query(self) -> bool: ...

    def elapsed_time(self, end: Any, /) -> float: ...


class Device(NamedTuple):
    """An accelerator with timing events. `module` is `torch.cuda`, `torch.xpu`, or a simulation of them."""

    module: Any
    number: int

    @property
    def is_capturing(self) -> bool:
        """During a graph capture, an event must be neither recorded nor asked about."""
        return bool(getattr(self.module, "is_current_stream_capturing", bool)())


def timed_device() -> Device | None:
    """Return the one in use, if any. MPS has events too, but reading one waits for every kernel."""
    if torch.cuda.is_initialized():
        return Device(torch.cuda, pinning.training_cuda_device() or 0)
    if torch.xpu.is_initialized():
        return Device(torch.xpu, torch.xpu.current_device())
    return None


@dataclass(slots=True)
class Stamp:
    """A moment by the device's clock. Its times are NaN until it is read, and stay so if the device did not tell."""

    is_read: bool = False
    seconds: float = math.nan
    idle_seconds: float = math.nan  # all that the device had waited for data by then


NO_STAMP = Stamp(is_read=True)


class _Recorded(NamedTuple):
    """An event that the device has yet to reach."""

    event: Event
    stamp: Stamp
    ends_a_wait: bool


class DeviceClock:
    """Gives stamps at once, and fills in their times when the device has got to them. It never waits.

    Only the thread that trains may use it. After any error of the device, it gives no more stamps.
    """

    def __init__(self) -> None:
        self.has_run = False
        self._has_failed = False
        self._device: Device | None = None
        self._unread: deque[_Recorded] = deque()
        self._last: Event | None = None
        self._spare: list[Event] = []
        self._seconds = self._idle_seconds = 0.0

    def stamp(self, *, ends_a_wait: bool = False) -> Stamp:
        """With `ends_a_wait`, nothing was launched since the last stamp, so the time between is idle."""
        if self._has_failed or (device := timed_device()) is None:
            return NO_STAMP
        try:
            if device.is_capturing:
                return NO_STAMP
            if device != self._device:  # events of two devices cannot be compared
                self._start_on(device)
            stamp = self._record(device, ends_a_wait)
            self._read()
        except Exception:
            self._has_failed = True
            self._start_on(None)
            return NO_STAMP
        return stamp

    def _start_on(self, device: Device | None) -> None:
        for recorded in self._unread:
            recorded.stamp.is_read = True
        self._unread.clear()
        self._device, self._last, self._spare = device, None, []

    def _record(self, device: Device, ends_a_wait: bool) -> Stamp:
        if not self._spare:
            self._spare.append(device.module.Event(enable_timing=True))
        event, stamp = self._spare.pop(), Stamp()
        event.record(device.module.current_stream(device.number))
        self._unread.append(_Recorded(event, stamp, ends_a_wait))
        return stamp

    def _read(self) -> None:
        while self._unread and self._unread[0].event.query():
            event, stamp, ends_a_wait = self._unread[0]
            if self._last is not None:
                gap = max(0, self._last.elapsed_time(event) / 1000)  # the two may be on different streams
                self._seconds += gap
                self._idle_seconds += gap * ends_a_wait
                self._spare.append(self._last)
                self.has_run = True
            stamp.seconds, stamp.idle_seconds, stamp.is_read = self._seconds, self._idle_seconds, True
            self._last = self._unread.popleft().event
