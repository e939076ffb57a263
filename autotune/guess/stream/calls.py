"""One call of a stream's stage: what it was given, and what it returned and did to that."""

import functools
import pickle
import sys
import zlib
from collections import UserDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple

import torch

from autotune.dataset.contents import SCALARS, is_library
from autotune.dataset.fetching import Ticket
from autotune.dataset.raw import is_array
from autotune.guess.state.aliases import mutable_parts
from autotune.guess.state.natives import is_constant, is_native
from autotune.guess.stream.modes import Modes
from autotune.handover.packing import Packed, Packer, pack, refuse_reordered_sets, unpack

# So many of a call's numbers and short strings may lead to an entry of a very large container.
_MOST_KEYS, _LONGEST_KEY = 4, 200
_NO_PLAIN_OBJECT = ("__getstate__", "__reduce__", "__reduce_ex__", "__getattr__", "__call__", "__iter__")


class NotData(Exception):
    """A value holds more than a copy of it would, such as an open file. The message is the name of its type."""


def packed(value: Any, classes: set[type]) -> Packed:
    """Return its whole content. The script's own classes within it are added to `classes`."""

    def admit(_packer: Packer, one: Any) -> Any:
        kind = type(one)
        if callable(one) and hasattr(one, "__qualname__"):  # it rebuilds another value, and goes by its name
            is_known = is_library(one.__module__) or one in classes
        elif is_library(kind.__module__):
            is_known = _is_librarys_data(one)
        elif is_known := _is_only_its_attributes(one):
            classes.add(kind)
        if not is_known:
            raise NotData(kind.__name__)
        return NotImplemented

    packer = Packer(own_way=admit)
    packer.fast = True  # without the memo, equal values have equal pickles
    try:
        return packer.pack(value)
    except NotData:
        raise
    except Exception:  # whatever its own pickling raises
        raise NotData(type(value).__name__) from None


def _is_only_its_attributes(value: Any) -> bool:
    """Whether pickling it runs none of the script's code, and leaves nothing out."""
    kind = type(value)
    own = {name for base in kind.__mro__ if not is_library(base.__module__) for name in vars(base)}
    return own.isdisjoint(_NO_PLAIN_OBJECT) and (isinstance(value, tuple) or not is_native(kind))


def _is_copied_whole(value: Any) -> bool:
    """The stream may use all of a result, and not only what a batch would hold of it."""
    kind = type(value)
    if kind in (list, dict):
        return True
    if (files := sys.modules.get("PIL.ImageFile")) and isinstance(value, files.ImageFile):  # its frames and tables
        return False
    return is_library(kind.__module__) or is_native(kind) or _is_only_its_attributes(value)


