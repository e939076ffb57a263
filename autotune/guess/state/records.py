"""The entries of very large containers. A batch is checked against those that it takes."""

import contextlib
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch

from autotune.dataset.contents import MISSING, SCALARS
from autotune.dataset.fetching import Ticket
from autotune.dataset.raw import is_array
from autotune.guess.state import lookups, natives, parts
from autotune.guess.state.fingerprint import Inside, fingerprint
from autotune.guess.state.reach import Reach

_CONTAINERS = (list, dict, tuple, deque)
_IN_TURN, _FEW = 8, 32
# The trainer would need a tenth of a second or more to check these.
_MOST_OBJECTS = 50_000
# Indices may pass through this many lists, such as a Subset's, of which this many are tried.
_HOPS, _MOST_LISTS_OF_KEYS = 2, 6
# A prime, so that the turns spread over a container.
_STRIDE = 7919

T = TypeVar("T")
# A container's path and a key in it. Then, for a large container within that entry, which one it is and a key in it.
Record = tuple[Any, ...]


class Records:
    """One process's view of them."""

    def __init__(self, reach: Reach) -> None:
        self.taken: dict[Record, int] = {}  # in the latest load, with their fingerprints from before it
        self.too_many: str | None = None  # the path of a container, if that load took more than can be checked
        self._reach = reach
        self._containers = dict(reach.very_large)
        watched = [*self._containers.values(), *(part.holder for part in reach.of_type(parts.Container))]
        self._watched_anyway = {id(one) for one in watched if lookups.is_plain(one)}
        self._keys: dict[str, list[Any]] = {}
        self._lists_of_keys: list[Any] | None = None
        self._holders = {id(part.holder) for part in reach.parts.values() if part.holder is not None}
        self._results: dict[Record, Any] = {}
        self._noted: set[Record] = set()
        self._inside: dict[Record, Inside] = {}
        self.object_count = 0

    def include(self, part: parts.Container) -> None:
        """A container that has gained entries which the walk did not see."""
        if not isinstance(part, parts.Members):
            self._containers[part.path] = part.holder

    def during(self, load: Callable[[], T], ticket: Ticket, number: int) -> T:
        """In a worker: call `load`, and note what it takes."""
        self.taken, self._noted, self._inside, self.object_count = {}, set(), {}, 0
        self._results = {}
        with lookups.watching():
            if self._containers:
                with lookups.quietly():
                    self._begin(self._keys_from(ticket), number)
            return load()

    def _begin(self, keys: set[Any], number: int) -> None:
        """A memo may hold entries too, so those at the batch's indices count as taken."""
        for path, container in self._containers.items():
            if isinstance(container, _CONTAINERS):
                self._watch((path,), container)
            self._note_all((path,), container, keys)
            if not lookups.is_plain(container):  # native code may take its entries unseen
                self._note_all((path,), container, self._in_turn(path, container, number))

    def note_result(self, record: Record, result: Any) -> None:
        """During a load: what a `functools` cache has given, which counts as an entry unless the walk has seen it."""
        if id(result) not in self._holders:
            self._results[record] = result
            with lookups.quietly():
                self._noted.add(record)
                self._take(record, result)

    def edited(self, taken: dict[Record, int], results: dict[Record, Any] | None = None) -> str | None:
        """Return the path of a container in which one of these is different now.

        In the trainer, `results` has what its caches hold for the same calls, or MISSING.
        """
        self._inside = {}
        if results is not None:
            self._results = results
        for record, mark in taken.items():
            is_kept_here = self._results.get(record[:2]) is not MISSING
            if is_kept_here and self._fingerprint(record, self._get(record)) != mark:
                return str(record[0])
        return None

    def _fingerprint(self, record: Record, entry: Any) -> int:
        inside = self._inside[record] = Inside()
        return fingerprint(entry, inside, self._watched_anyway)

    def objects(self) -> Iterator[tuple[Record, dict[int, Any]]]:
        """Yield those within each entry that was last fingerprinted."""
        return ((record, inside.objects) for record, inside in self._inside.items())

    def _get(self, record: Record) -> Any:
        """The entry around it must have been fingerprinted."""
        if len(record) > 2:
            return _entry(self._inside[record[:-2]].large[record[-2]], record[-1])
        if record in self._results:
            return self._results[record]
        part = self._reach.parts.get(record[0])
        return _entry(self._containers.get(record[0], part and part.holder), record[1])

    def _watch(self, place: Record, container: Any) -> None:
        lookups.watch(container, partial(self._on_lookup, place, container, _size(container)))

    def _on_lookup(self, place: Record, container: Any, size: int, key: Any) -> None:
        """`size` leaves out what this load has appended."""
        if place in self._noted:
            return
        if key is lookups.EVERY_KEY:
            self._noted.add(place)
            self._note_all(place, container, list(dict.keys(container)) if isinstance(container, dict) else range(size))
            return
        with contextlib.suppress(TypeError, IndexError):  # the lookup itself will raise it
            self._note_all(place, container, _keys_meant(container, key, size))

    def _note_all(self, place: Record, container: Any, keys: Iterable[Any]) -> None:
        for key in keys:
            if self.object_count > _MOST_OBJECTS:
                self.too_many = place[0]
                return
            if (record := (*place, key)) not in self._noted:
                self._note(record, container, _entry(container, key))

    def _note(self, record: Record, container: Any, entry: Any) -> None:
        self._noted.add(record)
        is_in_the_baseline = len(record) == 2 and type(entry) in SCALARS and not natives.is_array_of_texts(container)
        if not (entry is MISSING or is_in_the_baseline):
            self._take(record, entry)

    def _take(self, record: Record, entry: Any) -> None:
        self.taken[record] = self._fingerprint(record, entry)
        self.object_count += len(self._inside[record].objects)
        for at, container in enumerate(self._inside[record].large):
            self._watch((*record, at), container)

    def _keys_from(self, ticket: Ticket) -> set[Any]:
        if self._lists_of_keys is None:
            held = [part.holder for part in self._reach.parts.values() if isinstance(part, parts.Items | parts.Numbers)]
            self._lists_of_keys = [one for one in held if _lists_keys(one)][:_MOST_LISTS_OF_KEYS]
        keys = new = keys_in(ticket)
        for _ in range(_HOPS):
            new = {key for one in self._lists_of_keys for index in new for key in keys_in(_entry(one, index))} - keys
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


