"""Judging the changes that only the kernel sees: those of shells, native code and a Python without the hook.

The hook has recorded whatever it let through, so what has no record is such a change. With no stack to read, a
compiler's scratch file looks like a save: all that can be undone goes on, and only the rest stops the launch.
"""

import contextlib
import os
import stat
import threading
from collections.abc import Callable

from autotune.search.guard import names
from autotune.search.guard.ledger import Kind, Ledger
from autotune.search.guard.places import Places, lineage, resolve, status_of
from autotune.search.guard.policy import LARGEST_COPY_BYTES, below
from autotune.search.guard.scratch import WitnessScratch
from autotune.seccomp import WRITING, Call

# A launch that needs more backups than this is rewriting a dataset.
_MOST_BACKUPS, _MOST_BACKUP_BYTES = 2000, 1_000_000_000


class _Stop(Exception):
    pass


class Witness:
    def __init__(self, ledger: Ledger, places: Places, on_stop: Callable[[str], None]) -> None:
        self._ledger = ledger
        self._places = places
        self._on_stop = on_stop
        self._backups = self._backup_bytes = 0
        self._scratch = WitnessScratch(ledger, lambda path: not self._is_free(path) and self._can_be_made(path))
        self._judging = threading.Lock()

    def may_go_on(self, call: Call) -> bool:
        is_bell = call.paths == [self._ledger.bell]
        if not is_bell and all(map(self._ledger.is_own_file, call.paths)):
            return True
        try:
            with self._judging:
                if is_bell:
                    self._scratch.record_all()
                elif not self._scratch.takes(call):
                    self._scratch.record_all()
                    self._judge(call)
        except _Stop as stop:
            self._on_stop(str(stop))
        except Exception as error:  # unanswered, every later write of the launch would hang
            self._on_stop(f"change {resolve(call.paths[-1])}, which could not be backed up ({error})")
        else:
            return True
        return False

    def finish(self) -> None:
        """Once the launch is dead."""
        with self._judging:
            self._scratch.record_all()

    def on_unreadable(self, thread: int) -> None:
        with contextlib.suppress(OSError), open(f"/proc/{thread}/comm") as name:
            self._ledger.note_unseen(name.read().strip())

    def _judge(self, call: Call) -> None:
        action, number = call.action, call.number
        follows = action in ("truncate", "chmod", "date") or (action == "open" and not number & os.O_NOFOLLOW)
        paths = [resolve(path, follow=follows) or os.devnull for path in call.paths]
        path = paths[-1]
        if action == "rename":
            self._rename(paths[0], path)
            return
        if action == "remove":
            self._remove(path, "delete")
            return
        status = status_of(path)
        if (status is None and action in ("date", "chmod")) or self._is_free(path):
            return
        if status is None:
            if action == "link":  # a write through the new name would reach the user's file
                self._protect(paths[0], "make a hard link to")
            if action == "mkdir":
                self._create(path, "new folder")
            elif action in ("truncate", "create", "link") or (action == "open" and number & os.O_CREAT):
                self._create(path, "new file")
        elif action == "chmod" and stat.S_IMODE(status.st_mode) != stat.S_IMODE(number):
            self._protect(path, "change the attributes of")
        elif not (stat.S_ISREG(status.st_mode) and os.access(path, os.W_OK)):
            return  # a device or a pipe, or the call is about to fail by itself
        elif action == "date":
            self._protect(path, "change the attributes of")
        elif action == "truncate" or (action == "open" and number & os.O_TRUNC and not number & os.O_EXCL):
            self._protect(path, "overwrite", destroys=True)
        elif action == "open" and number & WRITING and not number & os.O_EXCL:
            self._protect(path, "append to" if number & os.O_APPEND else "write to")

    def _create(self, path: str, kind: Kind) -> None:
        if self._can_be_made(path):
            self._ledger.note_new(path, kind)

    def _can_be_made(self, path: str) -> bool:
        return os.path.isdir(os.path.dirname(path)) and not self._places.leads_to_free(path)

    def _remove(self, path: str, verb: str) -> None:
        if self._is_free(path) or (status := status_of(path)) is None:
            return
        self._protect(path, verb, destroys=True)
        if not stat.S_ISDIR(status.st_mode):
            self._ledger.note_removal(path, status)

    def _rename(self, source: str, target: str) -> None:
        if source == target or not os.path.lexists(source):
            return
        moved = [source]
        if _is_folder(source) and not (self._is_free(source) and self._is_free(target)):
            if not self._is_free(source) and not self._is_own(source):
                raise _Stop(f"move {source}")
            moved += below(source)
        for path in moved:
            self._remove(path, "move")
            if not self._is_free(arrival := target + path[len(source) :]):
                self._remove(arrival, "overwrite")
                self._ledger.note_new(arrival, "new folder" if _is_folder(path) else "new file")

    def _protect(self, path: str, verb: str, *, destroys: bool = False) -> None:
        """Make sure that what is there can be put back."""
        if (status := status_of(path)) is None or self._is_free(path):
            return
        if verb == "append to" and self._ledger.scope.lets_add_to(path):
            return
        stop = _Stop(f"{verb} {path}")
        if record := self._ledger.find(path):
            is_anothers = not record.existed and self._ledger.was_replaced_by_another(path, status)
            if is_anothers or (record.kind == "appended" and verb != "append to"):
                raise stop
        elif stat.S_ISDIR(status.st_mode):
            self._ledger.note_existing(path, "folder")
        elif destroys and names.purpose_of_file(path) is names.Purpose.CHECKPOINT:
            raise stop  # it must be in its place even if autotune is killed
        elif stat.S_ISLNK(status.st_mode):
            self._ledger.note_existing(path, "link")
        elif stat.S_ISREG(status.st_mode):
            self._backups += 1
            has_room = self._backups <= _MOST_BACKUPS and self._backup_bytes < _MOST_BACKUP_BYTES
            if has_room and status.st_size <= LARGEST_COPY_BYTES:
                self._backup_bytes += status.st_size
                self._ledger.note_existing(path, "backed up")
            elif verb == "append to":
                self._ledger.note_existing(path, "appended")
            else:
                raise stop

    def _is_own(self, path: str) -> bool:
        record = self._ledger.find(path)
        return record is not None and not record.existed

    def _is_free(self, path: str) -> bool:
        if self._places.is_free(path):
            return True
        return self._ledger.is_temporary(path) or any(map(self._ledger.is_cache, lineage(path)))


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
