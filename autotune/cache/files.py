"""The files that cached values were made from, and whether they are still the same."""

import contextlib
import functools
import hashlib
import io
import linecache
import os
import pathlib
import re
import stat
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import torch

from autotune.patches import surround
from autotune.stamps import TICK_SECONDS, Stamp, is_settled, stamp_of

# By then the kernel has written a mapped page back, so that the next write to it changes the file's time again.
_WRITE_BACK_SECONDS = 120
READING_EVENTS = frozenset(("open", "os.listdir", "os.scandir", "sqlite3.connect"))

Stamps = list[tuple[str, Stamp | None]]


class _Recording(threading.local):
    """Where this thread's reads are noted, while they are."""

    stamps: Stamps | None = None


_recording = _Recording()
_open_recordings: dict[int, Stamps] = {}  # of all threads
_stat = os.stat
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_recordings.clear)


@contextlib.contextmanager
def files_read() -> Iterator[Stamps]:
    """Yield the files and folders that loading opens, lists or asks about through Python, as they were then."""
    _listen()
    stamps: Stamps = []
    outer, _recording.stamps = _recording.stamps, stamps
    _open_recordings[id(stamps)] = stamps
    try:
        yield stamps
    finally:
        _open_recordings.pop(id(stamps), None)
        _recording.stamps = outer
        note_stamps(stamps)


def _recordings() -> list[Stamps]:
    """Return those that this thread reads for. A library's pool, as Zarr's, may be serving any."""
    if _recording.stamps is not None:
        return [_recording.stamps]
    if not _open_recordings or threading.get_ident() == threading.main_thread().ident:
        return []
    return list(_open_recordings.values())


@functools.cache
def _listen() -> None:
    open_recordings, stat_of = _open_recordings, _stat  # what is patched in outlives this module's globals

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if not open_recordings or event not in READING_EVENTS or not _recordings():
            return
        if event == "sqlite3.connect":
            database = unquote(re.sub(r"^file:|\?.*", "", os.fsdecode(arguments[0])))
            note_read(database)
            note_read(f"{database}-wal")
        elif event == "open":
            if not arguments[2] & (os.O_WRONLY | os.O_RDWR):
                note_read(arguments[0])
        elif not sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):
            note_read(arguments[0] or os.curdir)

    def noting_stat(*arguments: Any, **options: Any) -> os.stat_result:
        if open_recordings and arguments:
            note_read(arguments[0])
        return stat_of(*arguments, **options)

    def noting_access(*arguments: Any, **options: Any) -> bool:
        if open_recordings and arguments:
            note_read(arguments[0])
        return access(*arguments, **options)

    def noting_link(original: Any, path: Any, *arguments: Any, **options: Any) -> Any:
        target = original(path, *arguments, **options)
        if open_recordings:
            note_read(path)
        return target

    def noting_lines(original: Any, filename: Any, *arguments: Any, **options: Any) -> Any:
        lines = original(filename, *arguments, **options)
        if open_recordings:
            _note_remembered_lines(filename)
        return lines

    sys.addaudithook(on_event)
    readlink = os.readlink
    surround(os, "readlink", noting_link)
    surround(linecache, "getlines", noting_lines)
    access, os.access = os.access, noting_access
    # `os.path.exists` raises no event. shutil looks the function up in these sets.
    stand_ins = ((_stat, noting_stat), (access, noting_access), (readlink, os.readlink))
    for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        able.update(new for old, new in stand_ins if old in able)
    os.stat = noting_stat
    if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10's pathlib keeps its own reference
        accessor.stat = noting_stat


def _note_remembered_lines(filename: Any) -> None:
    """linecache opens a file once. Lines of an older version get a stamp that the file does not have."""
    entry: Any = linecache.cache.get(filename, ())
    if len(entry) != 4 or entry[3].endswith(".py"):
        return
    size, written, _, path = entry
    note_read(path)
    with contextlib.suppress(OSError):
        if (size, written) != ((status := _stat(path)).st_size, status.st_mtime):
            note_stamps([(os.path.abspath(path), None)])


def note_read(path: Any) -> None:
    if not (recordings := _recordings()) or not isinstance(path, str | bytes | os.PathLike):
        return
    name = os.path.abspath(os.fsdecode(path))
    if not name.startswith(("/proc/", "/sys/", "/dev/u")) and not name.endswith((".py", ".pyc")):
        for stamps in recordings:
            stamps.append((name, stamp_of(name)))


def is_file(path: str) -> bool:
    """Unlike `os.path.isfile`, this does not count as a read."""
    try:
        return stat.S_ISREG(_stat(path).st_mode)
    except (OSError, ValueError):
        return False


def announce_read(path: Any) -> None:
    """Tell whoever watches what loading reads. Neither native code nor a hit raises the event."""
    sys.audit("open", os.fspath(path), "r", os.O_RDONLY)


def note_stamps(stamps: Stamps) -> None:
    if _recording.stamps is not None:
        _recording.stamps += stamps


def identity(source: Any) -> Stamp | None:
    """Return the stamp of a path or of a plain open file, or None where it would not tell every change."""
    if type(source) is io.BufferedReader:
        source = source.raw
    if type(source) is io.FileIO and not source.closed:
        source = source.fileno()
    elif not isinstance(source, str | os.PathLike):
        return None
    if (stamp := stamp_of(source)) is None or not is_settled(stamp):
        return None
    _, inode, size, _, _ = stamp
    # Some mounts of remote storage number no files, and files that the kernel makes up have no size.
    return stamp if inode and size else None


def may_change_unseen(source: Any) -> bool:
    """Return whether it has only just been written, or this process or its parent has it mapped for writing."""
    if (stamp := identity(source)) is None:
        return True
    _, inode, _, _, changed_ns = stamp
    if sys.platform != "linux" or time.time() - changed_ns / 1e9 > _WRITE_BACK_SECONDS:
        return False
    return inode in _mapped_files.since(changed_ns)


class _MappedFiles:
    """The inodes that are mapped for writing.

    Reading the lists takes milliseconds, so they are kept. The first write through a newer map changes the file's time.
    """

    _read_at = 0.0
    _inodes: frozenset[int] = frozenset()

    def since(self, changed_ns: int) -> frozenset[int]:
        if self._read_at <= changed_ns + TICK_SECONDS * 1e9:
            self._read_at, maps = time.time_ns(), b""
            for pid in (os.getpid(), os.getppid()):
                with contextlib.suppress(OSError):
                    maps += Path(f"/proc/{pid}/maps").read_bytes()
            self._inodes = frozenset(map(int, re.findall(rb" .w.s \w+ \S+ (\d+) ", maps)))
        return self._inodes


_mapped_files = _MappedFiles()


def changed_file(stamps: Stamps) -> str | None:
    return next((path for path, stamp in stamps if stamp_of(path) != stamp), None)


@functools.cache
def installation() -> bytes:
    """Return a checksum of the versions of all that is installed, and of the instructions that torch uses here."""
    names = {sys.version, torch.__version__, torch.backends.cpu.get_cpu_capability()}
    for folder in (*sys.path, os.path.join(sys.prefix, "conda-meta")):
        with contextlib.suppress(OSError):
            endings = ".json" if folder.endswith("conda-meta") else (".dist-info", ".egg-info")
            names.update(name for name in os.listdir(folder) if name.endswith(endings))
    return hashlib.blake2b(ascii(sorted(names)).encode()).digest()
