"""The entries of very large containers. Each batch checks those that its indices lead to, and a few more in turn."""

import enum
import operator
import zlib
from collections import deque
from collections.abc import Iterable
from itertools import islice
from pathlib import PurePath
from typing import Any

import torch

from autotune.dataset.contents import MISSING, SCALARS, attributes_of
from autotune.dataset.fetching import Ticket
from autotune.dataset.generators import generator_in
from autotune.dataset.raw import bytes_at, extent, is_array
from autotune.guess.state import natives, parts
from autotune.guess.state.reach import Reach

_IN_TURN, _FEW = 8, 32
_MOST_OBJECTS, _MOST_PARTS, _MOST_BYTES = 500, 4096, 1 << 18
# Indices may pass through this many lists, such as a Subset's, of which this many are tried.
_HOPS, _MOST_LOOKUPS = 2, 6
# A prime, so that the turns spread over a container.
_STRIDE = 7919

Record = tuple[str, Any]  # a container's path, and a key in it


class Records:
    """One process's view of them. Fingerprints are of content alone, so they compare between processes."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._containers = dict(reach.very_large)
        self._keys: dict[str, list[Any]] = {}
        self._lookups: list[Any] | None = None

    def include(self, part: parts.Container) -> None:
        """A container that has gained entries which the walk did not see."""
        if not isinstance(part, parts.Members):
            self._containers[part.path] = part.holder

    def chosen_for(self, ticket: Ticket, number: int) -> list[Record]:
        if not self._containers:
            return []
        keys, chosen = self._keys_from(ticket), []
        for path, container in self._containers.items():
            chosen += [(path, key) for key in keys | self._in_turn(path, container, number)]
        return [record for record in chosen if (entry := self.get(record)) is not MISSING and entry is not None]

    def get(self, record: Record) -> Any:
        path, key = record
        part = self._reach.parts.get(path)
        return _entry(self._containers.get(path, part and part.holder), key)

    def fingerprints(self, records: Iterable[Record]) -> dict[Record, int]:
        return {record: fingerprint(self.get(record)) for record in records}

    def _keys_from(self, ticket: Ticket) -> set[Any]:
        if self._lookups is None:
            held = [part.holder for part in self._reach.parts.values() if isinstance(part, parts.Items | parts.Numbers)]
            lookups = [one for one in held if _lists_keys(one)]
            self._lookups = lookups[:_MOST_LOOKUPS]
        keys = new = keys_in(ticket)
        for _ in range(_HOPS):
            new = {key for lookup in self._lookups for index in new for key in keys_in(_entry(lookup, index))} - keys
            keys = keys | new
        return keys

    def _in_turn(self, path: str, container: Any, number: int) -> set[Any]:
        size = _size(container)
        places: Iterable[int]
        if size <= _FEW:
            places = range(size)
        else:
            places = [(number * _IN_TURN + at) * _STRIDE % size for at in range(_IN_TURN)]
        if not isinstance(container, dict):
            return set(places)
        if len(self._keys.get(path, ())) != size:
            self._keys[path] = list(dict.keys(container))
        return {key for at in places if type(key := self._keys[path][at]) in (*SCALARS, tuple)}


def keys_in(ticket: Ticket) -> set[Any]:
    if isinstance(ticket, list | tuple):
        return set().union(*map(keys_in, ticket))
    if type(ticket) in (int, str):
        return {ticket}
    if hasattr(ticket, "tolist"):
        return keys_in(ticket.tolist())
    return set()


def _lists_keys(value: Any) -> bool:
    if isinstance(value, list):
        return _size(value) > _FEW and type(first := _entry(value, 0)) not in (list, tuple) and bool(keys_in(first))
    is_vector = (isinstance(value, torch.Tensor) or is_array(value)) and value.ndim == 1
    return is_vector and len(value) > _FEW and bool(keys_in(value[0]))


def _size(container: Any) -> int:
    """A dataset may be a subclass of list or dict, and its own methods must not run for us."""
    if isinstance(container, list):
        return list.__len__(container)
    if isinstance(container, dict):
        return dict.__len__(container)
    return len(container)


def _entry(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return dict.get(container, key, MISSING)
    if type(key) is not int or not hasattr(container, "__len__") or not 0 <= key < _size(container):
        return MISSING
    if isinstance(container, list):
        return list.__getitem__(container, key)
    return container[key]


def fingerprint(value: Any) -> int:
    """Return a checksum of its content. Of what is large, that covers a spread of places."""
    waiting, seen, total = deque([value]), set[int](), 0
    while waiting and len(seen) < _MOST_OBJECTS:
        one = waiting.popleft()
        if (content := _content(one)) is None:
            held = [] if id(one) in seen else members_of(one)
            seen.add(id(one))
            is_flat = set(map(type, held)).issubset(SCALARS)
            content = repr(held if is_flat else len(held)).encode(errors="replace")
            waiting += () if is_flat else held
        total = zlib.crc32(content, total)
    return total


def _content(value: Any) -> bytes | None:
    """Return None for what is made of other objects."""
    if isinstance(value, str | bytes):
        return repr(value[:_MOST_BYTES]).encode(errors="replace")
    if isinstance(value, torch.Tensor) or (is_array(value) and value.dtype != object):
        return _spread_bytes(value)
    if isinstance(value, (*SCALARS, PurePath, enum.Enum)) or (
        natives.is_constant(value) and hasattr(type(value), "dtype")
    ):
        return repr(value).encode(errors="replace")
    if generator := generator_in("", value):
        return generator.mark()
    return None


def _spread_bytes(numbers: Any) -> bytes:
    """By position rather than by address, since a copy in another process may be laid out otherwise."""
    if not extent(numbers):
        return b""
    step = numbers.nbytes // _MOST_BYTES * 16 + 1
    if is_array(numbers):
        return bytes((numbers.flat[::step] if step > 1 else numbers).tobytes())
    flat = numbers.detach().reshape(-1)[::step].contiguous()
    return bytes(bytes_at(flat.data_ptr(), flat.nbytes, flat))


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
