"""A batch's calls of `functools` caches, on their way from a worker to the trainer."""

import contextlib
import io
import pickle
from collections import Counter
from dataclasses import dataclass
from typing import Any

from autotune.dataset.contents import MISSING
from autotune.guess.state import natives
from autotune.guess.state.aliases import holds_a_handle
from autotune.guess.state.memos import Call, call_giving, evicts, held_by, key_for
from autotune.guess.state.reach import Reach
from autotune.handover.packing import pack, refuse_reordered_sets, unpack
from autotune.units import MB

# A cache with a limit may drop a result at once, so a larger one is not worth sending.
_MOST_BYTES_FOR_A_LIMITED_CACHE = 16 * MB
# The trainer may have dropped what a worker still holds, so a result up to this size travels with each call.
_MOST_BYTES_SENT_AGAIN = 64_000


@dataclass
class SentCall:
    """One call. It has a result if the worker computed one that can travel."""

    path: str
    pickled_arguments: bytes
    skeleton: bytes = b""
    buffers: tuple[bytearray, ...] = ()

    def result(self) -> Any:
        if not self.skeleton:
            return MISSING
        return unpack(self.skeleton, self.buffers)


class Sender:
    """In a worker. An argument that loading reaches, such as `self`, goes by its path."""

    def __init__(self, reach: Reach) -> None:
        self._paths = {id(part.holder): path for path, part in reach.parts.items() if part.holder is not None}
        self._with_large_results: set[str] = set()

    def sent(self, calls: list[Call]) -> list[SentCall] | str:
        """Return them, or the path of a cache whose key the trainer could not make."""
        sent, later = [], Counter(call.memo for call in calls)
        for call in calls:
            later[call.memo] -= 1
            if (arguments := self._pickled_arguments(call)) is None:
                return call.memo.path
            sent.append(one := SentCall(call.memo.path, arguments))
            limit = call.memo.holder.cache_parameters()["maxsize"]
            is_needed = call.is_new and (limit is None or later[call.memo] < limit)
            is_needed |= call.is_in_order and one.path not in self._with_large_results
            if is_needed and not holds_a_handle(call.result):
                _add_result(one, call.result, is_limited=limit is not None)
                if not 0 < len(one.skeleton) + sum(map(len, one.buffers)) <= _MOST_BYTES_SENT_AGAIN:
                    self._with_large_results.add(one.path)
        return sent

    def _pickled_arguments(self, call: Call) -> bytes | None:
        if any(self._is_known_only_here(one) for one in (*call.arguments, *call.options.values())):
            return None
        pickler: Any = _ByPath(file := io.BytesIO())
        pickler.paths = self._paths
        try:
            pickler.dump((call.arguments, call.options))
        except Exception:  # whatever its own pickling raises
            return None
        return file.getvalue()

    def _is_known_only_here(self, value: Any) -> bool:
        kind: Any = type(value)
        goes_by_identity = kind.__eq__ is object.__eq__ and not (natives.is_constant(value) or callable(value))
        return goes_by_identity and id(value) not in self._paths


class _ByPath(pickle.Pickler):
    """Writes a path in place of each object that has one."""

    paths: dict[int, str]

    def persistent_id(self, value: Any) -> str | None:
        return self.paths.get(id(value))


def _add_result(call: SentCall, result: Any, *, is_limited: bool) -> None:
    with contextlib.suppress(Exception):  # whatever its own pickling raises, it then stays here as a handle does
        refuse_reordered_sets(result)
        packed = pack(result, for_one_reader=False)
        if not is_limited or len(packed.skeleton) + packed.buffer_bytes <= _MOST_BYTES_FOR_A_LIMITED_CACHE:
            call.skeleton, call.buffers = packed.skeleton, tuple(map(bytearray, packed.buffers))


class _FromPaths(pickle.Unpickler):
    """Reads what `_ByPath` wrote."""

    reach: Reach

    def persistent_load(self, path: str) -> Any:
        return self.reach.parts[path].holder


def _arguments_of(call: SentCall, reach: Reach) -> Any:
    reader = _FromPaths(io.BytesIO(call.pickled_arguments))
    reader.reach = reach
    return reader.load()


def results_here(calls: list[SentCall], reach: Reach) -> list[Any]:
    """In the trainer: return what its caches hold for each, or MISSING."""
    memos = {call.path: reach.parts[call.path].holder for call in calls}
    held = {path: held_by(memo) for path, memo in memos.items() if evicts(memo)}
    results = []
    for call in calls:
        arguments = _arguments_of(call, reach)
        if call.path in held:
            results.append(held[call.path].get(key_for(*arguments), MISSING))
        else:
            results.append(call_giving(MISSING, memos[call.path], *arguments))
    return results


def repeat(call: SentCall, reach: Reach) -> None:
    """In the trainer, whose cache keeps the result if it has none."""
    call_giving(call.result(), reach.parts[call.path].holder, *_arguments_of(call, reach))
