"""Looking at one call's stack from another thread. Signals would interrupt the dataset, and tracing would slow it."""

import _thread
import contextlib
import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from autotune.profiler.blame import Stack, blame
from autotune.profiler.costly_lines import Place
from autotune.profiler.frames import innermost_frames
from autotune.profiler.hdf5 import Layout, Read, read_in
from autotune.profiler.work import Work, work_in

T = TypeVar("T")

# The gap between two looks, which grows in a long call.
_LEAST_GAP_SECONDS, _GAP_SHARE_OF_CALL = 0.004, 0.05
# With Python's 5 ms, a look would wait for the next line that releases the GIL, and blame that one.
_SWITCH_SECONDS = 0.0001
# Its multiples spread evenly, so looks keep no rhythm with the samples and no generator is drawn from.
_GOLDEN_RATIO = 0.6180339887
_MOST_ASKING_SECONDS = 1.0


class Look(NamedTuple):
    """What one look at the stack saw."""

    place: Place | None
    seconds: float  # that it stands for
    is_waiting: bool | None
    work: Work = Work()


@dataclass
class Samples:
    """The looks at one call."""

    looks: list[Look] = field(default_factory=list)
    cpu_seconds: float = 0  # of the thread that looks
    busy_seconds: float = 0  # the call's own, on a core

    def of(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call it in this thread, and be filled meanwhile."""
        running, status, usual = _thread.allocate_lock(), None, sys.getswitchinterval()
        asking = _thread.allocate_lock()
        is_first, cpu_began = usual > 2 * _SWITCH_SECONDS, time.thread_time()
        try:
            running.acquire()
            if is_first:
                sys.setswitchinterval(_SWITCH_SECONDS)
            with contextlib.suppress(OSError):
                status = os.open("/proc/thread-self/stat", os.O_RDONLY)
            with contextlib.suppress(RuntimeError):  # `threading` would wait until it has been given a core
                _thread.start_new_thread(
                    self._keep_looking, (_thread.get_ident(), running, asking, status, time.perf_counter())
                )
            return function(*arguments)
        finally:
            running.release()
            asking.acquire(timeout=_MOST_ASKING_SECONDS)  # a fork must not find the other thread inside a library
            self.busy_seconds = time.thread_time() - cpu_began
            self.looks = list(self.looks)  # the other thread may be in the middle of a look
            if is_first and sys.getswitchinterval() < 2 * _SWITCH_SECONDS:
                sys.setswitchinterval(usual + 1e-9)  # it is cut to whole microseconds
            if status is not None:
                os.close(status)

    def _keep_looking(self, thread: int, running: Any, asking: Any, status: int | None, began: float) -> None:
        looks, phase, gap = self.looks, hash(began) % 997 / 997, _LEAST_GAP_SECONDS
        due = began + phase * gap
        with contextlib.suppress(Exception):  # fewer looks are no harm
            while not running.acquire(timeout=max(0, due - time.perf_counter())):
                # Native code that keeps the GIL makes a look late, and is still on the stack when it comes.
                seconds = gap + max(0, time.perf_counter() - due)
                with innermost_frames() as frames:
                    stack = _beneath_the_call(frames[thread])
                    if not stack:
                        return
                    place, work, read = blame(stack), work_in(stack), read_in(stack)
                    del stack, frames  # frames keep their locals alive
                is_waiting = _is_waiting(status)
                looks.append(Look(place, seconds, is_waiting, work._replace(layout=_layout_of(read, asking))))
                del read
                self.cpu_seconds, now = time.thread_time(), time.perf_counter()
                phase, gap = (phase + _GOLDEN_RATIO) % 1, max(_LEAST_GAP_SECONDS, _GAP_SHARE_OF_CALL * (now - began))
                due = now + (0.5 + phase) * gap


def _layout_of(read: Read | None, asking: Any) -> Layout | None:
    if read is None or not asking.acquire(blocking=False):
        return None
    try:
        return read.layout()
    except Exception:  # the file has been closed meanwhile
        return None
    finally:
        asking.release()


def _beneath_the_call(innermost: FrameType) -> Stack:
    """Return the frames beneath `Samples.of`, or none if it has returned."""
    stack: Stack = []
    for frame, line in traceback.walk_stack(innermost):
        stack.append((frame, line or frame.f_code.co_firstlineno))
        if frame.f_code is Samples.of.__code__:
            return stack[::-1]
    return []


def _is_waiting(status: int | None) -> bool | None:
    """Return whether the thread sleeps.

    Reading gives the GIL back first, so a thread that we held up counts as running, as does one without a core.
    """
    if sys.platform != "linux" or status is None:
        return None
    return not os.pread(status, 128, 0).rpartition(b") ")[2].startswith(b"R")
