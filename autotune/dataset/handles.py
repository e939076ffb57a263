"""Files and connections that workers would share."""

import contextlib
import io
import os
import socket
import stat
import sys
from typing import Any

from autotune.dataset.contents import walk
from autotune.dataset.fetching import Fetching

Offsets = dict[int, tuple[str, int]]

# Their makers say that these must not be used across a fork, whatever a short test shows.
_NOT_FOR_FORKS = {
    ("h5py", "File"): "HDF5 file",
    ("h5py", "Group"): "HDF5 group",
    ("h5py", "Dataset"): "HDF5 dataset",
    ("tables", "File"): "HDF5 file",
    ("sqlite3", "Connection"): "SQLite connection",
    ("sqlite3", "Cursor"): "SQLite cursor",
}


def read_offsets() -> Offsets:
    """The path and position of each file that this process has open for reading, by descriptor."""
    offsets: Offsets = {}
    if sys.platform == "win32":  # no fork, so nothing is shared
        return offsets
    import fcntl

    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            is_log = descriptor <= 2 or flags & os.O_ACCMODE == os.O_WRONLY or flags & os.O_APPEND
            if stat.S_ISREG(status.st_mode) and not is_log:
                offsets[descriptor] = _name_of(descriptor, status), os.lseek(descriptor, 0, os.SEEK_CUR)
    return offsets


def _name_of(descriptor: int, status: os.stat_result) -> str:
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return f"the file with inode {status.st_ino}"


def moved_since(before: Offsets) -> Offsets:
    now = read_offsets()
    return {key: old for key, old in before.items() if key in now and now[key][0] == old[0] and now[key] != old}


def restore_offsets(offsets: Offsets) -> None:
    if sys.platform == "win32" or not offsets:
        return
    import fcntl

    for descriptor, (_, position) in moved_since(offsets).items():
        # Rewinding a file that is being written would make the next write destroy the last.
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            os.lseek(descriptor, position, os.SEEK_SET)


def connections(fetching: Fetching) -> dict[int, tuple[str, Any]]:
    """By id: a description of each open connection that the dataset holds, and the connection."""
    found = {}
    for path, value in walk(fetching):
        if kind := _connection_kind(value):
            found[id(value)] = f"{kind} in {path}", value
    return found


def _connection_kind(value: Any) -> str | None:
    kind = type(value)
    if kind.__name__ == "Environment" and hasattr(kind, "readers"):
        return "LMDB environment" if _succeeds(value.info) else None
    if isinstance(value, socket.socket):
        return "socket" if value.fileno() >= 0 else None
    name = _NOT_FOR_FORKS.get((kind.__module__.partition(".")[0], kind.__name__))
    return name if name and value else None  # h5py's objects are false once closed


def _succeeds(call: Any) -> bool:
    try:
        call()
    except Exception:  # each library has its own error for a closed handle
        return False
    return True


def bound_to_another_thread(fetching: Fetching) -> str | None:
    for description, value in connections(fetching).values():
        if type(value).__module__ == "sqlite3" and not _succeeds(getattr(value, "connection", value).cursor):
            return description
    return None


def open_files(fetching: Fetching) -> dict[int, str]:
    """By descriptor, where the dataset keeps each of its open files."""
    found: dict[int, str] = {}
    for path, value in walk(fetching):
        if isinstance(value, io.IOBase):
            with contextlib.suppress(OSError, ValueError):
                if value.readable():
                    found.setdefault(value.fileno(), path)
    return found


def unshare_files() -> None:
    """In a forked worker: give each file that is open for reading a position of its own. Linux only."""
    if sys.platform != "linux":
        return
    import fcntl

    for descriptor, (_, position) in read_offsets().items():
        with contextlib.suppress(OSError):
            if (flags := fcntl.fcntl(descriptor, fcntl.F_GETFL)) & os.O_ACCMODE == os.O_RDONLY:
                own = os.open(f"/proc/self/fd/{descriptor}", flags & ~os.O_NOFOLLOW)
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)
