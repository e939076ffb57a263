"""A checksum of a value's content alone, so that it compares between processes."""

import enum
import marshal
import operator
import sys
import zlib
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import islice
from pathlib import PurePath
from typing import Any

import torch

from autotune.dataset.contents import SCALARS, attributes_of, slots_of
from autotune.dataset.generators import generator_in
from autotune.dataset.raw import bytes_at, extent, is_array
from autotune.guess.state import lookups, natives, tables
from autotune.units import MB

_MOST_OBJECTS, _MOST_PARTS = 500, 4096
# A container within a value is left to the caller from this size, if it holds more than scalars.
_LEAST_NESTED = 64
# A CRC takes ten times as long as a sum, so a larger array gets a sum, and a CRC of this much of it.
_MOST_CRC_BYTES, _MOST_SUMMED_BYTES = 1 << 18, 256 * MB
_NO_REFERENCES = 2  # the version of marshal that writes equal values alike
_SCALARS = frozenset(SCALARS)
_has_only_attributes: dict[type, bool] = {}


@dataclass
class Inside:
    """What a fingerprint has met."""

    objects: dict[int, Any] = field(default_factory=dict)  # by id
    large: list[Any] = field(default_factory=list)  # containers that it counts only by their size


def fingerprint(value: Any, inside: Inside | None = None, left_out: Collection[int] = ()) -> int:
    """It covers the nearest objects. With `inside`, large containers are left to the caller.

    `left_out` has the ids of containers that something else watches.
    """
    waiting, total = [value], 0
    seen = inside.objects if inside else {}
    for one in waiting:  # it grows meanwhile
        if id(one) in left_out and len(one) > _LEAST_NESTED:
            continue
        held = _members_if_plain(one)
        if held is None and (content := _content(one)) is not None:
            if id(one) not in seen and (notes := _attributes_of_numbers(one)):
                waiting.append(notes)
            seen[id(one)], total = one, zlib.crc32(content, total)
        elif id(one) not in seen and len(seen) < _MOST_OBJECTS:
            seen[id(one)] = one
            total = zlib.crc32(_enter(one, members_of(one) if held is None else held, waiting, inside), total)
    return total


def _attributes_of_numbers(value: Any) -> dict[str, Any] | None:
    """Return those of a tensor or of an array's subclass, such as a mask."""
    if isinstance(value, torch.Tensor) or (is_array(value) and type(value).__name__ != "memmap"):
        return getattr(value, "__dict__", None)
    return None


def _enter(value: Any, held: list[Any], waiting: list[Any], inside: Inside | None) -> bytes:
    """Return what stands for this object and its scalars, and put its other members in line."""
    if _SCALARS.issuperset(map(type, held)):
        return marshal.dumps(held, _NO_REFERENCES)
    if inside and lookups.is_plain(value) and len(value) > _LEAST_NESTED:
        inside.large.append(value)
        return marshal.dumps(len(value))
    waiting += [one for one in held[:_MOST_PARTS] if type(one) not in _SCALARS]
    return marshal.dumps([one if type(one) in _SCALARS else ... for one in held], _NO_REFERENCES)


def _members_if_plain(value: Any) -> list[Any] | None:
    """The quick way, for Python's containers and for instances that are nothing but their attributes."""
    kind: Any = type(value)
    if kind is dict:
        return [*value, *value.values()]
    if kind is list or kind is tuple:
        return [*value]
    if kind not in _has_only_attributes:
        is_a_record = not (natives.is_native(kind) or _is_closed(value) or slots_of(kind))
        _has_only_attributes[kind] = is_a_record and kind.__dictoffset__ != 0 and _content(value) is None
    if _has_only_attributes[kind]:
        attributes = object.__getattribute__(value, "__dict__")
        return [*(names := sorted(attributes)), *map(attributes.get, names)]
    if lookups.is_plain(value):
        return [*value, *value.values()] if isinstance(value, dict) else [*value]
    if tables.is_table(value):
        return tables.content(value)
    if is_array(value) and value.dtype.kind in "OT":
        return [*value.flat]
    if natives.is_row(value):
        return [value.item()]
    if kind.__module__ == "xml.etree.ElementTree" and (list_referents := natives.referents_of(value)):
        return list_referents(value)
    if (pillow := sys.modules.get("PIL.Image")) and issubclass(kind, pillow.Image):
        pixels = [natives.checksum_of_pixels(one) for one in vars(value).values() if natives.is_pixels(one)]
        return [value.mode, *value.size, *pixels, value.palette and bytes(value.palette.palette), value.info]
    return None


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
    if _is_closed(value):
        return []
    if isinstance(value, dict):
        return [*islice(dict.keys(value), _MOST_PARTS), *islice(dict.values(value), _MOST_PARTS)]
    if isinstance(value, list | tuple):
        return [*value[:: len(value) // _MOST_PARTS + 1]]
    if isinstance(value, set | frozenset):
        return [len(value)]
    if natives.is_native(type(value)):
        return []
    return [one for pair in sorted(attributes_of(value).items(), key=operator.itemgetter(0)) for one in pair]


def _is_closed(value: Any) -> bool:
    """Whether objects of its type are not entered. Tables and images are compared by their content alone."""
    if natives.is_constant(value) or callable(value) or isinstance(value, torch.utils.data.Dataset | torch.Tensor):
        return True
    return type(value).__module__.startswith(("pandas", "PIL")) and not isinstance(value, dict | list | tuple)
