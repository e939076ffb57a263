"""Comparing the watched files before and after, and protecting them where the kernel does not show changes.

Nothing here can tell who made a change. So no version is ever dropped, and nothing new is removed.
"""

import collections
import contextlib
import filecmp
import itertools
import os
import shutil
import stat
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from autotune.search.guard import names
from autotune.search.guard.ledger import LARGEST_COPY_BYTES
from autotune.search.guard.places import Places, is_inside, status_of
from autotune.search.guard.undo import Attic
from autotune.units import count_of

# A folder with more entries is a dataset: its first ones are covered, and the rest cost nothing.
_MOST_IN_A_FOLDER, _MOST_ENTRIES = 2000, 20_000
_MOST_SECONDS, _MOST_COPIED_BYTES = 2.0, 256_000_000
_NOT_THE_WORK = {".git", ".hg", "node_modules", "site-packages"}


class _Kept(NamedTuple):
    """A watched file as it was before the launch."""

    status: os.stat_result
    spare: str  # a copy, a hard link, or "" for neither
    is_copy: bool


class Snapshot:
    """The watched files before a launch, with spares where the kernel does not show changes."""

    def __init__(self, folder: Path, places: Places) -> None:
        self._folder = folder
        self._places = places
        self._files: dict[str, _Kept] = {}
        self._listed: dict[str, set[str]] = {}  # the folders that were read to their end
        self._numbers = itertools.count()
        self.not_covered: list[str] = []

    def take(self, *, with_spares: bool) -> None:
        """Note the files as they are now. Spares of the last launch are used again."""
        if with_spares:
            self._folder.mkdir(exist_ok=True)
        earlier, self._files, self._listed, self.not_covered = self._files, {}, {}, []
        deadline, room = time.monotonic() + _MOST_SECONDS, _MOST_COPIED_BYTES
        for path, status in self._walk(deadline):
            if path in earlier and _signature(earlier[path].status) == _signature(status):
                kept = earlier.pop(path)
            elif not with_spares or time.monotonic() > deadline:
                kept = _Kept(status, "", False)
            else:
                kept = self._spare(path, status, copy=status.st_size <= min(room, LARGEST_COPY_BYTES))
            self._files[path] = kept
            if kept.is_copy:
                room -= status.st_size
        for kept in earlier.values():
            with contextlib.suppress(OSError):
                os.unlink(kept.spare)

    def changed(self) -> list[str]:
        """Return the files whose size or time differs. One that was put back may be a new inode."""
        now = {path: status_of(path) for path, kept in self._files.items() if stat.S_ISREG(kept.status.st_mode)}
        return [p for p, new in now.items() if not new or _signature(new)[1:] != _signature(self._files[p].status)[1:]]

    def put_back(self, attic: Attic, handled: Collection[str], *, is_alone: bool) -> tuple[int, list[str]]:
        """Return how many files were put back, and what to tell. `is_alone`: no other search had changed them."""
        restored, notes = 0, []
        for path, kept in list(self._files.items()):
            now = status_of(path)
            if path in handled or (now and _signature(now) == _signature(kept.status)):
                continue
            del self._files[path]
            try:
                was_put_back, note = self._settle(path, kept, now, attic, is_alone)
            except OSError as error:
                was_put_back, note = False, f"Could not restore {path}: {error.strerror or error}."
                if kept.spare:
                    with contextlib.suppress(OSError):
                        note += f" Its earlier content is in {attic.take(path, content=kept.spare)}."
            restored += was_put_back
            if note:
                notes.append(note)
        if new := [path for path in self._new_paths() if path not in handled and not self._places.is_free(path)]:
            what = new[0]
            if len(new) > 1:
                what += f" and {count_of(len(new) - 1, 'other path')}"
            notes.append(f"Kept the new {what}: the script or something else made that during the search.")
        return restored, notes

    def _settle(
        self, path: str, kept: _Kept, now: os.stat_result | None, attic: Attic, is_alone: bool
    ) -> tuple[bool, str]:
        if not kept.spare or (not kept.is_copy and _signature(os.lstat(kept.spare)) != _signature(kept.status)):
            happened = "changed" if now else "was deleted"
            return (
                False,
                f"Could not restore {path}: it {happened} during the search, and there was no room for a copy.",
            )
        if now is None:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.move(kept.spare, path)
            return True, f"Put back {path}, which the script or something else deleted during the search."
        is_file = stat.S_ISREG(now.st_mode)
        if is_file and stat.S_ISREG(kept.status.st_mode) and filecmp.cmp(path, kept.spare, shallow=False):
            os.unlink(kept.spare)
            return False, ""
        # People edit sources and configs meanwhile, and other jobs add to their logs.
        is_likely_theirs = names.purpose_of_file(path) is names.Purpose.TEXT or (is_file and _grew(path, kept))
        if is_likely_theirs or not is_alone or stat.S_ISDIR(now.st_mode):
            earlier = attic.take(path, content=kept.spare)
            return False, f"Kept {path} as it was changed during the search. Its earlier content is in {earlier}."
        later = attic.take(path)
        shutil.move(kept.spare, path)
        return True, f"Put back {path}, which changed during the search. If that was your work, it is in {later}."

    def _spare(self, path: str, status: os.stat_result, *, copy: bool) -> _Kept:
        spare = str(self._folder / f"{next(self._numbers)}-{os.path.basename(path)[-40:]}")
        try:
            if copy:
                shutil.copy2(path, spare, follow_symlinks=False)
            else:
                os.link(path, spare)  # survives a deletion or a replacement, but not a write in place
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(spare)
            return _Kept(status, "", False)
        return _Kept(status, spare, copy)

    def _walk(self, deadline: float) -> Iterator[tuple[str, os.stat_result]]:
        """Yield the files breadth first, so that a deep dataset cannot crowd out the files near the top."""
        queue, seen = collections.deque(self._places.watched), set()
        streams = _own_streams()
        while queue:
            path = queue.popleft()
            if path in seen or self._places.is_free(path) or (status := status_of(path)) is None:
                continue
            seen.add(path)
            if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                if not any(os.path.samestat(status, stream) for stream in streams):
                    yield path, status
            elif stat.S_ISDIR(status.st_mode) and os.path.basename(path) not in _NOT_THE_WORK:
                has_room = len(seen) + len(queue) < _MOST_ENTRIES and time.monotonic() < deadline
                entries = _first_entries(path) if has_room else None
                if entries is None or len(entries) > _MOST_IN_A_FOLDER:
                    self.not_covered.append(path)
                    entries = (entries or [])[: _MOST_IN_A_FOLDER // 10]
                else:
                    self._listed[path] = set(entries)
                queue.extend(sorted(entries))

    def _new_paths(self) -> list[str]:
        new = (set(_first_entries(folder) or ()) - entries for folder, entries in self._listed.items())
        return sorted(path for paths in new for path in paths if not is_inside(str(self._folder), [path]))


def _own_streams() -> list[os.stat_result]:
    """Return the search's own output streams, which may be files in the working folder."""
    with contextlib.suppress(OSError):
        return [os.fstat(1), os.fstat(2)]
    return []


def _first_entries(folder: str) -> list[str] | None:
    try:
        with os.scandir(folder) as entries:
            return [entry.path for entry in itertools.islice(entries, _MOST_IN_A_FOLDER + 1)]
    except OSError:
        return None


def _signature(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _grew(path: str, kept: _Kept) -> bool:
    if not kept.is_copy or os.path.islink(kept.spare):
        return False
    with open(path, "rb") as file:
        return file.read(kept.status.st_size) == Path(kept.spare).read_bytes()
