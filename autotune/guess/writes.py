"""What loading wrote to memory in a worker, and doing the same in the trainer when that batch is delivered."""

import ctypes
import io
import linecache
from dataclasses import dataclass
from typing import Any, Literal

from autotune.dataset.contents import MISSING, SCALARS
from autotune.dataset.fetching import Ticket
from autotune.guess.evidence import Slot
from autotune.guess.state import parts
from autotune.guess.state.aliases import holds_a_generator, holds_a_handle, mutable_parts
from autotune.guess.state.code import Use, uses_of
from autotune.guess.state.fingerprint import fingerprint
from autotune.guess.state.memory import Copy
from autotune.guess.state.parts import Change, Part
from autotune.guess.state.reach import Reach
from autotune.guess.state.records import keys_in
from autotune.handover.packing import pack, refuse_reordered_sets, unpack

# What a write needs, to be right in a worker that has not seen the batches before its own:
#   memo      nothing, unless another worker has made another entry under this key;
#   addition  nothing, since loading never reads the container;
#   scratch   nothing, while no batch reads this attribute before it has assigned it;
#   in turn   that one worker loads every batch;
#   handle    nothing, and it stays in the worker;
#   real      that the trainer loads this batch itself;
#   tied      the same, since its value refers to an object that loading keeps.
Kind = Literal["memo", "addition", "scratch", "in turn", "handle", "real", "tied"]
_LEAST_DATA_LENGTH = 256


@dataclass
class Write:
    """One change, in a form that can travel."""

    slot: Slot
    path: str
    kind: Kind
    is_of_an_attribute: bool
    skeleton: bytes = b""
    buffers: tuple[bytearray, ...] = ()

    def value(self) -> Any:
        return unpack(self.skeleton, self.buffers)


class Sorter:
    """In a worker: tells what kind each change is."""

    def __init__(self, reach: Reach, local: set[Slot], watched: set[Slot], shared: list[range]) -> None:
        self._reach = reach
        self._local = set(local)
        self._watched = watched
        self._shared = shared
        self._uses: dict[Part, set[Use]] = {}

    def write_for(self, change: Change, ticket: Ticket) -> Write:
        kind, value = self.kind_of(change, ticket), change.new
        write = Write(change.slot, change.path, kind, change.is_of_an_attribute)
        if kind in ("handle", "real"):
            return write
        if isinstance(part := change.part, parts.Numbers) and isinstance(part.watch, Copy):
            value = len(part.span), part.watch.changed_blocks()
        try:
            refuse_reordered_sets(value)
            packed = pack(value, for_one_reader=False)
            write.skeleton, write.buffers = packed.skeleton, tuple(map(bytearray, packed.buffers))
        except Exception:  # whatever its own pickling raises
            write.kind = "handle" if kind == "memo" else "real"
        return write

    def kind_of(self, change: Change, ticket: Ticket) -> Kind:
        part = change.part
        if change.slot in self._local and not holds_a_generator(change.new):
            self._local.remove(change.slot)
            return "handle"
        if change.key is None or isinstance(part.holder, io.IOBase):
            return "real"
        if isinstance(part, parts.Numbers):
            is_shared = any(part.span.start in span for span in self._shared)
            if is_shared or part.has_pointers or not isinstance(part.watch, Copy):
                return "real"
            return "in turn"
        if change.new is MISSING:
            return "real"
        if change.slot in self._watched:
            return "scratch"
        if isinstance(part, parts.Container) and change.fills_a_gap:
            return self._kind_of_entry(part, change, ticket)
        # What is written into a new object later on would not be seen.
        if any(True for _ in mutable_parts(change.new)):
            return "real"
        return "in turn"

    def _kind_of_entry(self, part: parts.Container, change: Change, ticket: Ticket) -> Kind:
        if part.holder is linecache.cache:  # it removes entries only to load them again
            return "memo"
        if part not in self._uses:
            uses = {use for code in self._reach.codes.values() for name in part.names for use in uses_of(name, code)}
            self._uses[part] = uses or {"reads all"}
        uses = self._uses[part]
        if uses == {"adds"} and not isinstance(part, parts.Entries):
            return "addition"
        if holds_a_generator(change.new):
            return "real"
        if holds_a_handle(change.new) and isinstance(part, parts.Entries):
            return "handle"
        if "reads all" in uses or (isinstance(part, parts.Items) and change.old is MISSING):
            return "in turn"
        # A flag that one sample sets may be read for others.
        key = change.key if isinstance(part, parts.Items) else change.key[0]
        if _is_data(change.new) or key in keys_in(ticket):
            return "memo"
        return "in turn"


def _is_data(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return len(value) >= _LEAST_DATA_LENGTH
    return type(value) not in SCALARS


def conflicts(write: Write, part: Part) -> bool:
    """Whether the plain run, which knew what the earlier batches wrote, might have done otherwise."""
    if isinstance(part, parts.Numbers):
        return bool(write.value()[0] != len(part.span))
    if write.kind != "memo" or (present := _present(part, write.slot[1])) is MISSING:
        return False
    return not (_is_data(present) and fingerprint(present) == fingerprint(write.value()))


def may_be_edited_on_a_hit(write: Write, part: Part) -> bool:
    """Whether the plain run would have found this entry, where a hit could add to it."""
    if write.kind != "memo":
        return False
    present = _present(part, write.slot[1])
    return present is not MISSING and any(True for _ in mutable_parts(present))


def replay(write: Write, part: Part) -> None:
    key, value = write.slot[1], write.value()
    if isinstance(part, parts.Numbers):
        for offset, block in value[1].items():
            ctypes.memmove(part.span.start + offset, block, len(block))
    elif isinstance(part, parts.Items) and write.kind == "addition":
        part.put(len(part.holder), value)
    elif write.kind != "memo" or _present(part, key) is MISSING:
        part.put(key, value)


def _present(part: Part, key: Any) -> Any:
    value = part.get(key)
    if value is None:
        return MISSING
    return value


class AttributeWatch:
    """In a worker: stands in for an attribute on its class, to see whether a batch reads it before it assigns it."""

    def __init__(self, kind: type, name: str) -> None:
        self._name = name
        self._default = getattr(kind, name, MISSING)
        self.assigned: set[int] = set()  # the ids of instances
        self.read_first: set[int] = set()

    @classmethod
    def on(cls, kind: type, name: str) -> "AttributeWatch | None":
        """None if the class has a descriptor of that name, or cannot be changed."""
        present = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
        if isinstance(present, cls):
            return present
        if hasattr(type(present), "__get__"):
            return None
        try:
            type.__setattr__(kind, name, watch := cls(kind, name))
        except TypeError:
            return None
        return watch

    def __get__(self, instance: Any, _kind: type) -> Any:
        value = self._default
        if instance is not None:
            value = vars(instance).get(self._name, value)
            if id(instance) not in self.assigned:
                self.read_first.add(id(instance))
        if value is MISSING:
            raise AttributeError(self._name)
        return value

    def __set__(self, instance: Any, value: Any) -> None:
        self.assigned.add(id(instance))
        vars(instance)[self._name] = value

    def __delete__(self, instance: Any) -> None:
        self.__get__(instance, type(instance))
        vars(instance).pop(self._name, None)
