"""Objects whose state lies outside Python's containers, and how to read it where that can be done."""

import array
import collections
import contextvars
import ctypes
import datetime
import decimal
import enum
import functools
import gc
import io
import logging
import mmap
import re
import struct
import sys
import threading
import types
import typing
import zlib
from collections.abc import Callable
from itertools import chain
from pathlib import PurePath
from typing import Any

import torch

from autotune.dataset.contents import SCALARS, WEAK, Opaque, referent_of
from autotune.dataset.raw import is_array
from autotune.guess.state import tables

_CONSTANTS = (
    *(*SCALARS, complex, range, slice, PurePath, enum.Enum, re.Pattern, struct.Struct, decimal.Decimal),
    *(
        datetime.date,
        datetime.time,
        datetime.timedelta,
        datetime.tzinfo,
        types.CodeType,
        type(...),
        type(NotImplemented),
    ),
    *(types.GenericAlias, types.UnionType, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, Opaque, logging.Handler),
)
# The types of these modules hold nothing that loading or the loop changes.
_CONSTANT_MODULES = frozenset(("typing", "_abc", "operator", "pyarrow.lib", "numpy.dtypes", "torch._ops", "__future__"))
# Each process has its own event loop and pool of connections.
_PLUMBING = ("asyncio.unix_events", "asyncio.windows_events", "aiohttp.connector")
_ITERATORS_MODULES = ("builtins", "itertools", "collections")
_ADVANCING = ("next", "send", "throw", "close")
LOCKS = (type(threading.Lock()), type(threading.RLock()))
_PLAIN_BASES = (types.SimpleNamespace, threading.local, typing.Generic)
_IS_HEAP_TYPE = 1 << 9


def is_constant(value: Any) -> bool:
    kind = type(value)
    if type(kind.__module__) is not str:  # Cython's functions
        return True
    if issubclass(kind, _CONSTANTS) or kind is object or kind.__module__ in _CONSTANT_MODULES:
        return True
    if kind.__module__ in _PLUMBING:
        return True
    if kind.__module__ == "_cffi_backend" and kind.__name__ == "_CDataBase":
        return bool(sys.modules["_cffi_backend"].typeof(value).kind == "function")
    if (numpy := sys.modules.get("numpy")) and issubclass(kind, numpy.generic | numpy.dtype | numpy.ufunc):
        return not is_row(value)
    return bool((pandas := sys.modules.get("pandas")) and issubclass(kind, getattr(pandas, "Index", ())))


def is_row(value: Any) -> bool:
    """Whether it is one row of a structured array, which is a view, unlike NumPy's other scalars."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(type(value), numpy.void)


def is_array_of_texts(value: Any) -> bool:
    """Whether it has NumPy's StringDType, whose longer texts lie outside the array's memory."""
    return is_array(value) and value.dtype.kind == "T"


def is_native(kind: Any) -> bool:
    """Whether its instances hold more than their attributes."""
    return _is_native(kind)


@functools.lru_cache(4096)
def _is_native(kind: type) -> bool:
    bases = [base for base in kind.__mro__[:-1] if base not in _PLAIN_BASES]
    return any(not base.__flags__ & _IS_HEAP_TYPE or _has_native_methods(base) for base in bases)


def _has_native_methods(kind: type) -> bool:
    descriptors = (types.MethodDescriptorType, types.WrapperDescriptorType)
    return any(type(one) in descriptors and one.__objclass__ is kind for one in vars(kind).values())


def is_a_reader(kind: Any) -> bool:
    """Whether it is a native iterator whose position cannot be read, unlike that of a file or of Python's own."""
    if not (hasattr(kind, "__next__") or hasattr(kind, "read_next_batch")):
        return False
    if _is_pythons_iterator(kind) or issubclass(kind, (io.IOBase, *WEAK)):
        return False
    return is_native(kind)


def can_only_advance(kind: Any) -> bool:
    """Whether it is such a reader, with no way to seek."""
    if hasattr(kind, "__getitem__"):  # as a proxy has
        return False
    return is_a_reader(kind) and all(name.startswith(("_", "gi_")) or name in _ADVANCING for name in dir(kind))


def _is_pythons_iterator(kind: Any) -> bool:
    """An extension's type that names no module, such as LMDB's iterator, also passes for a builtin."""
    if kind.__module__ == "builtins":
        return "__reduce__" in vars(kind) or kind is types.GeneratorType
    return kind.__module__ in _ITERATORS_MODULES


