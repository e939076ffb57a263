"""What cached samples were made from: the dataset's state, and the files that loading opened."""

import contextlib
import ctypes
import functools
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import Sampler

from autotune.dataset.changes import Snapshot
from autotune.dataset.contents import Opaque
from autotune.model.findings import Finding

# Reading some 10 GB of arrays. A dataset that holds more has little use for a second copy.
_MOST_SECONDS = 10.0
_SHARE_OF_TIME = 0.02
# Workers may count in a shared value; the cache's spot checks cover those.
_NOT_FOLLOWED = (Sampler, ctypes._SimpleCData)

Stamps = list[tuple[str, tuple[int, int, int] | None]]

_recording = threading.local()
_watches: "weakref.WeakSet[DatasetWatch]" = weakref.WeakSet()


class DatasetWatch(Opaque):
    """It works in the process that made the cache, where the training loop runs. Workers get a copy of the dataset
    only by a fork or a pickle, and the whole of it is compared before either.
    """

    def __init__(self, dataset: Any, on_change: Callable[[Finding], None], *, is_owner: bool = True) -> None:
        self._roots = {"dataset": dataset}
        self._on_change = on_change
        self._pid = os.getpid() if is_owner else None
        self._snapshot: Snapshot | None = None
        self._loadings_own: set[str] = set()
        self._first_load: Any = threading.Lock()
        self._looked_at = self._whole_seconds = self._whole_at = 0.0
        _watches.add(self)

    def look(self, *, wholly: bool = False) -> None:
        if os.getpid() != self._pid:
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
                if self._first_load and self._snapshot and os.getpid() == self._pid:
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
    """The files that this thread opens through Python meanwhile, as they were then."""
    _listen()
    outer, _recording.stamps = getattr(_recording, "stamps", None), []
    try:
        yield _recording.stamps
    finally:
        _recording.stamps = outer


@functools.cache
def _listen() -> None:
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (stamps := getattr(_recording, "stamps", None)) is not None:
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
                name = os.path.abspath(os.fsdecode(path))
                if not name.startswith(("/proc/", "/sys/", "/dev/u")) and not name.endswith((".py", ".pyc")):
                    stamps.append((name, _stamp(name)))

    sys.addaudithook(on_event)


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def changed_file(stamps: Stamps) -> str | None:
    return next((path for path, stamp in stamps if _stamp(path) != stamp), None)
