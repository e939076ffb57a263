"""Checksums of content, for what is too large to compare entry by entry."""

import pickle
import random
import sys
import types
import zlib
from collections import deque
from collections.abc import Collection
from pathlib import PurePath
from typing import Any

import torch

from autotune.dataset.contents import CLOSED, SCALARS, attributes_of
from autotune.dataset.raw import bytes_at, extent, is_array, is_dense


def memory_of(value: Any) -> memoryview:
    # Found afresh each time: torch moves a storage when it is shared.
    addresses = extent(value)
    if addresses:
        return bytes_at(addresses.start, len(addresses), value)
    return memoryview(b"")


def checksum_of(outside: Collection[int], closed: tuple[type, ...], value: Any) -> int:
    summer = Summer()
    ContentPickler(summer, outside, closed).dump(value)
    return summer.total


def checksum_of_table(table: Any) -> int:
    summer = Summer()
    pickle.dump(table, summer, protocol=5)
    return summer.total


class Summer:
    """A file that keeps only a checksum of what is written to it."""

    total = 0

    def write(self, data: Any) -> None:
        self.total = zlib.crc32(data.raw() if isinstance(data, pickle.PickleBuffer) else data, self.total)


class ContentPickler(pickle.Pickler):
    """Pickle visits plain data at the speed of C. The user's own ways of pickling are not run."""

    def __init__(self, file: Any, outside: Collection[int], closed: tuple[type, ...]) -> None:
        super().__init__(file, protocol=5)
        self._outside = outside
        self._closed: tuple[type, ...] = (*CLOSED, *closed, type, types.ModuleType, types.FunctionType, random.Random)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        content: Any
        if value is list:
            return NotImplemented
        if issubclass(kind, (*SCALARS, PurePath)):
            content = repr(value)
        elif issubclass(kind, self._closed) or id(value) in self._outside:
            content = id(value)
        elif issubclass(kind, torch.Tensor):
            if is_dense(value):
                content = zlib.crc32(memory_of(value))
            else:
                content = (id(value), value._version)
        elif is_array(value):
            if value.dtype.hasobject:
                content = value.tolist()
            else:
                content = 0
                if kind.__name__ != "memmap":
                    content = zlib.crc32(memory_of(value))
        elif (numpy := sys.modules.get("numpy")) and issubclass(kind, numpy.generic):
            content = value.tobytes()
        elif kind.__module__.startswith("pandas"):
            content = checksum_of_table(value)
        elif issubclass(kind, dict):
            content = list(dict.items(value))
        elif issubclass(kind, list | tuple | deque | set):
            content = list(value)
        else:
            content = attributes_of(value)
        return list, (), None, iter([kind.__name__, content])