def referents_of(value: Any) -> Callable[[Any], list[Any]] | None:
    """Return how to list what this object holds, if it keeps that elsewhere than in attributes."""
    kind = type(value)
    if tables.is_table(value):
        return tables.referents
    if (xml := sys.modules.get("xml.etree.ElementTree")) and issubclass(kind, xml.Element):
        return lambda node: [node.tag, node.text, node.tail, *chain(*node.items()), *node]
    if is_row(value):
        return _fields
    if kind is contextvars.ContextVar:
        return lambda variable: [variable.get(None)]
    if issubclass(kind, WEAK):
        return lambda weak: [referent_of(weak)]
    if issubclass(kind, collections.deque):
        return list
    if kind.__name__ == "Cursor" and kind.__module__ == "sqlite3":
        # Each query moves it, and rehearsals show whether a batch reads on.
        return lambda cursor: [cursor.connection, cursor.row_factory]
    is_iterator = (
        hasattr(kind, "__next__") and is_native(kind) and not issubclass(kind, io.IOBase | types.GeneratorType)
    )
    if is_iterator or kind.__module__ == "_queue":
        return gc.get_referents
    return None


def _fields(row: Any) -> list[Any]:
    objects = [row[name] for name in row.dtype.names or () if row.dtype[name].kind == "O"]
    return [row.tobytes(), *objects]


def reader_of(value: Any) -> Callable[[Any], Any] | None:
    """Return how to read state that no pointer shows."""
    kind = type(value)
    if issubclass(kind, logging.Logger):
        return lambda logger: (logger.getEffectiveLevel(), logger.disabled, logger.manager.disable)
    if issubclass(kind, io.StringIO | io.BytesIO):
        return lambda file: file.getvalue()  # a BytesIO shares it until the next write
    if issubclass(kind, collections.OrderedDict):
        return list
    if kind is types.GeneratorType:
        return _position
    if is_pixels(value):
        return checksum_of_pixels
    if kind.__module__ == "_multiprocessing":
        return lambda semaphore: semaphore._get_value()
    if kind.__module__ == "sqlite3":
        return lambda handle: getattr(handle, "connection", handle).total_changes
    if kind.__module__ in ("_hashlib", "_blake2", "_sha3", "_md5"):
        return lambda checksum: checksum.digest()
    if kind.__module__ in _ITERATORS_MODULES and hasattr(kind, "__next__"):
        return lambda one: ctypes.string_at(id(one) + object.__basicsize__, kind.__basicsize__ - object.__basicsize__)
    return None


def is_pixels(value: Any) -> bool:
    """Whether it is what a Pillow image keeps its pixels in."""
    return type(value).__name__ == "ImagingCore" and is_native(type(value))


def checksum_of_pixels(pixels: Any) -> int:
    image = sys.modules["PIL.Image"].Image()._new(pixels)
    as_stored = "RGBX" if pixels.mode == "RGB" else pixels.mode  # as Pillow stores it, so nothing is repacked
    return zlib.crc32(image.tobytes("raw", as_stored))


def _position(generator: Any) -> Any:
    """Its loop's own iterator is among its referents."""
    held = [one for one in gc.get_referents(generator) if hasattr(type(one), "__next__")]
    if (frame := generator.gi_frame) is None:
        return None
    readers = [(reader_of(one), one) for one in held]
    return frame.f_lasti, list(map(id, frame.f_locals.values())), [read(one) for read, one in readers if read]


def is_buffer(value: Any) -> bool:
    if not issubclass(
        type(value),
        bytearray | array.array | ctypes.Array | ctypes._SimpleCData | ctypes.Structure | mmap.mmap | memoryview,
    ):
        return False
    try:
        with memoryview(value) as view:
            return not view.readonly and view.c_contiguous
    except ValueError:  # closed
        return False


def span_of_buffer(value: Any) -> range:
    try:
        with memoryview(value) as view:
            start = ctypes.addressof(ctypes.c_char.from_buffer(view))
            return range(start, start + view.nbytes)
    except ValueError:  # empty, or closed
        return range(0)


def can_be_written(numbers: Any) -> bool:
    """Whether this process can write to an array's memory, through it or through what it is a view of."""
    while is_array(numbers) and not numbers.flags.writeable:
        if numbers.base is None:
            return True  # its owner may lift the flag
        numbers = numbers.base
    return is_array(numbers) or isinstance(numbers, torch.Tensor) or is_buffer(numbers)