def _keys_meant(container: Any, key: Any, size: int) -> Iterable[Any]:
    if isinstance(container, dict):
        return [key]
    places = range(_size(container))
    if isinstance(key, slice):
        return (at for at in places[key] if at < size)
    return [at for at in [places[operator.index(key)]] if at < size]


def keys_in(ticket: Ticket) -> set[Any]:
    if isinstance(ticket, list | tuple):
        return set().union(*map(keys_in, ticket))
    if type(ticket) in (int, str):
        return {ticket}
    if hasattr(type(ticket), "tolist"):  # an instance may answer to any name
        return keys_in(ticket.tolist())
    return set()


def _lists_keys(value: Any) -> bool:
    if isinstance(value, list):
        return _size(value) > _FEW and type(first := _entry(value, 0)) not in (list, tuple) and bool(keys_in(first))
    is_vector = (isinstance(value, torch.Tensor) or is_array(value)) and value.ndim == 1
    return is_vector and len(value) > _FEW and bool(keys_in(value[0]))


def _own_kind(container: Any) -> Any:
    """A dataset may be a subclass of list or dict, and its own methods must not run for us."""
    return next((kind for kind in _CONTAINERS if isinstance(container, kind)), type(container))


def _size(container: Any) -> int:
    return int(_own_kind(container).__len__(container))


def _entry(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return dict.get(container, key, MISSING)
    if type(key) is not int or not hasattr(container, "__len__") or not 0 <= key < _size(container):
        return MISSING
    if type(container) is list:
        return container[key]
    return _own_kind(container).__getitem__(container, key)
