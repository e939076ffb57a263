"""What cached values were made from: the dataset's state, and the files that loading opened."""

import contextlib
import ctypes
import functools
import io
import math
import os
import pathlib
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from torch.utils.data import Sampler

from autotune.dataset.changes import Snapshot
from autotune.dataset.contents import Opaque
from autotune.findings.finding import Finding
from autotune.stamps import TICK_SECONDS, Stamp, is_settled, stamp_of

# Reading some 10 GB of arrays. A dataset that holds more has little use for a second copy.
_MOST_SECONDS = 10.0
_SHARE_OF_TIME = 0.02
# Workers may count in a shared value; the cache's spot checks cover those.
_NOT_FOLLOWED = (Sampler, ctypes._SimpleCData)

# By then the kernel has written a mapped page back, so that the next write to it changes the file's time again.
_WRITE_BACK_SECONDS = 120

Stamps = list[tuple[str, Stamp | None]]

_READING_EVENTS = frozenset(("open", "os.listdir", "os.scandir", "sqlite3.connect"))

_stat = os.stat
_recording = threading.local()
_watches: "weakref.WeakSet[DatasetWatch]" = weakref.WeakSet()


class DatasetWatch(Opaque):
    """It works in the process that made the cache, where the training loop runs. Workers get a copy of the dataset
    only by a fork or a pickle, and the whole of it is compared before either.
    """

    def __init__(
        self, dataset: Any, on_change: Callable[[Finding], None], is_over: Callable[[], bool], *, is_owner: bool
    ) -> None:
        self._roots = {"dataset": dataset}
        self._on_change, self._is_over = on_change, is_over
        self._pid = os.getpid() if is_owner else None
        self._snapshot: Snapshot | None = None
        self._loadings_own: set[str] = set()
        self._first_load: Any = threading.Lock()
        self._looked_at = self._whole_seconds = self._whole_at = 0.0
        _watches.add(self)

    def look(self, *, wholly: bool = False) -> None:
        if os.getpid() != self._pid or self._is_over():
            return
        began = time.perf_counter()
        # One fork follows another with no training between them.
        wholly = wholly and (self._whole_seconds < 0.05 or began - self._whole_at > self._whole_seconds)
        if self._snapshot is None:
            self._snapshot = Snapshot(self._roots, _MOST_SECONDS, ignored=self._loadings_own, closed=_NOT_FOLLOWED)
            if not self._snapshot.is_whole:
                self._stop(Finding("cache_cannot_watch"))
        elif writes := self._snapshot.writes(math.inf if wholly else _SHARE_OF_TIME * (began - self._looked_at)):
            self._stop(Finding("cache_outdated", what=writes[0].path))
        self._looked_at = time.perf_counter()
        if wholly:
            self._whole_seconds, self._whole_at = self._looked_at - began, self._looked_at

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """What the first load in this process writes, such as a handle that it opens, is no change of the data."""
        with self._first_load if os.getpid() == self._pid and self._first_load else contextlib.nullcontext():
            self.look()
            try:
                yield
            finally:
                if self._first_load and self._snapshot and os.getpid() == self._pid and not self._is_over():
                    self._loadings_own.update(write.path for write in self._snapshot.writes(math.inf))
                    self._first_load = None

    def _stop(self, finding: Finding) -> None:
        self._pid = None
        self._on_change(finding)


def _look_before_forking() -> None:
    for watch in list(_watches):
        watch.look(wholly=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_look_before_forking)


@contextlib.contextmanager
def files_read() -> Iterator[Stamps]:
    """The files and folders that this thread opens, lists or asks about through Python meanwhile, as they were then."""
    _listen()
    outer, _recording.stamps = getattr(_recording, "stamps", None), []
    try:
        yield _recording.stamps
    finally:
        _recording.stamps = outer


@functools.cache
def _listen() -> None:
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _READING_EVENTS or getattr(_recording, "stamps", None) is None:
            return
        if event == "sqlite3.connect":
            database = unquote(re.sub(r"^file:|\?.*", "", os.fsdecode(arguments[0])))
            note_read(database)
            note_read(f"{database}-wal")
        elif event == "open":
            if not arguments[2] & (os.O_WRONLY | os.O_RDWR):
                note_read(arguments[0])
        elif not sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):
            note_read(arguments[0] or os.curdir)

    def noting_stat(*arguments: Any, **options: Any) -> os.stat_result:
        if arguments and getattr(_recording, "stamps", None) is not None:
            note_read(arguments[0])
        return _stat(*arguments, **options)

    sys.addaudithook(on_event)
    # `os.path.exists` raises no event. shutil looks the function up in these sets.
    for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        if _stat in able:
            able.add(noting_stat)
    os.stat = noting_stat
    if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10's pathlib keeps its own reference
        accessor.stat = noting_stat


def note_read(path: Any) -> None:
    if (stamps := getattr(_recording, "stamps", None)) is not None and isinstance(path, str | bytes | os.PathLike):
        name = os.path.abspath(os.fsdecode(path))
        if not name.startswith(("/proc/", "/sys/", "/dev/u")) and not name.endswith((".py", ".pyc")):
            stamps.append((name, stamp_of(name)))


def identity(source: Any) -> Stamp | None:
    """Of a path, or of a plain file that is open for reading. None where it would not tell every change."""
    if type(raw := source.raw if type(source) is io.BufferedReader else source) is io.FileIO:
        source = None if raw.closed else raw.fileno()
    elif not isinstance(source, str | os.PathLike):
        return None
    stamp = None if source is None else stamp_of(source)
    # Some mounts of remote storage number no files, and files that the kernel makes up have no size.
    return stamp if stamp and stamp[1] and stamp[2] and is_settled(stamp) else None


def may_change_unseen(source: Any) -> bool:
    """Whether it has only just been written, or this process or its parent can write to it through a memory map."""
    stamp = identity(source)
    if stamp is None or sys.platform != "linux" or time.time() - stamp[4] / 1e9 > _WRITE_BACK_SECONDS:
        return stamp is None
    return stamp[1] in _mapped_files.since(stamp[4])


class _MappedFiles:
    """Reading the lists takes milliseconds. The first write through a newer map does change the file's time."""

    _read_at = 0.0
    _inodes: frozenset[int] = frozenset()

    def since(self, changed_ns: int) -> frozenset[int]:
        if self._read_at <= changed_ns + TICK_SECONDS * 1e9:
            self._read_at, maps = time.time_ns(), b""
            for pid in (os.getpid(), os.getppid()):
                with contextlib.suppress(OSError):
                    maps += Path(f"/proc/{pid}/maps").read_bytes()
            self._inodes = frozenset(map(int, re.findall(rb" .w.s \w+ \S+ (\d+) ", maps)))
        return self._inodes


_mapped_files = _MappedFiles()


def changed_file(stamps: Stamps) -> str | None:
    return next((path for path, stamp in stamps if stamp_of(path) != stamp), None)
