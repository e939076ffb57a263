"""The journal's records: what each touched path was before the launch.

A record is one file, published before the change it describes, and its launch never replaces it. So the first process
to touch a path wins, ranks need no lock, and a kill at any moment leaves only whole records.
"""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from autotune.search.guard.places import Scope, temp_folders

Kind = Literal["new file", "new folder", "temporary", "backed up", "appended", "folder", "link"]
# Beside the journals. A search holds it alone while it undoes a launch, and shares it while it makes a backup.
UNDOING_LOCK = "undoing.lock"
_FORMAT = 1


class Record(NamedTuple):
    path: str
    kind: Kind
    backup: str = ""
    size_bytes: int = 0
    mode: int = 0
    mtime_ns: int = 0
    inode: int = 0
    destination: str = ""  # of a symbolic link
    made_ns: int = 0

    @property
    def existed(self) -> bool:
        return self.kind not in ("new file", "new folder", "temporary")


class Ledger:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._training_marker = os.path.join(folder, "training")
        self._loading_write_file = os.path.join(folder, "loading-write")
        self.bell = os.path.join(folder, "bell")

    @functools.cached_property
    def scope(self) -> Scope:
        try:
            with open(os.path.join(self.folder, "scope.json"), encoding="ascii") as file:
                return Scope(**json.load(file)["scope"])
        except FileNotFoundError:
            return Scope()

    def set_scope(self, scope: Scope) -> None:
        with open(os.path.join(self.folder, "scope.json"), "w", encoding="ascii") as file:
            json.dump({"format": _FORMAT, "scope": scope._asdict()}, file)

    @property
    def training(self) -> bool:
        """Kept on disk, so that spawned workers and other ranks know."""
        return os.path.exists(self._training_marker)

    def set_training(self, training: bool) -> None:
        if training:
            open(self._training_marker, "ab").close()
        else:
            _remove(self._training_marker)

    def find(self, path: str) -> Record | None:
        return _read(self._file_of(path))

    def records(self) -> list[Record]:
        names = os.listdir(self.folder) if os.path.isdir(self.folder) else []
        return list(
            filter(None, (_read(os.path.join(self.folder, name)) for name in names if name.endswith(".record")))
        )

    def note_new(self, path: str, kind: Kind, made_ns: int = 0) -> None:
        record = self.find(path)
        if not (record and record.existed) and self.was_removed(path):
            _remove(self._file_of(path, ".removed"))
        if record is None:
            self._publish(Record(path, kind, made_ns=made_ns or time.time_ns()))

    def is_temporary(self, path: str) -> bool:
        """Whether it is in something that `tempfile` made in the temp folder."""
        for folder in temp_folders():
            if path.startswith(folder + os.sep):
                record = self.find(os.path.join(folder, path[len(folder) + 1 :].split(os.sep)[0]))
                if record is not None and record.kind == "temporary":
                    return True
        return False

    def note_cache(self, path: str) -> None:
        """A library keeps its cache there, so its native code and its compilers may write there too."""
        if not self.is_cache(path):
            open(self._file_of(path, ".cache"), "ab").close()

    def is_cache(self, path: str) -> bool:
        return os.path.exists(self._file_of(path, ".cache"))

    def note_unseen(self, program: str) -> None:
        with open(self._file_of(program, ".unseen"), "w", encoding="utf-8") as file:
            file.write(program)

    def note_loading_write(self, path: str) -> None:
        with open(draft := self._unique("draft"), "wb") as file:
            file.write(os.fsencode(path))
        _patiently(os.replace, draft, self._loading_write_file)

    def loading_write(self) -> str | None:
        """One of the files, if a dataset kept writing while it loaded."""
        try:
            with _patiently(open, self._loading_write_file, "rb") as file:
                return os.fsdecode(file.read())
        except FileNotFoundError:
            return None

    def ask_for_late_records(self) -> None:
        """The witness holds this call until it has written them."""
        if self.scope.is_witnessed:
            with contextlib.suppress(OSError):
                os.utime(self.bell)

    def is_own_file(self, name: object) -> bool:
        """Each record takes several writes, which the hook and the witness must pass at a glance."""
        return isinstance(name, str) and name.rpartition(os.sep)[0] == self.folder

    def was_removed(self, path: str) -> bool:
        return os.path.exists(self._file_of(path, ".removed"))

    def note_removal(self, path: str, status: os.stat_result) -> None:
        """The launch is removing this file: a different one that appears there is someone else's."""
        if self.was_removed(path) and not self.was_replaced_by_another(path, status):
            return  # the hook and the witness both see a removal
        draft = self._unique("draft")
        with open(draft, "w", encoding="ascii") as file:
            file.write(_identity(status))
        _patiently(os.replace, draft, self._file_of(path, ".removed"))

    def was_replaced_by_another(self, path: str, status: os.stat_result) -> bool:
        try:
            with _patiently(open, self._file_of(path, ".removed")) as file:
                return bool(file.read() != _identity(status))
        except FileNotFoundError:
            return False

    def note_existing(self, path: str, kind: Kind) -> None:
        """Only "backed up" keeps the content. The length is enough to undo appends."""
        with self._between_undoings():
            made_ns, status, backup = time.time_ns(), os.lstat(path), ""
            if kind == "backed up":
                backup = self._unique(os.path.basename(path)[-40:] + ".backup")
                with open(path, "rb") as original, open(backup, "xb") as file:
                    shutil.copyfileobj(original, file)
                    file.flush()
                    os.fsync(file.fileno())
            size_bytes, mode = os.path.getsize(backup) if backup else status.st_size, stat.S_IMODE(status.st_mode)
            destination = os.readlink(path) if kind == "link" else ""
            self._publish(
                Record(path, kind, backup, size_bytes, mode, status.st_mtime_ns, status.st_ino, destination, made_ns)
            )

    def adopt(self, record: Record) -> None:
        """Take over another search's record in place of ours, which holds what that search had written."""
        backup = self._unique(os.path.basename(record.backup)[13:]) if record.backup else ""
        if backup:
            shutil.copyfile(record.backup, backup)
        ours, draft = self.find(record.path), self._draft(record._replace(backup=backup))
        _patiently(os.replace, draft, self._file_of(record.path))
        if ours and ours.backup:
            _remove(ours.backup)

    def forget(self, record: Record) -> None:
        for file in filter(None, (self._file_of(record.path), self._file_of(record.path, ".removed"), record.backup)):
            _remove(file)

    @contextlib.contextmanager
    def _between_undoings(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if sys.platform != "win32":
                import fcntl

                with contextlib.suppress(OSError):  # no search has undone anything yet, or there are no locks
                    lock = stack.enter_context(open(os.path.join(os.path.dirname(self.folder), UNDOING_LOCK), "rb"))
                    fcntl.flock(lock, fcntl.LOCK_SH)
                    stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # closing is not enough if a fork has it too
            yield

    def _draft(self, record: Record) -> str:
        draft = self._unique("draft")
        with open(draft, "x", encoding="ascii") as file:
            json.dump(record._asdict(), file)
            if record.existed:
                file.flush()
                os.fsync(file.fileno())
        return draft

    def _publish(self, record: Record) -> None:
        draft, final = self._draft(record), self._file_of(record.path)
        try:
            os.link(draft, final)
        except OSError:  # another process was first, or the file system has no hard links
            if not os.path.exists(final):
                os.rename(draft, final)
        _remove(draft)

    def _file_of(self, path: str, suffix: str = ".record") -> str:
        return self.folder + os.sep + hashlib.sha256(os.fsencode(os.path.normcase(path))).hexdigest()[:32] + suffix

    def _unique(self, label: str) -> str:
        return os.path.join(self.folder, f"{os.urandom(6).hex()}-{label}")


def _read(record_file: str) -> Record | None:
    try:
        with _patiently(open, record_file) as file:
            return Record(**json.load(file))
    except (FileNotFoundError, ValueError):  # a power cut can empty a record that was not synced
        return None


def _identity(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_mtime_ns}"


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        _patiently(os.unlink, path)


def _patiently(action: Callable[..., Any], *paths: str) -> Any:
    """Windows refuses a file for the moment in which another rank reads, links or removes it."""
    for _ in range(200 if os.name == "nt" else 0):
        try:
            return action(*paths)
        except PermissionError:
            time.sleep(0.01)
    return action(*paths)
