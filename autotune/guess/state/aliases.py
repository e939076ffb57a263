"""Whether a value holds objects or memory that something else keeps too. A copy of it would lose that tie."""

import bisect
import io
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

import torch

from autotune.dataset.contents import SCALARS
from autotune.dataset.generators import generator_in
from autotune.dataset.raw import extent, is_array
from autotune.guess.state import natives, parts
from autotune.guess.state.fingerprint import members_of
from autotune.guess.state.reach import Reach


class Owned:
    """The objects and the memory that loading keeps."""

    def __init__(self, reach: Reach) -> None:
        self._paths = {id(part.holder): path for path, part in reach.parts.items()}
        self._paths |= {id(slot.holder): slot.path.rpartition(".")[0] for slot in reach.of_type(parts.Cell)}
        spans = sorted(
            (span.start, span.stop, part.path) for part in reach.of_type(parts.Numbers) if (span := part.span)
        )
        self._starts = [start for start, _, _ in spans]
        self._furthest: list[tuple[int, str]] = list(accumulate(((stop, path) for _, stop, path in spans), max))
        self.start_batch()

    def start_batch(self) -> None:
        """Forget what was added for the last one."""
        self._added_paths: dict[int, tuple[Any, str]] = {}
        self._added_spans: list[tuple[range, str]] = []

    def add(self, path: str, objects: Iterable[Any]) -> None:
        """Further ones that loading keeps, which the walk did not see."""
        for one in objects:
            self._added_paths[id(one)] = one, path
            if type(one) not in (dict, list) and (span := extent(one)):
                self._added_spans.append((span, path))

    def shared_with(self, value: Any) -> str | None:
        """Return the path of what `value` shares."""
        for part in mutable_parts(value):
            if id(part) in self._paths:
                return self._paths[id(part)]
            if id(part) in self._added_paths:
                return self._added_paths[id(part)][1]
            if (span := extent(part)) and (path := self._overlapped_by(span)):
                return path
        return None

    def _overlapped_by(self, span: range) -> str | None:
        at = bisect.bisect_left(self._starts, span.stop)
        if at and self._furthest[at - 1][0] > span.start:
            return self._furthest[at - 1][1]
        return next((path for one, path in self._added_spans if one.start < span.stop and span.start < one.stop), None)


def mutable_parts(value: Any) -> Iterator[Any]:
    """Yield it and all within it, as far as they can be edited in place."""
    waiting, seen = [value], set()
    while waiting:
        one = waiting.pop()
        if id(one) in seen or natives.is_constant(one) or (callable(one) and not isinstance(one, torch.nn.Module)):
            continue
        seen.add(id(one))
        if not isinstance(one, tuple | frozenset):
            yield one
        if not is_array(one):
            waiting += _unless_scalars(members_of(one))


def _unless_scalars(values: list[Any]) -> Iterable[Any]:
    if set(map(type, values)).issubset(SCALARS):
        return ()
    return values


def holds_a_handle(value: Any) -> bool:
    """Whether it has an open file, a connection or another native object within it."""
    return any(_is_handle(one) for one in mutable_parts(value))


def _is_handle(value: Any) -> bool:
    if isinstance(value, list | dict | set | bytearray | deque | torch.Tensor) or _advances(value):
        return False
    if is_array(value):
        return type(value).__name__ == "memmap"
    return isinstance(value, io.IOBase) or natives.is_native(type(value))


def holds_a_generator(value: Any) -> bool:
    """Whether it has a random generator or an iterator within it, of which each process would advance a copy."""
    return any(map(_advances, mutable_parts(value)))


def _advances(value: Any) -> bool:
    kind = type(value)
    is_an_iterator = kind.__module__ in ("builtins", "itertools", "collections", "_csv") and hasattr(kind, "__next__")
    return is_an_iterator or generator_in("", value) is not None
