"""Finding a stream's stages, by timing the functions that it calls during a batch."""

import functools
import gc
import inspect
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

from autotune.dataset.contents import SCALARS, is_library
from autotune.dataset.fetching import Ticket
from autotune.findings.finding import Finding
from autotune.guess.state.recording import NO_MODULE
from autotune.guess.stream.calls import NotData, packed
from autotune.guess.stream.fusing import decode_and_map
from autotune.guess.stream.stage import Place, Stage, StageGroup
from autotune.profiler.authors import Author, author_of

T = TypeVar("T")

# Checking a guess takes the trainer about half as long.
LEAST_CALL_SECONDS = 0.0006
# Data is read for its checksum in each call, at some 1 GB a second. That may take a quarter of what the call does.
_MOST_BYTES_A_SECOND, _MOST_ENTRIES = 250e6, 100_000
_TOO_MUCH = "too much data"
# Of the time that all stages must take together.
_LEAST_PART = 1 / 6
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NO_STAGES = ("__init__", "__new__", "<listcomp>", "<dictcomp>", "<setcomp>", "<module>")
# Futures, queues and pools all wait here.
_WAITING = threading.Condition.wait.__code__


@dataclass
class _Slow:
    """A call that took long enough."""

    frame: FrameType
    given: dict[Place, Any]
    began: float
    seconds: float


@dataclass
class _Candidate:
    """The slow calls of one function that have the same context."""

    first: _Slow
    seconds: float
    context: dict[Place, Any]
    classes: set[type]
    is_doubtful: bool  # its context may never come again

    @property
    def code(self) -> CodeType:
        return self.first.frame.f_code


class Discovery:
    """For one batch. A stage is a function that the script or a package wrote, or one that they call themselves."""

    def __init__(self, ruled_out: Collection[CodeType]) -> None:
        self._ruled_out = set(map(id, ruled_out))  # hashing code is slow
        self._slow: defaultdict[CodeType, list[_Slow]] = defaultdict(list)
        self._brief: defaultdict[CodeType, float] = defaultdict(float)  # the seconds of all other calls
        self._callers: defaultdict[CodeType, set[int]] = defaultdict(set)  # of slow calls, at any distance
        self._running: list[tuple[int, dict[Place, Any], float]] = []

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
        is_known = code is decode_and_map.__code__ or code is _WAITING
        if not is_known and not (
            code.co_flags & inspect.CO_OPTIMIZED  # or it is a class's body
            and _may_be_a_stage(frame.f_globals.get("__name__"), caller.f_globals.get("__name__"))
        ):
            return None
        frame.f_trace_lines = False
        self._running.append((id(code), _arguments_of(frame), time.perf_counter()))
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, _argument: Any) -> Any:
        if event == "return":
            _, given, began = self._running.pop()
            if (seconds := time.perf_counter() - began) >= LEAST_CALL_SECONDS and frame.f_code is not _WAITING:
                self._slow[frame.f_code].append(_Slow(frame, given, began, seconds))
                self._callers[frame.f_code].update(code for code, _, _ in self._running)
            else:
                self._brief[frame.f_code] += seconds
        return self._on_event

    def forget(self) -> None:
        """Its frames lead back to it and to the stream, which would then stay open after the loop has left."""
        self._slow.clear()

    def best(self, least_seconds: float, most_stages: int) -> StageGroup | None:
        """Return the one that took longest and those beside it, if together they took that long."""
        chosen: list[_Candidate] = []
        stages: dict[float, Stage] = {}  # by when each was first called
        for one in sorted(self._candidates(_LEAST_PART * least_seconds), key=lambda one: -one.seconds):
            if len(chosen) == most_stages:
                break
            if chosen and (one.is_doubtful or any(self._are_nested(one.code, other.code) for other in chosen)):
                continue
            if function := _function_of(one.first.frame):
                chosen.append(one)
                stages[one.first.began] = Stage(function, one.code, one.context, one.seconds)
        if sum(one.seconds for one in chosen) < least_seconds:
            return None
        classes = {kind for one in chosen for kind in one.classes}
        return StageGroup([stages[began] for began in sorted(stages)], classes)

    def _candidates(self, least_seconds: float) -> Iterator[_Candidate]:
        for calls in self._slow.values():
            if sum(one.seconds for one in calls) < least_seconds:
                continue
            classes: set[type] = set()
            fixed = {place: why for place in calls[0].given if (why := _why_no_data(calls, place, classes))}
            alike = defaultdict(list)
            for one in calls:
                alike[tuple(id(one.given.get(place)) for place in fixed)].append(one)
            for same in alike.values():
                if (seconds := sum(one.seconds for one in same)) >= least_seconds:
                    context = {place: same[0].given.get(place) for place in fixed}
                    is_doubtful = _TOO_MUCH in fixed.values() or len(alike) == len(calls) > 1
                    yield _Candidate(same[0], seconds, context, classes, is_doubtful)

    def _are_nested(self, one: CodeType, other: CodeType) -> bool:
        return id(one) in self._callers[other] or id(other) in self._callers[one]

    def why_none(self, least_seconds: float) -> Finding | None:
        """Return what took that long and is no stage, if that is the script's function or a wait for a thread."""
        for code, calls in self._slow.items():  # the innermost first
            if _is_the_scripts(code) and sum(one.seconds for one in calls) >= least_seconds:
                varying = (at for at, first in calls[0].given.items() if calls[-1].given.get(at) is not first)
                if what := next(filter(None, (_why_no_data(calls, place, set()) for place in varying)), None):
                    return Finding("stage_takes_no_data", stage=code.co_name, what=what)
        brief = {code: seconds for code, seconds in self._brief.items() if seconds >= least_seconds}
        if _WAITING in brief:
            return Finding("stream_waits_for_threads")
        if costliest := max(filter(_is_the_scripts, brief), key=brief.__getitem__, default=None):
            return Finding("stage_is_brief", stage=costliest.co_name, milliseconds=LEAST_CALL_SECONDS * 1000)
        return None


