"""Noticing that a dataset's state has changed since its samples were kept."""

import contextlib
import ctypes
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import Sampler, get_worker_info

from autotune.cache.files import Stamps, files_read
from autotune.cache.setup import Setup, checksums, memos_in, roots_of
from autotune.dataset.changes import Snapshot, Write
from autotune.dataset.contents import MISSING, Opaque
from autotune.dataset.handles import files_behind
from autotune.findings.finding import Finding

# Reading some 10 GB of arrays. A dataset that holds more has little use for a second copy.
_MOST_SECONDS = 10.0
_SHARE_OF_TIME = 0.02
_QUICK_SECONDS = 0.05
_MOST_FIRST_USES = 64  # each is compared on every look
_MOST_FIRST_FILES = 4
MOST_SHARED_FILES = 64  # that all samples depend on. Each is looked at for every hit

_watches: "weakref.WeakSet[DatasetWatch]" = weakref.WeakSet()


class DatasetWatch(Opaque):
    """Compares a dataset with its snapshot.

    The process that made the cache, where the training loop runs, compares all of it: also before a fork or a pickle,
    by which alone workers get a copy. Any other only glances at its copy, to see what it writes there itself,
    and what the loop writes to shared memory.
    """

    def __init__(
        self,
        dataset: Any,
        on_change: Callable[[Finding], None],
        is_over: Callable[[], bool],
        *,
        is_owner: bool,
        follows_shared_numbers: bool,
        setup: Setup | None,
    ) -> None:
        """A copy that was pickled comes with the `setup` of its original."""
        self.setup = setup or Setup()
        self.first_uses = 0  # loads that set something up, such as a handle
        self._roots = roots_of(dataset)
        self._on_change = on_change
        self._is_over = is_over
        self._owner = os.getpid() if is_owner else None
        self._looks = is_owner or setup is not None  # a search's trial does not
        self._closed: tuple[type, ...] = (Sampler,) if follows_shared_numbers else (Sampler, ctypes._SimpleCData)
        self._start_anew()
        if setup and not is_owner:  # as if it had been forked
            self._snapshots.append(Snapshot(self._roots, _QUICK_SECONDS, closed=self._closed))
            self._pid = 0
        _watches.add(self)

    def _start_anew(self) -> None:
        self._pid = os.getpid()
        self._snapshots: list[Snapshot] = []  # of the dataset, and of what each first use has added to it
        self._first_load = threading.Lock()
        self._has_loaded = False
        self._looked_at = self._whole_look_seconds = self._whole_look_at = 0.0
        self._memos = memos_in(self._roots)
        self._fillings: dict[str, int] = {}
        self._filled_memos()

    def arrive(self) -> bool:
        """Return whether it is new to this process. A worker then notes what `worker_init_fn` did to its copy."""
        if self._pid == os.getpid():
            return False
        if get_worker_info():
            writes = [write for snapshot in self._snapshots for write in snapshot.writes(_QUICK_SECONDS)]
            self.setup.by_init |= self._checksums(writes)
            if filled := self._filled_memos():  # from files that nobody saw it read
                self._on_change(Finding("cache_set_up_by_worker", what=filled[0]))
        self._start_anew()
        return True

    def memos_filled_since(self, by_loading: dict[str, int]) -> list[str]:
        return [name for name in self._memos if name in self.setup.by_loading and name not in by_loading]

    def _filled_memos(self) -> list[str]:
        """Return those that have been filled since it was last asked."""
        before, self._fillings = self._fillings, {name: one.cache_info().misses for name, one in self._memos.items()}
        return [name for name, misses in self._fillings.items() if misses != before.get(name)]

    def _checksums(self, writes: list[Write]) -> dict[str, int]:
        try:
            return checksums(writes, self._roots)
        except Exception:  # whatever looking into the user's objects raises
            self._on_change(Finding("cache_set_up_by_worker", what=writes[0].path))
            return {}

    def look(self, *, wholly: bool = False) -> None:
        """Compare all of the dataset, or as much as a small share of the time since the last look allows."""
        has_arrived = self._pid == os.getpid()
        if self._looks and has_arrived and not self._is_over() and (writes := self._writes(wholly=wholly)):
            self._on_change(Finding("cache_outdated", what=writes[0].path))

    @contextlib.contextmanager
    def loading(self, *, wholly: bool) -> Iterator[None]:
        """Around a real load. It may set something up, and any other write ends the keeping of samples."""
        with contextlib.nullcontext() if self._has_loaded else self._first_load:
            if not self._snapshots:
                self._add(self._roots)
            # Beside another thread, the training loop may be what writes.
            is_alone = not self._has_loaded or threading.current_thread() is threading.main_thread()
            with files_read() as stamps:
                try:
                    yield
                finally:
                    self._judge(self._writes(wholly=wholly), stamps, is_alone=is_alone)
                    self._has_loaded = True

    def _note_setup(self, by_loading: dict[str, int], stamps: Stamps) -> None:
        """Later loads use what this one has read, and will not read it again."""
        self.setup.by_loading = self.setup.by_loading | by_loading
        self.setup.stamps = list(dict.fromkeys(self.setup.stamps + stamps))
        if len(self.setup.stamps) > MOST_SHARED_FILES:
            self._on_change(Finding("cache_cannot_watch"))

    def _judge(self, writes: list[Write], stamps: Stamps, *, is_alone: bool) -> None:
        if filled := self._filled_memos():
            self._note_setup(dict.fromkeys(filled, 0), stamps)
        elif not self._has_loaded and len(set(stamps)) <= _MOST_FIRST_FILES:  # it may have put them out of sight
            self._note_setup({}, stamps)
        if not writes:
            return
        self.first_uses += 1
        added = {write.path: write.new for write in writes if write.new is not MISSING}
        # A handle comes with flags, such as the process that opened it.
        is_first_use = all(map(_fills_a_gap, writes)) or files_behind(added.values())
        if is_first_use and is_alone and self.first_uses <= _MOST_FIRST_USES:
            self._note_setup(self._checksums(writes), stamps)
            self._add(added)
        else:
            self._on_change(Finding("cache_written_by_loading", what=writes[0].path))

    def _add(self, roots: dict[str, Any]) -> None:
        seconds = _MOST_SECONDS if os.getpid() == self._owner else 0
        self._snapshots.append(snapshot := Snapshot(roots, seconds, closed=self._closed))
        self._looked_at = time.perf_counter()
        if seconds and not snapshot.is_whole:
            self._on_change(Finding("cache_cannot_watch"))

    def _writes(self, *, wholly: bool) -> list[Write]:
        if not self._snapshots:
            self._add(self._roots)
            return []
        began = time.perf_counter()
        # One fork follows another with no training between them.
        if self._whole_look_seconds >= max(_QUICK_SECONDS, began - self._whole_look_at):
            wholly = False
        seconds = math.inf if wholly else _SHARE_OF_TIME * (began - self._looked_at)
        writes = [write for snapshot in self._snapshots for write in snapshot.writes(seconds)]
        self._looked_at = time.perf_counter()
        if wholly:
            self._whole_look_seconds, self._whole_look_at = self._looked_at - began, self._looked_at
        return writes


def _fills_a_gap(write: Write) -> bool:
    """Whether it gives a first value to an attribute or a key. Adding to a list is a record of the load."""
    is_named = write.holder is not None and not isinstance(write.holder, list | deque)
    return is_named and (write.old is None or write.old is MISSING)


def _look_before_forking() -> None:
    for watch in list(_watches):
        watch.look(wholly=True)
        watch._filled_memos()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_look_before_forking)
