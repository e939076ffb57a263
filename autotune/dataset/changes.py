"""Noticing that something in a dataset has been written to."""

import ctypes
import operator
import sys
import time
import types
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import Dataset, Sampler

from autotune.dataset import contents
from autotune.dataset.checksums import checksum_of, checksum_of_table, memory_of
from autotune.dataset.contents import CLOSED, MEMO, MISSING, SCALARS, SMALL_CONTAINER, members
from autotune.dataset.fetching import Fetching
from autotune.dataset.generators import generator_in
from autotune.dataset.raw import extent, is_array, is_dense

# Costs are estimated from sizes, in microseconds, so that what is checked when does not depend on a clock.
# This much is compared on every look: 3% of a 10 ms step, and all there is to most datasets' attributes.
_ALWAYS_MICROSECONDS = 300
_BYTES_A_MICROSECOND = 2000
_PIECE_MICROSECONDS = 500
_PIECE_BYTES = _PIECE_MICROSECONDS * _BYTES_A_MICROSECOND
_SAMPLED = 16
# Enough for labels. Reading a mapped corpus could take hours.
_MOST_MAPPED_BYTES = 64_000_000
_UNREAD = object()
_USERS_OWN = (Dataset, contents.Attributes, types.ModuleType, type)


@dataclass(frozen=True)
class Write:
    """One change that a snapshot has found."""

    path: str
    holder: Any = None
    key: Any = None
    old: Any = MISSING
    new: Any = MISSING
    is_shared: bool = False  # in memory that worker processes see too


@dataclass
class _Part:
    """A piece of a dataset that is compared as a whole."""

    path: str
    read: Callable[[], Any]
    microseconds: float
    holder: Any = None  # set if `read` gives its members
    mark: Any = _UNREAD
    is_shared: bool = False


class Snapshot:
    """Everything that `roots` can reach from Python. It cannot see into native objects, files or other processes.

    Small things are compared on every look. Large ones are compared piece by piece, in the time that a look is given;
    a piece that `seconds` did not reach at the start counts from when it is first read. With no `seconds`, only their
    sizes and a few entries are compared: a forked worker that touched them all would copy them.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        seconds: float,
        *,
        ignored: Collection[str] = (),
        closed: tuple[type, ...] = (Sampler,),
    ) -> None:
        self._ignored = ignored
        reached = list(contents.reach(roots, closed, ignored))
        # Entries of large containers may refer back to these, which have parts of their own.
        checksum = partial(checksum_of, {id(value): value for _, value in reached}, closed)
        parts = [
            part
            for path, value in reached
            if not issubclass(type(value), closed)
            for part in islice(_parts(path, value, checksum), None if seconds else _glance(value))
        ]
        self._always: list[_Part] = []
        self._in_turn: deque[_Part] = deque()
        spent = 0.0
        for part in sorted(parts, key=lambda part: part.microseconds):
            spent += part.microseconds
            if spent <= _ALWAYS_MICROSECONDS:
                self._always.append(part)
            else:
                self._in_turn.append(part)
        self._credit = 0.0
        self.writes(seconds)

    @property
    def is_whole(self) -> bool:
        return all(part.mark is not _UNREAD for part in self._in_turn)

    def writes(self, seconds: float = 0) -> list[Write]:
        """What has changed since it was last compared."""
        found = [write for part in self._always for write in _compare(part)]
        self._credit = min(self._credit, 0) + seconds
        for _ in range(len(self._in_turn)):
            if self._credit <= 0:
                break
            began = time.perf_counter()
            found += _compare(self._in_turn[0])
            self._in_turn.rotate(-1)
            self._credit -= time.perf_counter() - began
        return [write for write in found if write.path not in self._ignored]


def loading_snapshot(fetching: Fetching) -> Snapshot:
    """For seeing what loading writes. A package's transforms and tokenizers keep notes that are their own affair."""
    packages = {path for path, value in contents.walk(fetching) if _is_a_packages_tool(value)}
    return Snapshot(fetching.roots, 0, ignored=packages - {"dataset"})


def _is_a_packages_tool(value: Any) -> bool:
    module = type(value).__module__
    is_data = isinstance(value, Dataset | torch.Tensor) or is_array(value) or contents.is_container(value)
    return not is_data and module.partition(".")[0] not in sys.stdlib_module_names and contents.is_installed(module)


def _glance(value: Any) -> int:
    """How many of its parts are cheap."""
    if issubclass(type(value), dict | set):
        return 1
    return 3


def _compare(part: _Part) -> list[Write]:
    try:
        old, new = part.mark, part.read()
    except Exception:  # resized by another thread, or an object that cannot be looked at
        old, new = part.mark, None
    part.mark = new
    if old is _UNREAD:
        return []
    if part.holder is None or old is None or new is None:
        if old == new:
            return []
        return [Write(part.path, is_shared=part.is_shared)]
    if len(old) == len(new) and all(map(operator.is_, old.values(), new.values())) and list(old) == list(new):
        return []
    if contents.is_container(part.holder):
        keys = [key for key in old.keys() | new.keys() if not _is_same(old.get(key, MISSING), new.get(key, MISSING))]
        return [Write(part.path, part.holder, key, old.get(key, MISSING), new.get(key, MISSING)) for key in keys]
    # A library's object that gains a private attribute has only worked something out.
    is_librarys = contents.is_installed(type(part.holder).__module__) and not isinstance(part.holder, _USERS_OWN)
    return [
        Write(contents.path_of(part.path, part.holder, key), part.holder, key, before, after)
        for key in old.keys() | {key for key in new if not (is_librarys and str(key).startswith("_"))}
        if not _is_same(before := old.get(key, MISSING), after := new.get(key, MISSING))
    ]


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in SCALARS and old == new)