def why_strays(stage: Stage) -> Finding:
    """Only a function of the script's can be given other arguments."""
    if _is_the_scripts(stage.code):
        return Finding("stage_takes_no_data", stage=stage.name, what="a new object")
    return Finding("stream_has_no_stage")


def _is_the_scripts(code: CodeType) -> bool:
    return author_of(code.co_filename) is Author.USER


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


def _why_no_data(calls: list[_Slow], place: Place, classes: set[type]) -> str | None:
    """Return what the argument is, unless calls can be compared by its content."""
    call = calls[0]
    value = call.given[place]
    if type(value) in SCALARS:
        return None
    if callable(value) or (place == 0 and call.frame.f_code.co_varnames[0] == "self"):
        return f"a new {type(value).__name__}"
    if hasattr(value, "__dict__") and any(one.given.get(place) is value for one in calls[1:]):
        return f"one {type(value).__name__} or another"
    if type(value) in (list, dict, set) and len(value) > _MOST_ENTRIES:
        return _TOO_MUCH
    try:
        content = packed(value, classes)
    except NotData as error:
        return f"a new {error}"
    if len(content.skeleton) + content.buffer_bytes > _MOST_BYTES_A_SECOND * call.seconds:
        return _TOO_MUCH
    return None


def _function_of(frame: FrameType) -> FunctionType | None:
    """Before Python 3.11 a frame does not hold its function, and the whole heap is searched."""
    code, held = frame.f_code, gc.get_referents(frame)
    cells = set(map(id, held))
    if sys.version_info < (3, 11):
        gc.collect()  # a dead function may have the same code
        held = gc.get_referrers(code)
    alike = [one for one in held if type(one) is FunctionType and one.__code__ is code]
    return max(alike, key=lambda one: cells.issuperset(map(id, one.__closure__ or ())), default=None)
