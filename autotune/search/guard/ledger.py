"""The journal's records: what each touched path was before the launch.

A record is one file, published before the change it describes, and its launch never replaces it. So the first process
to touch a path wins, ranks need no lock, and a kill at any moment leaves only whole records. Only the new files
that the witness sees are lines of a log instead.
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
from collections.abc import Iterable, Iterator

from autotune.search.guard.places import Scope, lineage, status_of, temp_folders
from autotune.search.guard.records import Kind, LateFile, Record, identity, read_record, write_record
from autotune.search.mailbox import patiently

# Beside the journals. A search holds it alone while it undoes a launch, and shares it while it makes a backup.
UNDOING_LOCK = "undoing.lock"
LARGEST_COPY_BYTES = 64_000_000  # copied once a launch, in about the time of a slow step
_FORMAT = 1


class Ledger:
    """The records in one journal's folder, shared by all processes of a search."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._training_marker = os.path.join(folder, "training")
        self._loading_write_file = os.path.join(folder, "loading-write")
        self._caches = os.path.join(folder, "has-caches")
        self.late_log = os.path.join(folder, "new-files.jsonl")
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
        """Return whether training has begun. That is on disk, so that spawned workers and other ranks know."""
        return os.path.exists(self._training_marker)

    def set_training(self, training: bool) -> None:
        if training:
            open(self._training_marker, "ab").close()
        else:
            _remove(self._training_marker)

    def find(self, path: str) -> Record | None:
        return read_record(self._file_of(path))

    def records(self) -> list[Record]:
        """Return them all, those in the log of new files included."""
        if not os.path.isdir(self.folder):
            return []
        files = [os.path.join(self.folder, name) for name in os.listdir(self.folder) if name.endswith(".record")]
        published = {record.path: record for record in map(read_record, files) if record}
        late = [file.record() for file in self._late_files() if file.path not in published]
        return [*published.values(), *late]

    def _late_files(self) -> list[LateFile]:
        """Return those that are still there."""
        files: dict[str, LateFile] = {}
        with contextlib.suppress(FileNotFoundError, ValueError), open(self.late_log, "rb") as log:  # a kill cuts a line
            for line in log:
                late = LateFile(*json.loads(line))
                if (status := status_of(late.path)) and late.is_still(status):
                    files[late.path] = late
                else:
                    files.pop(late.path, None)
        return list(files.values())

    def publish_late(self, late: LateFile) -> None:
        if late.removed_as:
            self._replace(self._file_of(late.path, ".removed"), late.removed_as.encode())
        self._publish(late.record())

    def close_late_log(self, *, keeping: Iterable[Record]) -> None:
        """Remove the log once its launch is undone. The files that stay get record files."""
        with contextlib.suppress(OSError):  # later launches then take them for the user's
            for record in keeping:
                if self.find(record.path) is None:
                    self._publish(record)
        _remove(self.late_log)

    def has_in_memory(self, path: str) -> bool:
        """Return whether this process remembers it as a new file, which has no record file."""
        return False

    def is_own(self, path: str, status: os.stat_result) -> bool:
        """Return whether the launch made what is there."""
        record = self.find(path)
        return record is not None and not record.existed and not self.was_replaced_by_another(path, status)

    def note_new(self, path: str, kind: Kind) -> None:
        record = self.find(path)
        if not (record and record.existed) and self.was_removed(path):
            _remove(self._file_of(path, ".removed"))
        if record is None:
            self._publish(Record(path, kind, made_ns=time.time_ns()))

    def note_temporary(self, path: str) -> None:
        # No other process knows the name yet, so none can find half a record.
        write_record(self._file_of(path), Record(path, "temporary", made_ns=time.time_ns()))

    def is_temporary(self, path: str) -> bool:
        """Return whether it is in something that `tempfile` made in the temp folder."""
        for folder in temp_folders():
            if path.startswith(folder + os.sep):
                record = self.find(os.path.join(folder, path[len(folder) + 1 :].split(os.sep)[0]))
                if record is not None and record.kind == "temporary":
                    return True
        return False

    def note_cache(self, path: str) -> None:
        """Note that a library keeps its cache there, so that its native code and its compilers may write there too."""
        for marker in (self._caches, self._file_of(path, ".cache")):
            if not os.path.exists(marker):
                open(marker, "ab").close()

    def is_in_a_cache(self, path: str) -> bool:
        if not os.access(self._caches, os.F_OK):
            return False
        return any(os.path.exists(self._file_of(folder, ".cache")) for folder in lineage(path))

    def note_unseen(self, program: str) -> None:
        with open(self._file_of(program, ".unseen"), "w", encoding="utf-8") as file:
            file.write(program)

    def note_loading_write(self, path: str) -> None:
        self._replace(self._loading_write_file, os.fsencode(path))

    def loading_write(self) -> str | None:
        """Return one of the files, if a dataset kept writing while it loaded."""
        try:
            with patiently(open, self._loading_write_file, "rb") as file:
                return os.fsdecode(file.read())
        except FileNotFoundError:
            return None

    def is_own_file(self, name: object) -> bool:
        """Return whether it is the ledger's. The hook and the witness must pass its many writes at a glance."""
        return isinstance(name, str) and (name.rpartition(os.sep)[0] == self.folder or name.startswith(self.bell))

    def was_removed(self, path: str) -> bool:
        return os.access(self._file_of(path, ".removed"), os.F_OK)

    def note_removal(self, path: str, status: os.stat_result) -> None:
        """Note that the launch is removing this file: a different one that appears there is someone else's."""
        self._replace(self._file_of(path, ".removed"), identity(status).encode())

    def was_replaced_by_another(self, path: str, status: os.stat_result) -> bool:
        if not self.was_removed(path):
            return False
        try:
            with patiently(open, self._file_of(path, ".removed")) as file:
                return bool(file.read() != identity(status))
        except FileNotFoundError:
            return False

    def note_existing(self, path: str, kind: Kind) -> None:
        """Record what is there. Only "backed up" keeps the content: the length is enough to undo appends."""
        with self._between_undoings():
            made_ns, status = time.time_ns(), os.lstat(path)
            record = Record(
                path,
                kind,
                size_bytes=status.st_size,
                mode=stat.S_IMODE(status.st_mode),
                mtime_ns=status.st_mtime_ns,
                inode=status.st_ino,
                made_ns=made_ns,
            )
            if kind == "backed up":
                backup = self._copy(path)
                record = record._replace(backup=backup, size_bytes=os.path.getsize(backup))
            elif kind == "link":
                record = record._replace(destination=os.readlink(path))
            self._publish(record)

    def adopt(self, record: Record) -> None:
        """Take over another search's record in place of ours, which holds what that search had written."""
        if record.backup:
            record = record._replace(backup=self._copy(record.path, content=record.backup))
        ours = self.find(record.path)
        patiently(os.replace, self._draft(record), self._file_of(record.path))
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

    def _copy(self, path: str, *, content: str | None = None) -> str:
        """Back up `content`, by default the file itself, and return the backup's path."""
        backup = self._unique(os.path.basename(path)[-40:] + ".backup")
        with open(content or path, "rb") as original, open(backup, "xb") as file:
            shutil.copyfileobj(original, file)
            file.flush()
            os.fsync(file.fileno())
        return backup

    def _replace(self, file: str, content: bytes) -> None:
        with open(draft := self._unique("draft"), "wb") as opened:
            opened.write(content)
        patiently(os.replace, draft, file)

    def _draft(self, record: Record) -> str:
        draft = self._unique("draft")
        write_record(draft, record)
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


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        patiently(os.unlink, path)
