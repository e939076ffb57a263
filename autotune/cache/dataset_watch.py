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
_SECONDS_BETWEEN_FORKS = 0.01  # too short for workers to run an epoch and end
_SECONDS_AFTER_LOADS = 1.0  # for whole looks, in one process. The first is made whatever it takes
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
        self._has_loaded = self._has_seen_whole_load = False
        self._looked_at = self._seconds_after_loads = 0.0
        self._slow_look_at = -math.inf  # when a slow, whole look ended, if nothing has been loaded or served since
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
        if not self._looks or self._pid != os.getpid() or self._is_over():
            return
        began = time.perf_counter()
        if wholly and self._has_just_looked:  # as when one fork follows another
            return
        if writes := self._writes(wholly=wholly):
            self._on_change(Finding("cache_outdated", what=writes[0].path))
        if wholly and self._looked_at - began > _QUICK_SECONDS:
            self._slow_look_at = self._looked_at

    @property
    def _has_just_looked(self) -> bool:
        return time.perf_counter() - self._slow_look_at < _SECONDS_BETWEEN_FORKS

    def note_use(self) -> None:
        """The training loop is about to get samples, and may then change the dataset."""
        self._slow_look_at = -math.inf

    def may_repeat_the_load(self) -> bool:
        """Return whether a whole look shows that the last load wrote nothing. A glance can miss a large array."""
        first_uses = self.first_uses
        if not self._has_seen_whole_load:
            self._look_after_a_load([], wholly=True, is_alone=False)
        return self._has_seen_whole_load and self.first_uses == first_uses and not self._is_over()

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
                    self._look_after_a_load(stamps, wholly=wholly, is_alone=is_alone)

    def _look_after_a_load(self, stamps: Stamps, *, wholly: bool, is_alone: bool) -> None:
        began = time.perf_counter()
        self._has_seen_whole_load = wholly and self._seconds_after_loads < _SECONDS_AFTER_LOADS
        self._judge(self._writes(wholly=self._has_seen_whole_load), stamps, is_alone=is_alone)
        self._has_loaded = True
        if self._has_seen_whole_load:
            self._seconds_after_loads += time.perf_counter() - began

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
        seconds = math.inf if wholly else _SHARE_OF_TIME * (time.perf_counter() - self._looked_at)
        writes = [write for snapshot in self._snapshots for write in snapshot.writes(seconds)]
        self._looked_at = time.perf_counter()
        return writes


def _fills_a_gap(write: Write) -> bool:
    """Whether it gives a first value to an attribute or a key. Adding to a list is a record of the load."""
    is_named = write.holder is not None and not isinstance(write.holder, list | deque)
    return is_named and (write.old is None or write.old is MISSING)


def _look_before_forking() -> None:
    for watch in list(_watches):
        watch.look(wholly=True)
        watch._filled_memos()


def _leave_out_the_fork() -> None:
    """A large process forks slowly, and none of the user's code runs meanwhile."""
    for watch in list(_watches):
        if math.isfinite(watch._slow_look_at):
            watch._slow_look_at = time.perf_counter()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_look_before_forking, after_in_parent=_leave_out_the_fork)