def _parts(path: str, value: Any, checksum: Callable[[Any], int]) -> Iterator[_Part]:
    kind = type(value)
    if issubclass(kind, (*CLOSED, types.CodeType, types.MethodType)) or generator_in(path, value):
        return
    if issubclass(kind, torch.Tensor) or is_array(value):
        is_shared = isinstance(value, torch.Tensor) and is_dense(value) and value.is_shared()
        yield from (replace(part, is_shared=is_shared) for part in _numeric_parts(path, value, checksum))
    elif issubclass(kind, ctypes.Array | ctypes._SimpleCData | bytearray) or kind.__module__ == "array":
        yield _Part(
            path,
            partial(zlib.crc32, value),
            1 + memoryview(value).nbytes / _BYTES_A_MICROSECOND,
            is_shared=hasattr(value, "_wrapper"),
        )
    elif kind is MEMO:
        yield _Part(path, _Clearings(value), 1)
    elif issubclass(kind, set):
        yield _Part(path, value.__len__, 1)
        yield _Part(path, partial(frozenset, value), 1 + len(value) / 20)
    elif kind.__module__ == "sqlite3" and hasattr(kind, "execute"):  # a database in memory has no file to watch
        yield _Part(path, lambda: getattr(value, "connection", value).total_changes, 1)
    elif kind.__module__.startswith("pandas"):
        yield _Part(path, partial(checksum_of_table, value), 100 + getattr(value, "size", 0) / 10)
    elif issubclass(kind, type) and contents.is_installed(value.__module__):
        return
    elif kind is contents.Remainder or (contents.is_container(value) and len(value) > SMALL_CONTAINER):
        yield from _pieces(path, value, checksum)
    elif kind is not tuple and not (kind is types.FunctionType and not vars(value)):
        yield _Part(path, partial(members, value), 2 + len(members(value)) / 10, value)


class _Clearings:
    """Counts how often a `functools` cache has lost what it kept. Filling it is no change."""

    def __init__(self, memo: Any) -> None:
        self._memo = memo
        self._misses, self._results = 0, list[Any]()
        self._count = 0

    def __call__(self) -> int:
        info = self._memo.cache_info()
        if info.maxsize is not None and info.currsize >= info.maxsize and info.misses > self._misses:
            self._results = []  # it drops old entries by itself
        results = []
        if info.currsize <= SMALL_CONTAINER:
            results = contents.kept_by(self._memo)
        is_kept = not results or set(map(id, self._results)) <= set(map(id, results))
        self._count += info.misses < self._misses or not is_kept
        self._misses, self._results = info.misses, results
        return self._count


def _pieces(path: str, container: Any, checksum: Callable[[Any], int]) -> Iterator[_Part]:
    yield _Part(path, container.__len__, 1)
    keys = list(container) if isinstance(container, dict) else None

    def read(which: slice) -> int:
        if keys is not None:
            return checksum([dict.get(container, key) for key in keys[which]])
        return checksum(list(container)[which] if isinstance(container, deque) else container[which])

    size, first = len(container), dict.get(container, keys[0]) if keys else container[0]
    heavy_bytes = sum(len(extent(part)) for part in (first, *members(first).values()))
    if type(first) in (int, float) and not keys:
        each = 0.05
    else:
        each = 0.5 + heavy_bytes / _BYTES_A_MICROSECOND
    step = min(size, 1 + int(_PIECE_MICROSECONDS / each))
    # A few entries from all over show a wholesale change at once.
    yield _Part(path, partial(read, slice(None, None, size // _SAMPLED + 1)), 10 + _SAMPLED * each)
    for start in range(0, size, step):
        yield _Part(path, partial(read, slice(start, start + step)), 10 + step * each)


def _numeric_parts(path: str, value: Any, checksum: Callable[[Any], int]) -> Iterator[_Part]:
    if isinstance(value, torch.Tensor):
        yield _Part(path, lambda: (value.is_inference() or value._version, value.shape), 2)
    elif value.dtype.hasobject:
        yield from _pieces(path, value.flat, checksum) if value.size else ()
        return
    size = len(extent(value))
    if type(value).__name__ == "memmap" and (size > _MOST_MAPPED_BYTES or not value.flags.writeable):
        return
    if size > _PIECE_BYTES // 16:
        yield _Part(path, lambda: bytes(memory_of(value)[:: size // _SAMPLED // 16 | 1]), 15)
    for start in range(0, size, _PIECE_BYTES):
        cost = 6 + min(size, _PIECE_BYTES) / _BYTES_A_MICROSECOND
        yield _Part(path, partial(_checksum_from, value, start), cost)


def _checksum_from(value: Any, start: int) -> int:
    return zlib.crc32(memory_of(value)[start : start + _PIECE_BYTES])
