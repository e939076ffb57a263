"""The pieces of state that can change. Each remembers what it held, and can say what has changed since."""

import contextlib
import operator
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import compress, count
from types import FunctionType
from typing import Any

import torch

from autotune import patches
from autotune.dataset.contents import MISSING, SCALARS, kept_by
from autotune.dataset.raw import extent, is_array
from autotune.guess.state.memory import Checksum, Copy, Pages, table_of

# From this size, a container's table of pointers is compared before its entries are.
LARGE = 500
# A class gains this when an instance is first copied or pickled. It follows from the class alone.
_COPYREGS_NOTE = "__slotnames__"


@dataclass
class Change:
    """One key of a part has another value. MISSING stands for none, and a key of None for the part as a whole."""

    part: "Part"
    key: Any = None
    old: Any = MISSING
    new: Any = MISSING

    @property
    def path(self) -> str:
        return self.part.path_to(self.key)

    @property
    def slot(self) -> tuple[str, Any]:
        return self.part.path, self.key

    @property
    def fills_a_gap(self) -> bool:
        return self.old is None or self.old is MISSING

    @property
    def is_of_an_attribute(self) -> bool:
        """Of an object, as opposed to a class or a module."""
        holder = self.part.holder
        return isinstance(self.part, Namespace) and holder is not None and not isinstance(holder, type)


