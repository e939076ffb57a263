"""Finding a stream's stage, by timing the functions that it calls during a batch."""

import functools
import gc
import inspect
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

from autotune.dataset.contents import SCALARS, is_library
from autotune.dataset.fetching import Ticket
from autotune.guess.state.code import NO_MODULE
from autotune.guess.stream.calls import NotData, packed
from autotune.guess.stream.fusing import decode_and_map
from autotune.guess.stream.stage import Place, Stage

T = TypeVar("T")

# Checking a guess takes the trainer about half as long.
LEAST_CALL_SECONDS = 0.0006
# Data is read for its checksum in each call, at some 1 GB a second. That may take a quarter of what the call does.
_MOST_BYTES_A_SECOND, _MOST_ENTRIES = 250e6, 100_000
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NO_STAGES = ("__init__", "__new__", "<listcomp>", "<dictcomp>", "<setcomp>", "<module>")


@dataclass
class _Slow:
    """A call that took long enough."""

    frame: FrameType
    given: dict[Place, Any]
    seconds: float


class Discovery:
    """For one batch. A stage is a function that the script or a package wrote, or one that they call themselves."""

    def __init__(self, ruled_out: Collection[CodeType]) -> None:
        self._ruled_out = set(map(id, ruled_out))  # hashing code is slow
        self._slow: defaultdict[CodeType, list[_Slow]] = defaultdict(list)
        self._running: list[tuple[dict[Place, Any], float]] = []

    def of(self, fetch: Callable[[Ticket], T], ticket: Ticket) -> T:
        """Call `fetch`, and be filled meanwhile."""
        earlier = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            return fetch(ticket)
        finally:
            sys.settrace(earlier)

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        code, caller = frame.f_code, frame.f_back
        if code.co_flags & _RESUMABLE or code.co_name in _NO_STAGES or id(code) in self._ruled_out or caller is None:
            return None
        if code is not decode_and_map.__code__ and not (
            code.co_flags & inspect.CO_OPTIMIZED  # or it is a class's body
            and _may_be_a_stage(frame.f_globals.get("__name__"), caller.f_globals.get("__name__"))
        ):
            return None
        frame.f_trace_lines = False
        self._running.append((_arguments_of(frame), time.perf_counter()))
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, _argument: Any) -> Any:
        if event == "return":
            given, began = self._running.pop()
            if (seconds := time.perf_counter() - began) >= LEAST_CALL_SECONDS:
                self._slow[frame.f_code].append(_Slow(frame, given, seconds))
        return self._on_event

    def best(self, least_seconds: float) -> Stage | None:
        """Return the one that took longest, if it took that long."""
        found: list[tuple[float, _Slow, dict[Place, Any], set[type]]] = []
        for calls in self._slow.values():
            if sum(one.seconds for one in calls) < least_seconds:
                continue
            classes: set[type] = set()
            fixed = [place for place in calls[0].given if not _is_data(calls, place, classes)]
            alike = defaultdict(list)
            for one in calls:
                alike[tuple(id(one.given.get(place)) for place in fixed)].append(one)
            most = max(alike.values(), key=lambda group: sum(one.seconds for one in group))
            context = {place: most[0].given.get(place) for place in fixed}
            found.append((sum(one.seconds for one in most), most[0], context, classes))
        for seconds, call, context, classes in sorted(found, key=lambda one: -one[0]):
            if seconds >= least_seconds and (function := _function_of(call.frame)):
                return Stage(function, call.frame.f_code, context, classes)
        return None


@functools.cache
def _may_be_a_stage(module: str | None, callers: str | None) -> bool:
    module, callers = module or NO_MODULE, callers or NO_MODULE
    return not (module.startswith("autotune.") or (is_library(module) and is_library(callers)))


def _arguments_of(frame: FrameType) -> dict[Place, Any]:
    code, values = frame.f_code, frame.f_locals
    names = iter(code.co_varnames)
    positional = [values[next(names)] for _ in range(code.co_argcount)]
    named = {name: values[name] for _, name in zip(range(code.co_kwonlyargcount), names, strict=False)}
    if code.co_flags & inspect.CO_VARARGS:
        positional += values[next(names)]
    if code.co_flags & inspect.CO_VARKEYWORDS:
        named |= values[next(names)]
    return dict(enumerate(positional)) | named


def _is_data(calls: list[_Slow], place: Place, classes: set[type]) -> bool:
    call = calls[0]
    value = call.given[place]
    if type(value) in SCALARS:
        return True
    if callable(value) or (place == 0 and call.frame.f_code.co_varnames[0] == "self"):
        return False
    if hasattr(value, "__dict__") and any(one.given.get(place) is value for one in calls[1:]):
        return False
    if type(value) in (list, dict, set) and len(value) > _MOST_ENTRIES:
        return False
    try:
        content = packed(value, classes)
    except NotData:
        return False
    return len(content.skeleton) + content.buffer_bytes <= _MOST_BYTES_A_SECOND * call.seconds


def _function_of(frame: FrameType) -> FunctionType | None:
    """Before Python 3.11 a frame does not hold its function, and the whole heap is searched."""
    code, held = frame.f_code, gc.get_referents(frame)
    cells = set(map(id, held))
    if sys.version_info < (3, 11):
        gc.collect()  # a dead function may have the same code
        held = gc.get_referrers(code)
    alike = [one for one in held if type(one) is FunctionType and one.__code__ is code]
    return max(alike, key=lambda one: cells.issuperset(map(id, one.__closure__ or ())), default=None)