def _is_librarys_data(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_cpu and not value.requires_grad and value.layout is torch.strided
    if (image := sys.modules.get("PIL.Image")) and isinstance(value, image.Image):
        return not getattr(value, "tile", None)  # or pickling would decode it
    if type(value).__module__.startswith("pyarrow") or type(value).__name__ == "memmap":
        return False
    return is_array(value) or is_constant(value) or isinstance(value, PurePath | dict | UserDict)


def checksum(value: Any, classes: set[type]) -> int:
    """Forks share the key of Python's hash."""
    content = packed(value, classes)
    return hash((content.skeleton, *map(zlib.crc32, content.buffers)))


class Snapshot(NamedTuple):
    """A value as it was, though the stream goes on to edit it."""

    skeleton: bytes
    buffers: list[Any]

    @classmethod
    def of(cls, value: Any) -> "Snapshot":
        content = pack(value, for_one_reader=False)
        return cls(content.skeleton, [pickle.PickleBuffer(bytearray(one)) for one in content.buffers])

    def copy(self) -> Any:
        """It has memory of its own, so a sample in a shuffle buffer holds none of its neighbours'."""
        return unpack(self.skeleton, [memoryview(one).toreadonly() for one in self.buffers])


@dataclass(frozen=True)
class _Given:
    """Stands for an object among the arguments, by its place."""

    place: int


@dataclass
class Outcome:
    """What a call returned, the new content of the lists and dicts that it edited, and its generators' states."""

    result: Any
    edits: dict[int, Any] = field(default_factory=dict)
    states: dict[str, Any] = field(default_factory=dict)
    refers_back: bool = False  # to the arguments


class Call:
    """A call of the stage with that number in its group. `data` are the arguments that differ from call to call."""

    def __init__(
        self, stage: int, arguments: tuple[Any, ...], options: dict[str, Any], data: list[Any], classes: set[type]
    ) -> None:
        self.stage = stage
        self.arguments = arguments
        self.options = options
        self.data = data
        self.is_read_as_a_dict = False  # its result, by the library that calls
        self.modes = Modes.present()
        self._classes = classes
        content = checksum((stage, data, repr(self.modes)), classes)
        self.ticket: Ticket = (content, *islice(_keys_in(data), _MOST_KEYS))

    @functools.cached_property
    def given(self) -> list[Any]:
        """The objects within the data, in an order that equal data shares."""
        return [one for value in self.data for one in _objects_in(value)]

    def remember(self) -> None:
        """Before the call, if its outcome will be asked for."""
        self._before = {at: _content(one) for at, one in enumerate(self.given) if type(one) in (list, dict)}
        self.others = [one for one in self.given if type(one) not in (list, dict)]
        self._checksum = checksum(self.others, self._classes)

    def outcome(self, result: Any) -> Outcome | None:
        """None if it has written into an array or another object that it was given, or a copy would differ."""
        try:
            if self.others and checksum(self.others, self._classes) != self._checksum:
                return None
        except NotData:
            return None
        places = {id(one): at for at, one in enumerate(self.given)}
        if self.is_read_as_a_dict and isinstance(result, Mapping) and id(result) not in places:
            result = dict(result)  # a tokenizer's own type takes longer to unpickle than to compute
        edited = [at for at, before in self._before.items() if not _is_same(before, _content(self.given[at]))]
        whole = result, {at: self.given[at].copy() for at in edited}
        swapped = _swapped(whole, lambda one: _Given(places[id(one)]) if id(one) in places else one, {})
        if any(id(one) in places or not _is_copied_whole(one) for one in mutable_parts(swapped)):
            return None
        try:
            refuse_reordered_sets(swapped)
        except Exception:  # or whatever its own pickling raises
            return None
        return Outcome(swapped[0], swapped[1], refers_back=swapped is not whole)

    def repeat(self, outcome: Outcome) -> Any:
        """Do to these arguments what the call did to equal ones, and return its result."""
        result, edits = outcome.result, outcome.edits
        given = self.given if edits or outcome.refers_back else []
        if outcome.refers_back:
            result, edits = _swapped((result, edits), lambda one: given[one.place] if type(one) is _Given else one, {})
        for place, content in edits.items():
            given[place].clear()
            if type(content) is dict:
                given[place].update(content)
            else:
                given[place].extend(content)
        return result


def _keys_in(data: list[Any]) -> Iterator[Any]:
    for value in data:
        for one in islice(value.values(), 16) if type(value) is dict else (value,):
            if type(one) is int or (type(one) is str and len(one) < _LONGEST_KEY):
                yield one


def _members(value: Any) -> list[Any]:
    """Return those of a plain container, unless they are all scalars."""
    if type(value) not in (dict, list, tuple):
        return []
    members = list(value.values() if type(value) is dict else value)
    if set(map(type, members)).issubset(SCALARS):
        return []
    return members


def _objects_in(value: Any) -> Iterator[Any]:
    if type(value) is not tuple and not is_constant(value):
        yield value
    for member in _members(value):
        yield from _objects_in(member)


def _content(container: Any) -> list[Any]:
    if type(container) is dict:
        return [*container, *container.values()]
    return list(container)


def _is_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and list(map(id, old)) == list(map(id, new))


def _swapped(value: Any, swap: Any, done: dict[int, Any]) -> Any:
    """Return it with `swap` applied throughout. Only the containers in which that changes something are new."""
    if (other := swap(value)) is not value:
        return other
    if id(value) in done or not (members := _members(value)):
        return done.get(id(value), value)
    done[id(value)] = value
    new = [_swapped(member, swap, done) for member in members]
    if _is_same(members, new):
        return value
    if type(value) is dict:
        done[id(value)] = dict(zip(value, new, strict=True))
    else:
        done[id(value)] = type(value)(new)
    return done[id(value)]
