"""What one call does that a kept result would not, as seen while it runs."""

import contextlib
import cProfile
import functools
import logging
import os
import random
import re
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch.utils.data import get_worker_info

from autotune.cache.files import READING_EVENTS, Stamps
from autotune.patches import precede, surround_in_place
from autotune.profiler.authors import Author, author_of

_COUNTER_BYTES = 256  # the counters themselves are read from a file
_MOST_READS_OF_A_FILE = 4  # by one decoder
SECONDS_A_CALL = 3e-7  # what following it costs
_REACHES_OUT = ("os.", "subprocess.", "shutil.")
_PRINTS = "prints, or adds to an open file"
_PILLOWS_LIMITS = (("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES", False), ("PIL.Image", "MAX_IMAGE_PIXELS", 89_478_485))
READS_UNSEEN = "reads files in a way that cannot be watched"
_DRAWS_UNSEEDED = "uses a generator that has no fixed seed"
OPENCV_DRAWS = {"randu", "randn", "randShuffle"}  # its generator's state cannot be read
_CLOCKS = {"time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "now", "getpid"}
_NEW_GENERATORS = {"Random", "RandomState", "default_rng", "Generator"}
# By what the profiler calls a native function. A buffer would hide these writes from the kernel's counters.
_NATIVE_EFFECTS = {
    "<built-in method builtins.print>": _PRINTS,
    "<method 'writelines' of '_io._IOBase' objects>": _PRINTS,
    "<method 'seed' of 'torch._C.Generator' objects>": _DRAWS_UNSEEDED,
    **{f"<{name}>": _DRAWS_UNSEEDED for name in OPENCV_DRAWS},
    f"<built-in method {os.name}.urandom>": "takes random bytes from the system",
    **{f"<method '{name}' of '_csv.writer' objects>": _PRINTS for name in ("writerow", "writerows")},
    **{
        f"<method 'write' of '_io.{kind}' objects>": _PRINTS
        for kind in ("TextIOWrapper", "BufferedWriter", "BufferedRandom")
    },
}
# Their answers differ between the processes that share a store, and from epoch to epoch.
_ASKS_WHERE_IT_RUNS = (get_worker_info, torch.initial_seed, getattr(torch.distributed, "get_rank", get_worker_info))


@dataclass
class Conduct:
    """What a thread did meanwhile. Only Linux counts the bytes, which include those of native code."""

    effects: list[str] = field(default_factory=list)
    has_asked_a_server: bool = False
    read_bytes: int = 0
    seconds: float = 0  # that it would have taken unwatched
    cpu_seconds: float = 0  # that it did take
    followed_calls: int = 0

    def effects_that_count(self, *, is_vouched_for: bool) -> list[str]:
        """Whoever asks for a result to be kept gives up its effects, but not its draws."""
        if _DRAWS_UNSEEDED in self.effects:
            return [_DRAWS_UNSEEDED]
        if is_vouched_for:
            return []
        return self.effects

    def has_read_beyond(self, stamps: Stamps) -> bool:
        seen_bytes = sum(stamp[2] for _, stamp in stamps if stamp)
        return self.read_bytes > _COUNTER_BYTES + _MOST_READS_OF_A_FILE * seen_bytes

    @property
    def has_asked_where_it_runs(self) -> bool:
        return any(effect.startswith("depends on") for effect in self.effects)


class _Watched(threading.local):
    """Where this thread's effects are noted, while they are."""

    conduct: Conduct | None = None
    stores_read_bytes = stores_written_bytes = 0


_watched = _Watched()


@contextlib.contextmanager
def conduct_seen(*, follows_calls: bool) -> Iterator[Conduct]:
    """Yield what this thread does. Following its calls shows more, and can halve the speed of pure Python."""
    _listen()
    conduct, (read, written) = Conduct(), _bytes_read_and_written()
    outer, _watched.conduct = _watched.conduct, conduct
    cpu_began = time.thread_time()
    began, profile = time.perf_counter(), _started_profile() if follows_calls else None
    try:
        yield conduct
    finally:
        if profile:
            profile.disable()
        _watched.conduct = outer
    conduct.seconds, conduct.cpu_seconds = time.perf_counter() - began, time.thread_time() - cpu_began
    if profile:
        _judge_calls(profile.getstats(), conduct)
    now_read, now_written = _bytes_read_and_written()
    conduct.read_bytes = now_read - read
    if now_written > written and not conduct.has_asked_a_server:  # TLS counts as writing
        conduct.effects.append("writes a file")


@contextlib.contextmanager
def our_own() -> Iterator[None]:
    """Around the store's opening of its files, which may come in the middle of a call that is watched."""
    conduct, _watched.conduct = _watched.conduct, None
    try:
        yield
    finally:
        _watched.conduct = conduct


def discount(*, read_bytes: int = 0, written_bytes: int = 0) -> None:
    """These were the store's doing."""
    _watched.stores_read_bytes += read_bytes
    _watched.stores_written_bytes += written_bytes


def note_effect(what: str) -> None:
    if _watched.conduct:
        _watched.conduct.effects.append(what)


def process_settings() -> list[object]:
    """Return the levels of logging, and Pillow's limits. Under others, the same call may log or fail."""
    limits = [getattr(sys.modules.get(module), name, usual) for module, name, usual in _PILLOWS_LIMITS]
    loggers = list(logging.root.manager.loggerDict.items())
    levels = sorted((name, one.level) for name, one in loggers if isinstance(one, logging.Logger) and one.level)
    return [logging.root.level, logging.root.manager.disable, *levels, *limits]


def _started_profile() -> cProfile.Profile | None:
    """From Python 3.12 a process has room for one, which the training loop may want at any moment."""
    if sys.version_info >= (3, 12) and threading.current_thread() is not threading.main_thread():
        note_effect("runs in a thread, where its calls cannot be followed")
        return None
    if not sys.getprofile():
        with contextlib.suppress(ValueError):
            (profile := cProfile.Profile(subcalls=False)).enable()
            return profile
    note_effect("runs under a profiler")
    return None


def _judge_calls(calls: list[Any], conduct: Conduct) -> None:
    telling: dict[object, str] = {_as_profiled(one): f"depends on {one.__name__}()" for one in _ASKS_WHERE_IT_RUNS}
    telling |= {_as_profiled(getattr(type(one), "write", None)): _PRINTS for one in (sys.stdout, sys.stderr)}
    for call in calls:
        if effect := telling.get(call.code) or _NATIVE_EFFECTS.get(call.code):
            conduct.effects.append(effect)
        elif isinstance(call.code, CodeType) and _may_seed_by_the_clock(call.code):
            conduct.effects.append(_DRAWS_UNSEEDED)
    conduct.followed_calls = sum(call.callcount for call in calls)
    conduct.seconds = max(0, conduct.seconds - SECONDS_A_CALL * conduct.followed_calls)


@functools.cache
def _may_seed_by_the_clock(code: CodeType) -> bool:
    """NumPy's generators are native, so their seeds and draws cannot be seen."""
    names = set(code.co_names)
    return bool(author_of(code.co_filename) is Author.USER and names & _CLOCKS and names & _NEW_GENERATORS)


def _as_profiled(function: Any) -> object:
    return getattr(function, "__code__", None) or repr(function)


@functools.cache
def _listen() -> None:
    watched = _watched  # the hook outlives this module's globals

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if (conduct := watched.conduct) is None:
            return
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            note_effect("writes a file")
        elif event == "http.client.send" and not _is_a_question(arguments[1]):
            note_effect("sends something to a server")
        elif event.startswith(("socket.", "http.")):
            conduct.has_asked_a_server = True
        elif event.startswith(_REACHES_OUT) and event not in READING_EVENTS:
            note_effect(f"calls {event}")

    def on_seed(_generator: Any, a: Any = None, *_: Any, **__: Any) -> None:
        if a is None:
            note_effect(_DRAWS_UNSEEDED)

    def draw_from_the_system(original: Any, /, *arguments: Any, **options: Any) -> Any:
        note_effect(_DRAWS_UNSEEDED)
        return original(*arguments, **options)

    sys.addaudithook(on_event)
    precede(random.Random, "seed", on_seed)
    for name in ("random", "getrandbits"):  # NumPy holds the second, and seeds from it
        surround_in_place(random.SystemRandom, name, draw_from_the_system)


def _is_a_question(request: Any) -> bool:
    return isinstance(request, bytes) and request.startswith((b"GET ", b"HEAD ", b"CONNECT "))


def _bytes_read_and_written() -> tuple[int, int]:
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open("/proc/thread-self/io", "rb", buffering=0) as counters:
            read, written, *_ = map(int, re.findall(rb"\d+", counters.read(_COUNTER_BYTES)))
            return read - _watched.stores_read_bytes, written - _watched.stores_written_bytes
    return 0, 0