class Part:
    """One object's own state, without that of the objects it refers to."""

    def __init__(self, path: str, holder: Any) -> None:
        self.path = path
        self.holder = holder

    def mark(self) -> None:
        """Remember the present state."""
        raise NotImplementedError

    def changes(self) -> list[Change]:
        raise NotImplementedError

    def get(self, key: Any) -> Any:
        return MISSING

    def put(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def path_to(self, key: Any) -> str:
        return self.path


class Reading(Part):
    """State that is known only as a whole, by what a function returns."""

    def __init__(self, path: str, holder: Any, read: Callable[[Any], Any]) -> None:
        super().__init__(path, holder)
        self._read = read

    def mark(self) -> None:
        self._marked = self._now()

    def changes(self) -> list[Change]:
        if self._now() == self._marked:
            return []
        return [Change(self)]

    def _now(self) -> Any:
        try:
            return self._read(self.holder)
        except Exception as error:  # each library has its own error for a closed handle
            return type(error)


class Memo(Part):
    """A `functools` cache. Filling it is no effect, but the loop may clear it."""

    def mark(self) -> None:
        self._info, self._results = self.holder.cache_info(), kept_by(self.holder)

    def changes(self) -> list[Change]:
        info = self.holder.cache_info()
        if info == self._info and info.currsize > LARGE:  # a small one may be cleared and filled to the same counts
            return []
        is_only_used = info.hits >= self._info.hits and info.misses >= self._info.misses
        if is_only_used and set(map(id, self._results)) <= set(map(id, kept_by(self.holder))):
            self._info = info
            return []
        return [Change(self)]


class Referents(Part):
    """State that is a list of objects, which a function returns."""

    def __init__(self, path: str, holder: Any, read: Callable[[Any], list[Any]]) -> None:
        super().__init__(path, holder)
        self._read = read

    def mark(self) -> None:
        self._marked = self._read(self.holder)

    def changes(self) -> list[Change]:
        now = self._read(self.holder)
        if len(now) == len(self._marked) and all(map(is_same, now, self._marked)):
            return []
        return [Change(self)]


class Container(Part):
    """A list, a dict or a set, and a shallow copy of it."""

    copy: Any
    names: set[str]  # by which code takes hold of it

    def __init__(self, path: str, holder: Any) -> None:
        super().__init__(path, holder)
        self.names = set()
        self._table: Copy | None = None

    def mark(self) -> None:
        self.copy = self._copied()
        self._table = Copy(table_of(self.holder)) if len(self.copy) > LARGE else None

    def changes(self) -> list[Change]:
        if self._table and table_of(self.holder) == self._table.span and not self._table.has_changed():
            return []
        return self._compare()

    def _copied(self) -> Any:
        raise NotImplementedError

    def _compare(self) -> list[Change]:
        raise NotImplementedError


class Items(Container):
    """A list."""

    def _copied(self) -> list[Any]:
        return list.copy(self.holder)

    def _compare(self) -> list[Change]:
        old, new = self.copy, self._copied()
        if len(new) < len(old):
            return [Change(self)]
        replaced = compress(count(), map(operator.is_not, old, new))
        found = [Change(self, at, old[at], new[at]) for at in replaced if not is_same(old[at], new[at])]
        return found + [Change(self, at, MISSING, new[at]) for at in range(len(old), len(new))]

    def get(self, key: int) -> Any:
        if key < len(self.holder):
            return list.__getitem__(self.holder, key)
        return MISSING

    def put(self, key: int, value: Any) -> None:
        if value is MISSING:
            list.__delitem__(self.holder, key)
        elif key < len(self.holder):
            list.__setitem__(self.holder, key, value)
        else:
            list.append(self.holder, value)


class Entries(Container):
    """A dict."""

    def _copied(self) -> dict[Any, Any]:
        return dict(dict.items(self.holder))

    def _compare(self) -> list[Change]:
        old, new = self.copy, self._copied()
        if len(new) >= len(old) and all(map(operator.is_, old, new)):
            replaced = compress(old, map(operator.is_not, old.values(), new.values()))
            keys = [*replaced, *list(new)[len(old) :]]
            pairs = ((key, old.get(key, MISSING), new[key]) for key in keys)
            return [Change(self, (key,), was, now) for key, was, now in pairs if not is_same(was, now)]
        return [Change(self)]

    def get(self, key: tuple[Any]) -> Any:
        """Keys come in a tuple, since None may be one."""
        return dict.get(self.holder, key[0], MISSING)

    def put(self, key: tuple[Any], value: Any) -> None:
        kind: Any = OrderedDict if isinstance(self.holder, OrderedDict) else dict  # past the user's own methods
        if value is MISSING:
            kind.__delitem__(self.holder, key[0])
        else:
            kind.__setitem__(self.holder, key[0], value)


class Members(Container):
    """A set."""

    def _copied(self) -> set[Any]:
        return set(self.holder)

    def _compare(self) -> list[Change]:
        if not self.copy <= self.holder:
            return [Change(self)]
        return [Change(self, (member,), MISSING, True) for member in self.holder - self.copy]

    def get(self, key: tuple[Any]) -> Any:
        if key[0] in self.holder:
            return True
        return MISSING

    def put(self, key: tuple[Any], value: Any) -> None:
        set.add(self.holder, key[0])


class Namespace(Part):
    """The attributes of an object, a class or a module, as far as loading can name them."""

    def __init__(self, path: str, holder: Any, namespace: dict[str, Any]) -> None:
        """`holder` is None for globals that are no module's."""
        super().__init__(path, holder)
        self.namespace = namespace
        self.keys: dict[str, None] = {}
        # A new attribute counts if it is among these. None lets every one count.
        self.wanted: Collection[str] | None = ()

    def mark(self) -> None:
        self.keys |= dict.fromkeys(self._new_keys())
        self.size = len(self.namespace)
        self.copy = {key: self.namespace.get(key, MISSING) for key in self.keys}

    def changes(self) -> list[Change]:
        pairs = ((key, self.copy.get(key, MISSING)) for key in (*self.copy, *self._new_keys()))
        return [
            Change(self, key, old, new)
            for key, old in pairs
            if not (is_same(old, new := self.namespace.get(key, MISSING)) or _is_our_patch(old, new))
        ]

    def _new_keys(self) -> list[str]:
        if self.wanted == ():
            return []
        unwatched = [key for key in list(self.namespace) if key not in self.keys and key != _COPYREGS_NOTE]
        return [key for key in unwatched if self.wanted is None or key in self.wanted]

    def get(self, key: str) -> Any:
        return self.namespace.get(key, MISSING)

    def put(self, key: str, value: Any) -> None:
        if isinstance(self.holder, type):  # which keeps a cache of its attributes
            with contextlib.suppress(AttributeError):
                if value is MISSING:
                    type.__delattr__(self.holder, key)
                else:
                    type.__setattr__(self.holder, key, value)
        elif value is MISSING:
            self.namespace.pop(key, None)
        else:
            self.namespace[key] = value

    def path_to(self, key: str) -> str:
        return f"{self.path}.{key}".removeprefix("__main__.")


class Cell(Part):
    """A variable that a function shares with the one around it, or one of an object's `__slots__`."""

    def __init__(self, path: str, holder: Any, descriptor: Any) -> None:
        super().__init__(path, holder)
        self._descriptor = descriptor

    @property
    def value(self) -> Any:
        try:
            return self._descriptor.__get__(self.holder)
        except (ValueError, AttributeError):  # not assigned yet
            return MISSING

    def mark(self) -> None:
        self._marked = self.value

    def changes(self) -> list[Change]:
        if is_same(self._marked, now := self.value):
            return []
        return [Change(self, "value", self._marked, now)]

    def get(self, key: str) -> Any:
        return self.value

    def put(self, key: str, value: Any) -> None:
        if value is MISSING:
            self._descriptor.__delete__(self.holder)
        else:
            self._descriptor.__set__(self.holder, value)


class Numbers(Part):
    """The memory of an array, a tensor or another buffer."""

    way: type[Copy | Checksum | Pages] | None = Copy

    def __init__(self, path: str, holder: Any, span_of: Callable[[Any], range] = extent) -> None:
        super().__init__(path, holder)
        self._span_of = span_of

    @property
    def span(self) -> range:
        return self._span_of(self.holder)

    def mark(self) -> None:
        self._layout = self._read_layout()
        self.watch = self.way(self.span) if self.way else None
        if is_array(self.holder) and self.holder.dtype == object:
            self._objects = self.holder.copy()  # or a new object could come to lie at a freed one's address

    @property
    def has_pointers(self) -> bool:
        """Whether its bytes may be addresses, which mean nothing in another process."""
        if is_array(self.holder):
            return bool(self.holder.dtype.hasobject)
        if isinstance(self.holder, torch.Tensor):
            return False
        with memoryview(self.holder) as view:
            return view.format[-1] in "OPzZ}" or "&" in view.format

    def _read_layout(self) -> Any:
        """While this stays the same, the memory is where it was."""
        holder = self.holder
        if self._span_of is not extent:
            return self.span
        return holder.shape, holder.dtype, holder.data_ptr() if hasattr(holder, "data_ptr") else holder.strides

    def changes(self) -> list[Change]:
        if self._read_layout() != self._layout:
            return [Change(self)]
        if self.watch and self.watch.has_changed():
            return [Change(self, "values")]
        return []


def _is_our_patch(old: Any, new: Any) -> bool:
    """The cache may start at any batch, and what it patches gives the same results."""
    return type(new) is FunctionType and new.__globals__ is vars(patches) and vars(new).get("__wrapped__") is old


def is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in SCALARS and old == new)
