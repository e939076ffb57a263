"""The supervisor's side of the guard: undoing a launch, and telling of what a killed search left."""

import contextlib
import os
import shutil
import stat
import sys
import tempfile
import time
from pathlib import Path

import filelock

from autotune.errors import AutotuneError
from autotune.search.guard.ledger import Ledger, Record
from autotune.state import state_folder

_LISTED_AT_MOST = 5
_IDLE_JOURNAL_SECONDS = 86_400  # locks do not always cross a shared home folder, so a young journal may be in use
# The system drops a lock when its holder dies, which tells a killed search from a running one.
_held_locks: dict[Path, filelock.BaseFileLock] = {}


class Journal:
    def __init__(self, journal_dir: Path) -> None:
        self._folder = journal_dir
        self._ledger = Ledger(os.path.realpath(journal_dir))

    def restore(self) -> list[str]:
        """Undo a launch whose processes are all dead. Returns a sentence for each thing that could not be undone."""
        problems = []
        # Longest first, so that a folder is emptied before its turn.
        for record in sorted(self._ledger.records(), key=lambda record: (-len(record.path), record.path)):
            try:
                self._undo(record)
            except OSError as error:
                problems.append(_describe_failure(record, error))
                if record.backup:
                    continue
            self._ledger.forget(record)
        self._ledger.set_training(False)
        return problems

    def discard(self) -> None:
        """Remove the journal, unless it holds the only copy of something."""
        if lock := _held_locks.pop(self._folder, None):
            lock.release()
        if not any(record.existed for record in self._ledger.records()):
            shutil.rmtree(self._folder, ignore_errors=True)

    def _undo(self, record: Record) -> None:
        path = record.path
        if record.existed:
            _put_back(record)
        elif not os.path.lexists(path):
            return
        elif os.path.isdir(path) and not os.path.islink(path):
            if record.kind == "temporary":
                shutil.rmtree(path)
            elif record.kind == "new folder":
                os.rmdir(path)
        elif record.kind != "new folder" and not self._ledger.was_replaced_by_another(path, os.lstat(path)):
            if sys.platform == "win32":
                os.chmod(path, stat.S_IWRITE)  # Windows refuses to delete a read-only file
            os.unlink(path)


def _put_back(record: Record) -> None:
    path = Path(record.path)
    same_file = os.path.lexists(path) and path.lstat().st_ino == record.inode and not path.is_symlink()
    if not record.backup:
        if not same_file or path.stat().st_size < record.size_bytes:
            raise OSError("it was shortened or replaced, and was too large to back up")
        os.truncate(path, record.size_bytes)
    elif not (same_file and _is_unchanged(record)):
        content = Path(record.backup).read_bytes()
        if not same_file:
            path.unlink(missing_ok=True)
        elif not os.access(path, os.W_OK):
            path.chmod(record.mode | stat.S_IWRITE)
        path.write_bytes(content)  # in place, which keeps the owner and any hard links
    if stat.S_IMODE(path.stat().st_mode) != record.mode:
        path.chmod(record.mode)
    # Only its owner may date a file, and the bytes of a shared log are back either way.
    with contextlib.suppress(PermissionError):
        os.utime(path, ns=(path.stat().st_atime_ns, record.mtime_ns))


def _is_unchanged(record: Record) -> bool:
    try:
        if os.path.getsize(record.path) != record.size_bytes:
            return False
        return not record.backup or Path(record.path).read_bytes() == Path(record.backup).read_bytes()
    except OSError:
        return False


def _describe_failure(record: Record, error: OSError) -> str:
    reason = error.strerror or error
    if record.backup:
        return f"Could not restore {record.path}: {reason}. Its earlier content is in {record.backup}."
    if record.existed:
        return f"Could not undo what the search appended to {record.path}: {reason}."
    if record.kind == "new folder":
        with contextlib.suppress(OSError):
            if names := sorted(os.listdir(record.path)):
                return (
                    f"Kept the new folder {record.path}: it holds {names[0]}, which the script was not seen to write."
                )
    return f"Could not remove {record.path}, which the search created: {reason}."


def new_journal_dir() -> Path:
    """A private folder that outlives a crash and a reboot. It counts as in use until discarded or this process ends."""
    root = state_folder() / "journals"
    try:
        root.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=root))
    except OSError as error:
        raise AutotuneError(
            f"Cannot keep backups in {root}: {error.strerror or error}. Set XDG_STATE_HOME to a writable folder."
        ) from None
    if lock := _try_lock(folder):
        _held_locks[folder] = lock
    return folder


def leftover_journals() -> list[str]:
    """One sentence a killed search that left changes. Nothing is restored: the files may hold newer work."""
    sentences = []
    for folder in sorted(state_folder().glob("journals/*")):
        with contextlib.suppress(OSError):
            idle_seconds = time.time() - folder.stat().st_mtime  # read first: taking the lock may renew it
            if folder in _held_locks or not folder.is_dir() or not (lock := _try_lock(folder)):
                continue
            lock.release()
            records = sorted(Ledger(str(folder)).records(), key=lambda record: (not record.existed, record.path))
            if steps := list(filter(None, map(_step_to_undo, records))):
                sentences.append(_describe_leftover(folder, steps))
            elif idle_seconds > _IDLE_JOURNAL_SECONDS:
                shutil.rmtree(folder)
    return sentences


def _step_to_undo(record: Record) -> str | None:
    if not record.existed:
        return f"delete {record.path}" if record.kind != "temporary" and os.path.lexists(record.path) else None
    if _is_unchanged(record):
        return None
    if record.backup:
        return f"copy {record.backup} over {record.path}"
    return f"cut {record.path} to its first {record.size_bytes} bytes"


def _describe_leftover(folder: Path, steps: list[str]) -> str:
    listed = "; ".join(steps[:_LISTED_AT_MOST])
    if len(steps) > _LISTED_AT_MOST:
        (folder / "steps.txt").write_text("\n".join(steps) + "\n", encoding="utf-8", errors="backslashreplace")
        listed += f"; and {len(steps) - _LISTED_AT_MOST} more steps in {folder / 'steps.txt'}"
    return (
        f"An earlier search ended before it could put your files back. Where they hold no newer work: {listed}. "
        f"Then delete {folder}."
    )


def _try_lock(folder: Path) -> filelock.BaseFileLock | None:
    """None if a running search holds it."""
    lock = filelock.FileLock(folder / "lock", thread_local=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        return None
    except (OSError, NotImplementedError):  # no locks there: better a needless notice than a forgotten backup
        pass
    return lock
