"""Which of a guess's calls on files may go on. The monitor runs this too, so it needs only the standard library."""

import contextlib
import errno
import os
import stat
import sys
from dataclasses import dataclass, field
from typing import Literal

from autotune.seccomp import WRITING, Call
from autotune.stamps import Stamp, is_settled, stamp_of

_NOT_DATA = ("/proc/", "/sys/", "/dev/null", "/dev/urandom", "/dev/random", "/dev/zero", "/dev/tty", "/etc/")
_MEMORY_DEVICES = 1  # Linux's number for /dev/null, /dev/urandom and their like
_CODE = (".py", ".pyc", ".so")
_UNNAMED_FILE = getattr(os, "O_TMPFILE", -1)
_LISTING = getattr(os, "O_DIRECTORY", 0)


@dataclass(frozen=True)
class Folder:
    """One that was not listed. What it holds may change, but a link on its path may not lead to another."""

    device: int
    inode: int


Seen = Stamp | Folder | Literal["just written"] | None  # of a path


@dataclass(frozen=True)
class Rules:
    """Where a guess may make files of its own, which it must have removed by the end of its batch."""

    temporary_folder: str  # only under names that it claims, as tempfile does
    scratch_folders: frozenset[str] = frozenset()  # in which loading was seen to do so, under ever new names


@dataclass
class Account:
    """What one batch did with files."""

    read: dict[str, Seen] = field(default_factory=dict)
    refused: str | None = None  # the first call that would have left a trace


def look_at(path: str, *, is_listed: bool) -> Seen:
    if not is_listed:
        with contextlib.suppress(OSError, ValueError):
            if stat.S_ISDIR((status := os.stat(path)).st_mode):
                return Folder(status.st_dev, status.st_ino)
    stamp = stamp_of(path)
    if stamp is None or is_settled(stamp):
        return stamp
    return "just written"


def has_changed(path: str, seen: Seen) -> bool:
    if isinstance(seen, Folder):
        return look_at(path, is_listed=False) != seen
    return stamp_of(path) != seen


def is_used_up_by_reading(status: os.stat_result) -> bool:
    """Whether it is a pipe, a device, or a queue of events that has no name."""
    if stat.S_ISCHR(status.st_mode):
        return sys.platform == "linux" and os.major(status.st_rdev) != _MEMORY_DEVICES
    return stat.S_ISFIFO(status.st_mode) or not stat.S_IFMT(status.st_mode)


def _takes_from_others(path: str) -> bool:
    try:
        return not path.startswith((*_NOT_DATA, "/dev/fd/", "/dev/std")) and is_used_up_by_reading(os.stat(path))
    except (OSError, ValueError):
        return False


class Judge:
    """One guesser's. It notes what is read, and refuses what would change a file that is not the guess's own."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.may_connect = False
        self.store_folders: tuple[str, ...] = ()  # that the cache has said it uses, each ending in a separator
        self._account = Account()
        self._made: dict[str, None] = {}

    def error_for(self, call: Call) -> int:
        """Return 0 to let it go on."""
        if call.action == "socket":
            if self.may_connect:
                return 0
            return self.refuse("opens a network connection")
        path = call.paths[-1]
        if all((one + os.sep).startswith(self.store_folders) for one in call.paths):  # neither data nor a trace
            return 0
        if call.action == "open" and not call.number & WRITING and _takes_from_others(path):
            return self.refuse(f"takes from {path}")
        if call.action == "stat" or (call.action == "open" and not call.number & WRITING):
            self._note_read(path, is_listed=call.action == "open" and bool(call.number & _LISTING))
            return 0
        if path == os.devnull or "/memfd:autotune" in path or self._is_own(call):
            return 0
        if "__pycache__" in path:
            return errno.EACCES
        return self._error_for_change(call, path)

    def _error_for_change(self, call: Call, path: str) -> int:
        exists = os.path.lexists(path)
        if (call.action == "mkdir" and exists) or (call.action in ("remove", "date", "chmod") and not exists):
            self._note_read(path, is_listed=False)
            if exists:
                return errno.EEXIST
            return errno.ENOENT
        if call.action == "open" and call.number & _UNNAMED_FILE == _UNNAMED_FILE:
            return 0
        if (
            call.action == "open"
            and exists
            and call.number & os.O_RDWR
            and not call.number & (os.O_TRUNC | os.O_APPEND)
        ):
            self._note_read(path, is_listed=False)
            return errno.EROFS  # a database then opens it for reading
        if not exists and call.action in ("open", "mkdir") and self._may_make(call, os.path.dirname(path)):
            self._made[path] = None
            return 0
        return self.refuse(f"{'removes' if call.action == 'remove' else 'writes to'} {path}")

    def _is_own(self, call: Call) -> bool:
        if not all(path in self._made or os.path.dirname(path) in self._made for path in call.paths):
            return False
        self._made |= dict.fromkeys(call.paths)
        return True

    def _may_make(self, call: Call, folder: str) -> bool:
        is_claimed = call.action == "mkdir" or bool(call.number & os.O_EXCL)
        return folder in self.rules.scratch_folders or (is_claimed and folder == self.rules.temporary_folder)

    def _note_read(self, path: str, *, is_listed: bool) -> None:
        read = self._account.read
        if path == "/dev/fd":  # the worker's own descriptors
            return
        if path.startswith(_NOT_DATA) or path.endswith(_CODE) or path in self._made or "__pycache__" in path:
            return
        is_listed &= path not in self.rules.scratch_folders
        if path not in read or (is_listed and isinstance(read[path], Folder)):
            read[path] = look_at(path, is_listed=is_listed)

    def refuse(self, what: str) -> int:
        self._account.refused = self._account.refused or what
        return errno.EPERM

    def end_batch(self) -> Account:
        """Also removes what the batch has left behind."""
        for path in reversed(self._made):
            self._account.read.pop(path, None)
            if os.path.lexists(path):
                self.refuse(f"writes to {path}")
                with contextlib.suppress(OSError):
                    if os.path.isdir(path):
                        os.rmdir(path)
                    else:
                        os.remove(path)
        account, self._account, self._made = self._account, Account(), {}
        return account
