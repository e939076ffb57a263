"""What one call does that a kept result would not, as seen while it runs."""

import contextlib
import functools
import io
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.utils.data import get_worker_info

from autotune.cache.files import READING_EVENTS

COUNTER_BYTES = 256  # the counters themselves are read from a file
# Following a call or a return takes about a microsecond, which would make pure Python tens of times as slow.
_SECONDS_AN_EVENT, _MOST_EVENTS = 1e-6, 1000
_REACHES_OUT = ("os.", "socket.", "subprocess.", "shutil.", "http.")
# Their answers differ between the processes that share a store, and from epoch to epoch.
_ASKS_WHERE_IT_RUNS = (get_worker_info, torch.initial_seed, getattr(torch.distributed, "get_rank", get_worker_info))
_ASKING_CODES = {id(getattr(one, "__code__", None)): one.__name__ for one in _ASKS_WHERE_IT_RUNS}


@dataclass
class Conduct:
    """What a thread did meanwhile. Only Linux counts the bytes, which include those of native code."""

    effects: list[str] = field(default_factory=list)
    read_bytes: int = 0
    seconds: float = 0  # that it would have taken unwatched
    has_unfollowed_calls: bool = False


class _Watched(threading.local):
    """Where this thread's effects are noted, while they are."""

    effects: list[str] | None = None
    events: int = 0  # calls and returns that were followed


_watched = _Watched()


@contextlib.contextmanager
def conduct_seen(*, follows_calls: bool) -> Iterator[Conduct]:
    """Yield what this thread does. Following its calls shows more, and slows Python code down."""
    _listen()
    conduct, (read, written) = Conduct(), _bytes_read_and_written()
    outer, _watched.effects = _watched.effects, conduct.effects
    if follows_calls and sys.getprofile():
        note_effect("runs under a profiler")
        follows_calls = False
    began, _watched.events = time.perf_counter(), 0
    try:
        if follows_calls:
            sys.setprofile(_on_call)
        yield conduct
    finally:
        if follows_calls:
            sys.setprofile(None)
        _watched.effects = outer
    conduct.seconds = max(0, time.perf_counter() - began - _watched.events * _SECONDS_AN_EVENT)
    conduct.has_unfollowed_calls = _watched.events >= _MOST_EVENTS
    now_read, now_written = _bytes_read_and_written()
    conduct.read_bytes = now_read - read
    if now_written > written:
        conduct.effects.append("writes a file")


def note_effect(what: str) -> None:
    if _watched.effects is not None:
        _watched.effects.append(what)


def effect_named_by(names: set[str]) -> str | None:
    """Return what code with these names may do in calls that were not followed."""
    return min(
        names & {"print", "stdout", "stderr", "write", "writerow", "urandom", *_ASKING_CODES.values()}, default=None
    )


def logging_levels() -> tuple[int, int]:
    """A call that logs nothing under these may do so under others."""
    return logging.root.level, logging.root.manager.disable


def _on_call(frame: FrameType, event: str, callee: Any) -> None:
    _watched.events += 1
    if _watched.events >= _MOST_EVENTS:
        sys.setprofile(None)
    if event == "c_call":
        if callee is os.urandom:
            note_effect("takes random bytes from the system")
        elif callee is print or (callee.__name__.startswith("write") and _is_an_output(callee.__self__)):
            note_effect("prints, or adds to an open file")
    elif event == "call":
        if name := _ASKING_CODES.get(id(frame.f_code)):
            note_effect(f"depends on {name}()")
        elif frame.f_code.co_name == "write" and any(map(_is_a_standard_stream, frame.f_locals.values())):
            note_effect("prints, or adds to an open file")


def _is_an_output(value: Any) -> bool:
    return _is_a_standard_stream(value) or isinstance(value, io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom)


def _is_a_standard_stream(value: Any) -> bool:
    return value is sys.stdout or value is sys.stderr


@functools.cache
def _listen() -> None:
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if _watched.effects is None:
            return
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            note_effect("writes a file")
        elif event.startswith(_REACHES_OUT) and event not in READING_EVENTS:
            note_effect(f"calls {event}")

    sys.addaudithook(on_event)


def _bytes_read_and_written() -> tuple[int, int]:
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open("/proc/thread-self/io", "rb", buffering=0) as counters:
            read, written, *_ = map(int, re.findall(rb"\d+", counters.read(COUNTER_BYTES)))
            return read, written
    return 0, 0
