"""A short way for the files of a dataset that writes as it loads, since a trial times whatever guards them.

It holds only for names that were free, so nothing of the user's is at stake. The hook leaves those to the witness,
which records them late, and not at all if they are gone by then.
"""

import os
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from autotune.search.guard.ledger import Ledger
from autotune.search.guard.places import CACHING_CODE, LOADING_CODE, called_from, resolve, status_of

if TYPE_CHECKING:
    from autotune.seccomp import Call

# In one process. Fewer are an index or a lock file, made once.
_MANY_LOADING_WRITES = 16
# Enough for the files that all workers have in hand. A kill of the witness itself leaves this many unlisted.
_MOST_UNRECORDED = 64


class HookScratch:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._loading_writes = 0
        self._recent: deque[Any] = deque(maxlen=_MOST_UNRECORDED)

    def count_if_loading(self, path: str) -> None:
        if self._loading_writes < _MANY_LOADING_WRITES and called_from(LOADING_CODE):
            self._loading_writes += 1
            if self._loading_writes == _MANY_LOADING_WRITES:
                self._ledger.note_loading_write(path)

    def takes(self, event: str, arguments: tuple[Any, ...]) -> bool:
        if self._loading_writes < _MANY_LOADING_WRITES or not self._ledger.scope.is_witnessed:
            return False
        if event == "os.remove":
            return _name(arguments[0]) in self._recent
        if event == "os.rename":
            return _name(arguments[0]) in self._recent and self._takes_name(_name(arguments[1]))
        return event in ("open", "os.utime") and self._takes_name(_name(arguments[0]))

    def _takes_name(self, name: str) -> bool:
        if name in self._recent:
            return True
        if not name or os.path.lexists(name) or not called_from(LOADING_CODE) or called_from(*CACHING_CODE):
            return False
        self._recent.append(name)
        return True


def _name(file: Any) -> str:
    return "" if isinstance(file, int) else os.fsdecode(file)


class WitnessScratch:
    def __init__(self, ledger: Ledger, needs_record: Callable[[str], bool]) -> None:
        self._ledger, self._needs_record = ledger, needs_record
        self._is_on = False
        self._made_ns: dict[str, int] = {}
        self._removed: dict[str, os.stat_result] = {}

    def takes(self, call: "Call") -> bool:
        self._is_on = self._is_on or self._ledger.loading_write() is not None
        if not self._is_on or call.action not in ("open", "truncate", "date", "chmod", "remove", "rename"):
            return False
        paths = [resolve(name, follow=False) for name in call.paths]
        source, path = paths[0], paths[-1]
        if source is None or path is None:
            return False
        if call.action in ("remove", "rename"):
            is_move = call.action == "rename"
            if not self._holds(source) or (is_move and status_of(path)) or not (status := status_of(source)):
                return False
            self._removed[source] = status
            if is_move:
                self._add(path)
        elif status_of(path):
            return self._holds(path)
        elif call.action == "truncate" or (call.action == "open" and call.number & os.O_CREAT):
            self._add(path)
        return True

    def record_all(self) -> None:
        while self._made_ns:
            self._record_oldest()

    def _holds(self, path: str) -> bool:
        return path in self._made_ns and path not in self._removed

    def _add(self, path: str) -> None:
        self._removed.pop(path, None)
        self._made_ns.setdefault(path, time.time_ns())
        if len(self._made_ns) > _MOST_UNRECORDED:
            self._record_oldest()

    def _record_oldest(self) -> None:
        made_ns = self._made_ns.pop(path := next(iter(self._made_ns)))
        removed = self._removed.pop(path, None)
        # A call may still be under way, or have failed: only a removal that shows is taken for done.
        if (removed is None or os.path.lexists(path)) and self._needs_record(path):
            self._ledger.note_new(path, "new file", made_ns)
            if removed:
                self._ledger.note_removal(path, removed)
