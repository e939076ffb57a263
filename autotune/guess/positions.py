"""Seeing that a batch reads on in a file where the last one stopped, as each worker would from its own position."""

import contextlib
import io
import os
import weakref
from collections.abc import Container
from functools import partial
from typing import Any

_READS = ("read", "readline", "readinto", "readall")


class Positions:
    """In a worker: the open files that loading keeps. A batch must seek in one before it reads from it."""

    def __init__(self) -> None:
        self._files: dict[object, _File] = {}

    def watch(self, path: str, handle: Any) -> None:
        if not issubclass(type(handle), io.IOBase) or _start_of(handle) is None:
            return
        try:
            key: object = handle.fileno()
        except Exception:  # each kind of file without a descriptor has its own error
            key = "id", id(handle)
        if key not in self._files or not self._files[key].is_open:
            self._files[key] = _File(path)
        self._files[key].add(handle)
        if type(handle) is io.TextIOWrapper:
            self.watch(path, handle.buffer)
        elif type(handle) is io.BufferedReader:
            self.watch(path, handle.raw)

    @property
    def descriptors(self) -> Container[object]:
        return self._files.keys()

    def end_batch(self) -> str | None:
        """Return the path of a file that this batch has read on in."""
        paths = [file.path for file in self._files.values() if file.end_batch()]
        return min(paths, default=None)


class _File:
    """An open file's layers, such as text over gzip over bytes. A seek in one may read on in those beneath.

    `next` cannot be intercepted, and a read at the end moves nothing, so both the calls and the positions are watched.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._positions: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._has_sought = self._has_read_on = False

    @property
    def is_open(self) -> bool:
        return any(not layer.closed for layer in self._positions)

    def add(self, layer: Any) -> None:
        self._positions[layer] = _start_of(layer)
        for name in (*_READS, "seek"):
            if hasattr(type(layer), name):
                vars(layer)[name] = partial(self._call, weakref.ref(layer), name)

    def _call(self, reference: Any, name: str, *arguments: Any, **options: Any) -> Any:
        if not self._has_sought:
            if name in _READS:
                self._has_read_on = True
            elif os.SEEK_CUR not in (*arguments[1:], options.get("whence")):
                self._has_read_on |= self._has_moved()
                self._has_sought = True
        layer = reference()
        return getattr(type(layer), name)(layer, *arguments, **options)

    def _has_moved(self) -> bool:
        return any(not layer.closed and _position(layer) != old for layer, old in self._positions.items())

    def end_batch(self) -> bool:
        """Return whether it was read from where it stood."""
        if not self._has_sought:
            return self._has_read_on or self._has_moved()
        for layer in self._positions:
            self._positions[layer] = _start_of(layer)
        self._has_sought = False
        return self._has_read_on


def _start_of(file: Any) -> object:
    """A text file that was iterated over cannot tell its position until it is flushed."""
    if _position(file) is None and type(file) is io.TextIOWrapper and not file.closed and not file.writable():
        file.flush()
    return _position(file)


def _position(file: Any) -> object:
    """None unless it is open for reading, and can tell."""
    with contextlib.suppress(Exception):  # whatever its own `tell` raises
        if file.readable():
            return file.tell()
    return None
