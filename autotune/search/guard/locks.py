"""The locks by which searches that share a state folder know of each other."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from autotune.errors import AutotuneError
from autotune.search.guard.ledger import UNDOING_LOCK
from autotune.state import state_folder

_LOCK_PATIENCE_SECONDS = 60
# The system drops a lock when its holder dies, which tells a killed search from a running one.
_held_locks: dict[Path, filelock.BaseFileLock] = {}


def new_journal_dir() -> Path:
    """Make a private folder that outlives a reboot. It counts as in use until discarded or this process ends."""
    root = state_folder() / "journals"
    try:
        root.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=root))
    except OSError as error:
        raise AutotuneError(
            f"Cannot keep backups in {root}: {error.strerror or error}. Set XDG_STATE_HOME to a writable folder."
        ) from None
    with one_at_a_time(root):
        if lock := _try_lock(folder):
            _held_locks[folder] = lock
    return folder


def release(folder: Path) -> None:
    if lock := _held_locks.pop(folder, None):
        lock.release()


@contextlib.contextmanager
def one_at_a_time(journals: Path) -> Iterator[None]:
    """Keep other searches from undoing, and from asking whether a journal is in use, which takes its lock."""
    lock = filelock.FileLock(journals / UNDOING_LOCK, timeout=_LOCK_PATIENCE_SECONDS)
    with contextlib.suppress(OSError, NotImplementedError):  # files come back with or without it
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def is_in_use(folder: Path) -> bool:
    if folder in _held_locks:
        return True
    if not folder.is_dir():
        return False
    if lock := _try_lock(folder):
        lock.release()
    return lock is None


def _try_lock(folder: Path) -> filelock.BaseFileLock | None:
    """Return the journal's lock, or None if a running search holds it."""
    lock = filelock.FileLock(folder / "lock", thread_local=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        return None
    except (OSError, NotImplementedError):  # no locks there: better a needless notice than a forgotten backup
        pass
    return lock
