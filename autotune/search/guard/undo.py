"""Undoing one record. What a path holds is set aside first, since somebody else may have written there too."""

import contextlib
import filecmp
import glob
import os
import shutil
import stat
from pathlib import Path

from autotune.search.guard.ledger import LARGEST_COPY_BYTES
from autotune.search.guard.places import is_folder
from autotune.search.guard.records import Record

# Files that a launch itself created are deleted outright beyond this: a dataset cache must not fill the home folder.
_MOST_NEW_FILES, _MOST_NEW_BYTES = 2000, 256_000_000


class Attic:
    """Where displaced versions are kept, under their own paths."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._new_files = self._new_bytes = 0

    def keep(self, path: str, *, content: str | None = None, start: int = 0) -> Path:
        """Copy `content`, by default the file itself, from byte `start`."""
        place = self._place_for(path)
        with open(content or path, "rb") as source, place.open("xb") as copy:
            source.seek(start)
            shutil.copyfileobj(source, copy)
        return place

    def take(self, path: str, *, content: str | None = None) -> Path:
        place = self._place_for(path)
        shutil.move(content or path, place)
        return place

    def has_room_for_new(self, size_bytes: int) -> bool:
        if not 0 < size_bytes <= LARGEST_COPY_BYTES:
            return False
        self._new_files += 1
        self._new_bytes += size_bytes
        return self._new_files <= _MOST_NEW_FILES and self._new_bytes <= _MOST_NEW_BYTES

    def _place_for(self, path: str) -> Path:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        for version in range(1, 10**6):
            place = Path(self.folder, str(version), *Path(path).parts[1:])
            with contextlib.suppress(FileExistsError, NotADirectoryError):
                place.parent.mkdir(parents=True, exist_ok=True)
                if not os.path.lexists(place):
                    break
        return place


def is_as_recorded(record: Record) -> bool:
    path = record.path
    if not record.existed:
        return not os.path.lexists(path)
    try:
        status = os.lstat(path)
        if record.kind == "link":
            return os.readlink(path) == record.destination
        if record.kind == "folder":
            return stat.S_ISDIR(status.st_mode) and stat.S_IMODE(status.st_mode) == record.mode
        if not stat.S_ISREG(status.st_mode) or status.st_size != record.size_bytes:
            return False
        filecmp.clear_cache()  # it trusts sizes and times
        return not record.backup or filecmp.cmp(path, record.backup, shallow=False)
    except OSError:
        return False


def undo(record: Record, attic: Attic) -> None:
    """Put the path back as recorded, or raise OSError."""
    path = record.path
    if not is_as_recorded(record):
        if record.kind == "temporary" and is_folder(path):
            shutil.rmtree(path)
        elif record.existed:
            _put_back(record, attic)
        elif record.kind == "new file" and os.path.isfile(path) and attic.has_room_for_new(os.lstat(path).st_size):
            attic.take(path)
        else:
            _delete(path)
        if not is_as_recorded(record):
            raise OSError("it changed again at once")
    if record.kind in ("backed up", "appended"):
        status = os.stat(path)
        if stat.S_IMODE(status.st_mode) != record.mode:
            os.chmod(path, record.mode)
        if status.st_mtime_ns != record.mtime_ns:
            with contextlib.suppress(PermissionError):  # only its owner may date a shared log
                os.utime(path, ns=(status.st_atime_ns, record.mtime_ns))


def open_for_writing() -> set[str]:
    """Return the files that living processes are writing, where the system tells."""
    paths = set()
    for descriptor in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.lstat(descriptor).st_mode & stat.S_IWUSR:
                paths.add(os.readlink(descriptor))
    return paths


def _put_back(record: Record, attic: Attic) -> None:
    path = record.path
    is_file = os.path.isfile(path) and not os.path.islink(path)
    same_file = is_file and os.lstat(path).st_ino == record.inode
    if record.kind == "appended":
        if not same_file or os.path.getsize(path) < record.size_bytes:
            raise OSError("it was shortened or replaced, and was too large to back up")
        attic.keep(path, start=record.size_bytes)
        os.truncate(path, record.size_bytes)
        return
    if is_file and os.path.getsize(path):
        attic.keep(path)
    stays = (record.kind == "backed up" and same_file) or (record.kind == "folder" and is_folder(path))
    if os.path.lexists(path) and not stays:
        _delete(path)
    if record.kind == "link":
        os.symlink(record.destination, path)
    elif record.kind == "folder":
        os.makedirs(path, exist_ok=True)
        os.chmod(path, record.mode)
    else:
        if same_file and not os.access(path, os.W_OK):
            os.chmod(path, record.mode | stat.S_IWRITE)
        shutil.copyfile(record.backup, path)  # in place, which keeps the owner and any hard links


def _delete(path: str) -> None:
    if is_folder(path):
        os.rmdir(path)
        return
    if os.name == "nt":
        os.chmod(path, stat.S_IWRITE)  # Windows refuses to delete a read-only file
    os.unlink(path)
