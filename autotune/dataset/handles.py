"""Files and connections that workers would share."""

import contextlib
import functools
import io
import os
import socket
import stat
import sys
from collections.abc import Iterable, Iterator
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any

from autotune.dataset.contents import walk
from autotune.dataset.fetching import Fetching

_MOST_FILES_REMEMBERED = 64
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


@contextlib.contextmanager
def offsets_kept() -> Iterator[None]:
    """Around loading in forked workers, which move a shared position behind the back of this process's buffer."""
    offsets = read_offsets()
    try:
        yield
    finally:
        restore_offsets(offsets)


@contextlib.contextmanager
def file_objects_rewound(fetching: Fetching) -> Iterator[None]:
    """Around loading in this process, where a buffer would read the wrong bytes if only its descriptor went back."""
    positions = []
    for _, value in walk(fetching):
        with contextlib.suppress(OSError, ValueError):
            if isinstance(value, io.IOBase) and value.seekable() and not value.writable():
                positions.append((value, value.tell()))
    try:
        yield
    finally:
        for file, position in positions:
            with contextlib.suppress(OSError, ValueError):
                file.seek(position)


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
        if not _succeeds(value.info):
            return None
        return "LMDB environment"
    if isinstance(value, socket.socket):
        if value.fileno() >= 0:
            return "socket"
        return None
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


def unshare_files(*, also_writable: bool) -> None:
    """In a forked worker: reopen each readable file, for a position of its own and no share in a lock. Linux only."""
    if sys.platform != "linux":
        return
    import fcntl

    for descriptor, (_, position) in read_offsets().items():
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            # A file without a name is shared memory.
            if flags & os.O_ACCMODE == os.O_RDONLY or (also_writable and os.fstat(descriptor).st_nlink):
                own = os.open(f"/proc/self/fd/{descriptor}", flags & ~(os.O_NOFOLLOW | os.O_ACCMODE))
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)


def foreign_pipes(fetching: Fetching) -> list[int]:
    """Those that the trainer writes to, and loading has no use for. A reader waits until every copy is closed."""
    if sys.platform == "win32":
        return []
    import fcntl

    used = {getattr(resource_tracker._resource_tracker, "_fd", None)}
    used |= {vars(value)["_handle"] for _, value in walk(fetching) if type(value) is Connection}
    pipes = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if stat.S_ISFIFO(status.st_mode) and flags & os.O_ACCMODE == os.O_WRONLY:
                pipes[descriptor] = status.st_ino
    printing = {pipes.get(1), pipes.get(2)}
    return [descriptor for descriptor, inode in pipes.items() if descriptor not in used and inode not in printing]


def let_go_of_the_trainers(pipes: list[int], own_socket: int) -> None:
    """In a forked worker. A library must connect anew or fail, rather than talk over the trainer's connection."""
    dead, peer = socket.socketpair()
    peer.close()
    with dead:
        for descriptor in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, own_socket, dead.fileno()}:
            with contextlib.suppress(OSError):
                if descriptor in pipes or stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    os.dup2(dead.fileno(), descriptor, inheritable=False)


class RewrittenFiles:
    """In a worker: files that loading writes from the start more than once, which workers would write at once."""

    def __init__(self) -> None:
        self.found: str | None = None
        self.written: set[str] = set()
        sys.addaudithook(self._notice)

    def _notice(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & os.O_TRUNC and not isinstance(arguments[0], int):
            path = os.fsdecode(arguments[0])
            if path in self.written and str(os.getpid()) not in path and path != os.devnull:
                self.found = f"the file {path}"
            if len(self.written) < _MOST_FILES_REMEMBERED:
                self.written = self.written | {path}
            else:
                self.written = {path}


rewritten_files = functools.cache(RewrittenFiles)


def files_behind(values: Iterable[Any]) -> set[str]:
    """The paths of the memory maps, open files and databases among them."""
    paths: list[Any] = []
    for value in values:
        kind = _connection_kind(value) or ""
        with contextlib.suppress(Exception):  # each library has its own error for a closed handle
            if type(value).__name__ == "memmap":
                paths.append(value.filename)
            elif isinstance(value, io.IOBase) and value.readable():
                paths.append(getattr(value, "name", None))
            elif kind.startswith("HDF5"):
                paths.append(getattr(value, "file", value).filename)
            elif kind.startswith("LMDB"):
                paths += [value.path(), os.path.join(value.path(), "data.mdb")]
            elif kind.startswith("SQLite"):
                files = [row[2] for row in getattr(value, "connection", value).execute("pragma database_list")]
                paths += [file + ending for file in files if file for ending in ("", "-wal")]
    return {os.fspath(path) for path in paths if isinstance(path, str | os.PathLike)}
