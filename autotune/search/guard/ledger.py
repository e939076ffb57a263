"""The journal's records: what each touched path was before the launch.

A record is one file, published before the change it describes and never replaced. So the first process to
touch a path wins, ranks need no lock, and a kill at any moment leaves only whole records.
"""

import contextlib
import hashlib
import json
import os
import stat
import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Kind = Literal["new file", "new folder", "temporary", "backed up", "appended"]


class Record(NamedTuple):
    path: str
    kind: Kind
    backup: str = ""
    size_bytes: int = 0
    mode: int = 0
    mtime_ns: int = 0
    inode: int = 0

    @property
    def existed(self) -> bool:
        return self.kind in ("backed up", "appended")


class Ledger:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._training_marker = os.path.join(folder, "training")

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

    def note_new(self, path: str, kind: Kind) -> None:
        _remove(self._file_of(path, ".removed"))
        if self.find(path) is None:
            self._publish(Record(path, kind))

    def note_removal(self, path: str, status: os.stat_result) -> None:
        """The launch is removing a file of its own: a different one that appears there is someone else's."""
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

    def note_existing(self, path: str, status: os.stat_result, content: bytes | None) -> None:
        """Back `content` up; without it, only the length is kept, which is enough to undo appends."""
        backup = ""
        if content is not None:
            backup = self._unique(os.path.basename(path)[-40:] + ".backup")
            with open(backup, "xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        kind: Kind = "backed up" if backup else "appended"
        mode = stat.S_IMODE(status.st_mode)
        self._publish(Record(path, kind, backup, status.st_size, mode, status.st_mtime_ns, status.st_ino))

    def forget(self, record: Record) -> None:
        for file in filter(None, (self._file_of(record.path), self._file_of(record.path, ".removed"), record.backup)):
            _remove(file)

    def _publish(self, record: Record) -> None:
        draft, final = self._unique("draft"), self._file_of(record.path)
        with open(draft, "x", encoding="ascii") as file:
            json.dump(record._asdict(), file)
            if record.existed:
                file.flush()
                os.fsync(file.fileno())
        try:
            os.link(draft, final)
        except OSError:  # another process was first, or the file system has no hard links
            if not os.path.exists(final):
                os.rename(draft, final)
        _remove(draft)

    def _file_of(self, path: str, suffix: str = ".record") -> str:
        return os.path.join(self.folder, hashlib.sha256(os.fsencode(os.path.normcase(path))).hexdigest()[:32] + suffix)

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
