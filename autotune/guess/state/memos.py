"""The `functools` caches that loading calls. A worker notes its calls, and the trainer repeats them at their batch."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from autotune.dataset.contents import MISSING, SCALARS, entries_of
from autotune.dataset.generators import Generator, marks
from autotune.guess.state import parts
from autotune.guess.state.aliases import mutable_parts
from autotune.guess.state.records import Records

_WORD = ctypes.sizeof(ctypes.c_void_p)
# Following the order of use sends each call to the trainer, so it ends at so many entries, or calls in a batch.
_MOST_IN_ORDER = 256


@dataclass
class Call:
    """The first call of one batch with these arguments, or any call of a cache that evicts."""

    memo: parts.Memo
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    result: Any = None
    is_new: bool = False  # it was computed
    drew: bool = False
    is_in_order: bool = False  # among all calls of a cache that evicts


class Memos:
    """In a worker. A hit cannot be seen, so a cache of results that can be edited is emptied into a twin.

    So is one that evicts, since the order of its hits decides which older results the plain run still gets.
    """

    def __init__(self, memos: Iterable[parts.Memo], generators: list[Generator], records: Records) -> None:
        self.calls: list[Call] = []  # of the latest load
        self._memos = [memo for memo in memos if memo.holder.cache_parameters()["maxsize"] != 0]
        self._generators, self._records = generators, records
        self._twins: dict[parts.Memo, Any] = {}
        self._may_be_edited = {memo for memo in self._memos if has_editable_results(memo)}
        self._evicting: set[parts.Memo] = set()

    def during(self, load: Callable[[], Any]) -> Any:
        self.calls = []
        self._noted: set[tuple[parts.Memo, int]] = set()
        with contextlib.ExitStack() as stack:
            for memo in self._memos:
                if memo not in self._evicting and evicts(self._twins.get(memo, memo.holder)):
                    self._start_afresh(memo)
                if memo in self._may_be_edited or memo in self._evicting:
                    self._empty(memo)
                stack.enter_context(_missing_to(memo.holder, partial(self._on_miss, memo)))
            return load()

    def _start_afresh(self, memo: parts.Memo) -> None:
        """The plain run may have dropped what this worker inherited."""
        self._evicting.add(memo)
        self.forget(memo)

    def forget(self, memo: parts.Memo) -> None:
        self._twins.pop(memo, None)
        memo.holder.cache_clear()

    def _empty(self, memo: parts.Memo) -> None:
        if memo not in self._twins:
            twin = self._twins[memo] = functools.lru_cache(**memo.holder.cache_parameters())(memo.holder.__wrapped__)
            for key, result in entries_of(memo.holder).items():
                call_giving(result, twin, *_arguments_in(key, memo.holder))
        memo.holder.cache_clear()

    def _on_miss(self, memo: parts.Memo, /, *arguments: Any, **options: Any) -> Any:
        call, twin, before = Call(memo, arguments, options), self._twins.get(memo), marks(self._generators)
        misses = twin and twin.cache_info().misses
        call.result = (twin or memo.holder.__wrapped__)(*arguments, **options)
        call.is_new = twin is None or twin.cache_info().misses != misses
        call.drew = marks(self._generators) != before
        if memo not in self._may_be_edited and _is_editable([call.result]):
            self._may_be_edited.add(memo)
        if memo not in self._evicting or (memo, id(call.result)) not in self._noted or type(call.result) in SCALARS:
            self._noted.add((memo, id(call.result)))
            self._records.note_result((memo.path, len(self.calls)), call.result)
        self.calls.append(call)
        if memo in self._evicting and len(self.calls) < _MOST_IN_ORDER:
            call.is_in_order = True
            memo.holder.cache_clear()  # so that the next other call misses too
        return call.result


def evicts(memo: Any) -> bool:
    """Whether it is a small cache that has had to drop a result."""
    info = memo.cache_info()
    return bool(info.currsize == info.maxsize and info.maxsize < info.misses and info.maxsize <= _MOST_IN_ORDER)


def held_by(memo: Any) -> dict[Any, Any]:
    """Return its results by `key_for`. Unlike a call, this leaves their order alone."""
    return {key_for(*_arguments_in(key, memo)): result for key, result in entries_of(memo).items()}


def key_for(arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return arguments, tuple(options.items())


def has_editable_results(memo: parts.Memo) -> bool:
    return _is_editable(entries_of(memo.holder).values())


def _is_editable(results: Iterable[Any]) -> bool:
    return any(True for result in results if type(result) not in SCALARS for _ in mutable_parts(result))


def _arguments_in(key: Any, memo: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A key has the arguments, then a bare object and each name with its value, then perhaps the type of each value."""
    if type(key) is not tuple:
        return (key,), {}
    is_typed = memo.cache_parameters()["typed"]
    mark = next((at for at, one in enumerate(key) if type(one) is object), None)
    if mark is None:
        return key[: len(key) // (1 + is_typed)], {}
    named = (len(key) - 1 - mark * (1 + is_typed)) // (2 + is_typed)
    pairs = key[mark + 1 : mark + 1 + 2 * named]
    return key[:mark], dict(zip(pairs[::2], pairs[1::2], strict=True))


class _NotKept(Exception):
    """Ends a call that has missed, so that nothing is added."""


def call_giving(result: Any, memo: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Return what the cache holds for this call, or else `result`, which it then keeps unless that is MISSING."""
    thread = threading.get_ident()

    def give(*given: Any, **named: Any) -> Any:
        if threading.get_ident() != thread:
            return memo.__wrapped__(*given, **named)
        if result is MISSING:
            raise _NotKept
        return result

    with contextlib.suppress(_NotKept), _missing_to(memo, give):
        return memo(*arguments, **options)
    return MISSING


@contextlib.contextmanager
def _missing_to(memo: Any, function: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, a miss calls `function`. Only the C structure has the pointer that counts."""
    words = (ctypes.c_void_p * (type(memo).__basicsize__ // _WORD)).from_address(id(memo))
    at = list(words).index(id(memo.__wrapped__))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(function))
    try:
        words[at] = id(function)
        yield
    finally:
        words[at] = id(memo.__wrapped__)
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(function))
