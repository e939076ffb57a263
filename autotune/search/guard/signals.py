"""Signals during a search: each ends it as Ctrl-C does, and none cuts the undoing short."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

# All that end a process unless caught, short of those that report its own crash.
_NAMES = "INT TERM HUP QUIT USR1 USR2 ALRM VTALRM PROF XCPU IO PWR STKFLT ABRT SYS TRAP BREAK"
_REAL_TIME = range(getattr(signal, "SIGRTMIN", 1), getattr(signal, "SIGRTMAX", 0) + 1)
FATAL = [*filter(None, (getattr(signal, f"SIG{name}", 0) for name in _NAMES.split())), *_REAL_TIME]
# A burst counts as one, so that the code that answers an interruption gets to run.
_BURST_SECONDS = 5.0


class _Interruptions:
    """The signals that a search has received, and whether a KeyboardInterrupt is owed for them."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self.holds = 0
        self.is_due = self.is_between_searches = False
        self._raised_at = -math.inf

    def handle(self, number: int, _frame: Any) -> None:
        self.received.append(number)
        self.is_due = time.monotonic() - self._raised_at > _BURST_SECONDS
        self.raise_if_due()

    def raise_if_due(self) -> None:
        if self.is_due and not (self.holds or self.is_between_searches):
            self.is_due, self._raised_at = False, time.monotonic()
            raise KeyboardInterrupt


_current: _Interruptions | None = None


@contextlib.contextmanager
def as_interruptions(*, pass_on: bool) -> Iterator[None]:
    """Ignored signals and the program's own handlers stay. `pass_on` lets a fatal one end the process afterwards."""
    global _current
    if _current or threading.current_thread() is not threading.main_thread():
        yield
        return
    interruptions = _current = _Interruptions()
    earlier = {number: signal.getsignal(number) for number in FATAL}
    earlier = {number: was for number, was in earlier.items() if was in (signal.SIG_DFL, signal.default_int_handler)}
    try:
        for number in earlier:
            signal.signal(number, interruptions.handle)
        yield
    finally:
        interruptions.holds, _current = 1, None
        for number, handler in earlier.items():
            signal.signal(number, handler)
        for number in interruptions.received:
            if pass_on and earlier[number] == signal.SIG_DFL:
                signal.raise_signal(number)


@contextlib.contextmanager
def until_measured() -> Iterator[None]:
    """Signals that follow this block wait for the next one, so that what was measured reaches the profile."""
    interruptions = (threading.current_thread() is threading.main_thread() and _current) or _Interruptions()
    try:
        interruptions.is_between_searches = False
        interruptions.raise_if_due()
        yield
    finally:
        interruptions.is_between_searches = True


def interrupt_if_signalled() -> None:
    """Python drops a KeyboardInterrupt that lands in a finalizer, and some imports catch it."""
    if _current and _current.received and threading.current_thread() is threading.main_thread():
        raise KeyboardInterrupt


@contextlib.contextmanager
def held(*, interrupt_after: bool = True) -> Iterator[None]:
    """Signals wait for the end of this block. That includes those that the program handles itself."""
    if (interruptions := _current) is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    interruptions.holds += 1
    handlers = {number: signal.getsignal(number) for number in FATAL}
    programs = {number: own for number, own in handlers.items() if callable(own) and own != interruptions.handle}
    waiting: list[int] = []
    try:
        for number in programs:
            signal.signal(number, lambda number, _: waiting.append(number))
        yield
    finally:
        for number, handler in programs.items():
            signal.signal(number, handler)
        interruptions.is_due &= interrupt_after
        interruptions.holds -= 1
        for number in dict.fromkeys(waiting):
            signal.raise_signal(number)
    interruptions.raise_if_due()
