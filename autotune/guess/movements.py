"""Seeing that a batch has moved a native reader. A rehearsal then shows whether it sought first, or read on."""

import contextlib
import ctypes
import io
import os
from collections.abc import Container
from typing import Any

from autotune.dataset.handles import read_offsets
from autotune.dataset.raw import is_array


class Movements:
    """In a worker. It goes by each native object's own bytes, and by the position of each file that is kept open."""

    def __init__(self) -> None:
        self._natives: dict[int, tuple[str, Any]] = {}
        self._files: dict[int, str] = {}  # by descriptor
        self._are_files_listed = True
        self._before: dict[int, tuple[str, object]] = {}

    def watch(self, place: str, handle: Any) -> None:
        """For as long as the worker lives."""
        if not (issubclass(type(handle), io.IOBase) or is_array(handle)):
            self._natives[id(handle)] = place, handle
            self.note_new_handle()

    def note_new_handle(self) -> None:
        """Only its file is watched, since loading may drop it and count on that to close it."""
        self._are_files_listed = False

    def start_batch(self, watched: Container[object]) -> None:
        """`watched` are the descriptors of Python's own files, in which reading on can be seen."""
        if not self._are_files_listed:  # the files of one kind in one folder count as one place
            names = {
                descriptor: os.path.splitext(name)
                for descriptor, (name, _) in read_offsets().items()
                if descriptor not in watched
            }
            self._files = {one: f"{os.path.dirname(stem)}/*{suffix}" for one, (stem, suffix) in names.items()}
            self._are_files_listed = True
        self._before = self._read()

    def end_batch(self) -> set[str]:
        """Return a name for each that has moved."""
        now = self._read()
        return {f"moving {mark[0]}" for key, mark in self._before.items() if now.get(key) != mark}

    def _read(self) -> dict[int, tuple[str, object]]:
        marks: dict[int, tuple[str, object]] = {}
        for address, (place, handle) in self._natives.items():
            size = type(handle).__basicsize__ - object.__basicsize__
            marks[address] = place, ctypes.string_at(address + object.__basicsize__, size)
        for descriptor, place in self._files.items():
            with contextlib.suppress(OSError):
                marks[descriptor] = place, os.lseek(descriptor, 0, os.SEEK_CUR)
        return marks
