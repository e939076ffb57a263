"""A checksum of a value's content alone, so that it compares between processes."""

import enum
import marshal
import operator
import zlib
from collections import deque
from collections.abc import Collection
from itertools import islice
from pathlib import PurePath
from typing import Any

import torch

from autotune.dataset.contents import SCALARS, attributes_of
from autotune.dataset.generators import generator_in
from autotune.dataset.raw import bytes_at, extent, is_array
from autotune.guess.state import lookups, natives
from autotune.units import MB

_MOST_OBJECTS, _MOST_PARTS = 500, 4096
# A container within a value is left to the caller from this size, if it holds more than scalars.
_LEAST_NESTED = 64
# A CRC takes ten times as long as a sum, so a larger array gets a sum, and a CRC of this much of it.
_MOST_CRC_BYTES, _MOST_SUMMED_BYTES = 1 << 18, 256 * MB
_NO_REFERENCES = 2  # the version of marshal that writes equal values alike


def fingerprint(value: Any, nested: list[Any] | None = None, left_out: Collection[int] = ()) -> int:
    """It covers the nearest objects. With `nested`, large containers count by their size, and are added to it.

    `left_out` has the ids of containers that something else watches.
    """
    waiting, seen, total = deque([value]), set[int](), 0
    while waiting and len(seen) < _MOST_OBJECTS:
        one = waiting.popleft()
        if id(one) in left_out and len(one) > _LEAST_NESTED:
            continue
        if (content := _content(one)) is None and id(one) not in seen:
            seen.add(id(one))
            content = _enter(one, waiting, nested)
        total = zlib.crc32(content or b"", total)
    return total


def _enter(value: Any, waiting: deque[Any], nested: list[Any] | None) -> bytes:
    """Return what stands for this object itself, and put its members in line."""
    is_plain = lookups.can_be_watched(value)
    held = _all_members(value) if is_plain else members_of(value)
    if set(map(type, held)).issubset(SCALARS):
        return marshal.dumps(held, _NO_REFERENCES)
    if is_plain and nested is not None and len(value) > _LEAST_NESTED:
        nested.append(value)
    else:
        waiting += held[:_MOST_PARTS]
    return marshal.dumps(len(held))


def _all_members(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [*container, *container.values()]
    return [*container]


def _content(value: Any) -> bytes | None:
    """Return None for what is made of other objects."""
    if type(value) in SCALARS:
        return marshal.dumps(value, _NO_REFERENCES)
    if isinstance(value, torch.Tensor) or (is_array(value) and value.dtype != object):
        return _spread_bytes(value) + _sum_of_words(value)
    if isinstance(value, (*SCALARS, PurePath, enum.Enum)) or (
        natives.is_constant(value) and hasattr(type(value), "dtype")
    ):
        return repr(value).encode(errors="replace")
    if type(value) in (set, frozenset) and set(map(type, value)).issubset(SCALARS):
        return repr(sorted(map(repr, value))).encode(errors="replace")
    if generator := generator_in("", value):
        return generator.mark()
    return None


def _spread_bytes(numbers: Any) -> bytes:
    if not extent(numbers):
        return b""
    step = numbers.nbytes // _MOST_CRC_BYTES * 16 + 1
    if not is_array(numbers):
        return bytes(_in_order(numbers.detach().reshape(-1)[::step]))
    return bytes(_in_order(numbers.flat[::step] if step > 1 else numbers))


def _sum_of_words(numbers: Any) -> bytes:
    """It shows an edit between the places of the spread. A mapped file is not read whole for that."""
    is_in_memory = extent(numbers) and natives.can_be_written(numbers) and type(numbers).__name__ != "memmap"
    if not (is_in_memory and _MOST_CRC_BYTES <= numbers.nbytes <= _MOST_SUMMED_BYTES):
        return b""
    memory = _in_order(numbers)
    words = torch.frombuffer(memory, dtype=torch.int64, count=len(memory) // 8)
    return marshal.dumps(int(words.sum())) + bytes(memory[words.nbytes :])


def _in_order(numbers: Any) -> memoryview:
    """By position rather than by address, since a copy in another process may be laid out otherwise."""
    if not is_array(numbers):
        numbers = numbers.detach().contiguous()
    elif not numbers.flags.c_contiguous:
        numbers = numbers.copy()
    return bytes_at(extent(numbers).start, numbers.nbytes, numbers)


def members_of(value: Any) -> list[Any]:
    """Return what it holds directly, up to a limit."""
    if natives.is_constant(value) or callable(value) or isinstance(value, torch.utils.data.Dataset | torch.Tensor):
        return []
    if isinstance(value, dict):
        return [*islice(dict.keys(value), _MOST_PARTS), *islice(dict.values(value), _MOST_PARTS)]
    if isinstance(value, list | tuple):
        return [*value[:: len(value) // _MOST_PARTS + 1]]
    if isinstance(value, set | frozenset):
        return [len(value)]
    if natives.is_native(type(value)) or type(value).__module__.startswith(("pandas", "PIL")):
        return []  # these fill caches of their own as they are read
    return [one for pair in sorted(attributes_of(value).items(), key=operator.itemgetter(0)) for one in pair]
