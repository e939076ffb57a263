"""A cheap record of new files under the kernel's watch, since a trial times whatever guards a dataset's writes.

A record file takes several calls, each held. So the witness alone keeps the new files, in memory and as a line of one
log. Their names were free, so nothing of the user's is at stake.
"""

import contextlib
import functools
import json
import os
import time
from collections import deque
from typing import BinaryIO

from autotune.search.guard.ledger import Ledger
from autotune.search.guard.places import is_loading
from autotune.search.guard.records import Kind, LateFile, identity

# Enough for the files that all workers have in hand.
_REMEMBERED = 64


class HookLedger(Ledger):
    """The ledger of a Python process that has a witness, to which it leaves the files that loading makes."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._left_to_witness: deque[str] = deque(maxlen=_REMEMBERED)

    def has_in_memory(self, path: str) -> bool:
        return path in self._left_to_witness

    def note_new(self, path: str, kind: Kind) -> None:
        if kind != "new file" or not is_loading():
            super().note_new(path, kind)
        elif path not in self._left_to_witness:
            self._left_to_witness.append(path)

    def note_removal(self, path: str, status: os.stat_result) -> None:
        if path not in self._left_to_witness:
            super().note_removal(path, status)

    def is_own(self, path: str, status: os.stat_result) -> bool:
        if path in self._left_to_witness:
            return True
        if self.find(path) is None:
            with contextlib.suppress(OSError):
                os.utime(self.bell + path)  # held until the witness has published what it knows of the path
        return super().is_own(path, status)


class WitnessLedger(Ledger):
    """The witness's ledger. A new file gets a record file only when a Python process asks about it."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._late: dict[str, LateFile] = {}
        self._removed: deque[str] = deque()

    def has_in_memory(self, path: str) -> bool:
        return path in self._late

    def answer_if_bell(self, name: str) -> None:
        if late := self._late.pop(name.removeprefix(self.bell), None):
            self.publish_late(late)

    def note_new(self, path: str, kind: Kind) -> None:
        late = self._late.get(path)
        if kind != "new file" or self.find(path) is not None:
            self._late.pop(path, None)
            super().note_new(path, kind)
        elif late is None or late.removed_as:
            self._log(LateFile(path, time.time_ns()))

    def note_removal(self, path: str, status: os.stat_result) -> None:
        if path not in self._late:
            super().note_removal(path, status)
            return
        self._log(self._late[path]._replace(removed_as=identity(status)))
        self._removed.append(path)
        # A removal may still be under way, or have failed: only an old one that shows is taken for done.
        if len(self._removed) > _REMEMBERED:
            self._forget_if_gone(self._removed.popleft())

    def is_own(self, path: str, status: os.stat_result) -> bool:
        if path in self._late and self._late[path].is_still(status):
            return True
        self._late.pop(path, None)
        return super().is_own(path, status)

    def _forget_if_gone(self, path: str) -> None:
        if path in self._late and self._late[path].removed_as and not os.path.lexists(path):
            del self._late[path]

    def _log(self, late: LateFile) -> None:
        self._log_file.write(json.dumps(late).encode() + b"\n")
        self._log_file.flush()
        self._late[late.path] = late

    @functools.cached_property
    def _log_file(self) -> BinaryIO:
        return open(self.late_log, "ab")
