"""Noticing that a dataset's state has changed since its samples were kept."""

import contextlib
import ctypes
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import Sampler

from autotune.dataset.changes import Snapshot
from autotune.dataset.contents import Opaque
from autotune.findings.finding import Finding

# Reading some 10 GB of arrays. A dataset that holds more has little use for a second copy.
_MOST_SECONDS = 10.0
_SHARE_OF_TIME = 0.02
_QUICK_SECONDS = 0.05
# Workers may count in a shared value; the cache's spot checks cover those.
_NOT_FOLLOWED = (Sampler, ctypes._SimpleCData)

_watches: "weakref.WeakSet[DatasetWatch]" = weakref.WeakSet()


class DatasetWatch(Opaque):
    """Compares a dataset with its snapshot, in the process that made the cache, where the training loop runs.

    Workers get a copy of the dataset only by a fork or a pickle, and the whole of it is compared before either.
    """

    def __init__(
        self, dataset: Any, on_change: Callable[[Finding], None], is_over: Callable[[], bool], *, is_owner: bool
    ) -> None:
        self._roots = {"dataset": dataset}
        self._on_change = on_change
        self._is_over = is_over
        self._is_owner = is_owner
        self._pid = os.getpid()
        self._snapshot: Snapshot | None = None
        self._written_by_loading: set[str] = set()
        self._first_load = threading.Lock()
        self._has_loaded = False
        self._looked_at = 0.0
        self._whole_look_seconds = 0.0
        self._whole_look_at = 0.0
        _watches.add(self)

    @property
    def _is_active(self) -> bool:
        return self._is_owner and os.getpid() == self._pid and not self._is_over()

    def look(self, *, wholly: bool = False) -> None:
        """Compare all of the dataset, or as much as a small share of the time since the last look allows."""
        if not self._is_active:
            return
        began = time.perf_counter()
        # One fork follows another with no training between them.
        if self._whole_look_seconds >= max(_QUICK_SECONDS, began - self._whole_look_at):
            wholly = False
        if self._snapshot is None:
            self._snapshot = Snapshot(
                self._roots, _MOST_SECONDS, ignored=self._written_by_loading, closed=_NOT_FOLLOWED
            )
            if not self._snapshot.is_whole:
                self._on_change(Finding("cache_cannot_watch"))
        elif writes := self._snapshot.writes(math.inf if wholly else _SHARE_OF_TIME * (began - self._looked_at)):
            self._on_change(Finding("cache_outdated", what=writes[0].path))
        self._looked_at = time.perf_counter()
        if wholly:
            self._whole_look_seconds, self._whole_look_at = self._looked_at - began, self._looked_at

    def look_after_a_load(self) -> None:
        if self._has_loaded:
            self.look(wholly=True)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Take what the first load in this process writes, such as a new handle, for no change of the data."""
        if self._has_loaded or not self._is_active:
            self.look()
            yield
            return
        with self._first_load:
            self.look()
            try:
                yield
            finally:
                if self._snapshot and self._is_active and not self._has_loaded:
                    self._written_by_loading.update(write.path for write in self._snapshot.writes(math.inf))
                    self._has_loaded = True


def _look_before_forking() -> None:
    for watch in list(_watches):
        watch.look(wholly=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_look_before_forking)
