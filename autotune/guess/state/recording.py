"""Recording the code that loading runs, and keeping a later load within it."""

import dis
import functools
import marshal
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from autotune.dataset.contents import is_library
from autotune.guess.state.code import NAMED_LOADS, instructions_of, seedings_in

T = TypeVar("T")
Tracer = Callable[[FrameType, str, Any], Any]
Step = tuple[int, int]  # a code object's id, and the offset of an instruction in it

# What runs beneath these is not the dataset's doing: a first import, or the script's own log handlers.
_NOT_LOADING = frozenset(("importlib._bootstrap", "_frozen_importlib", "logging", "warnings", "_py_warnings"))
# Tracing takes 0.2 microseconds an instruction. Loading that runs more Python than this gains nothing from a thread.
_MOST_STEPS = 50_000
_OUTPUT = frozenset(("print", "stdout", "stderr", "write", "warn"))
_EDITS = frozenset(("add", "add_", "update", "extend", "setdefault", "discard", "pop", "clear"))
NO_MODULE = "<exec>"  # such code is the script's own


class PackedCode(NamedTuple):
    """A code object on its way to another process."""

    identity: int  # which is the same on both sides of a fork
    module: str
    marshalled: bytes


@dataclass
class Recording:
    """What ran while some batches were loaded."""

    codes: dict[int, tuple[CodeType, dict[str, Any]]] = field(default_factory=dict)  # by id, with their globals
    steps: set[Step] = field(default_factory=set)  # outside the common libraries
    has_all_steps: bool = True
    has_logged: bool = False

    def of(self, load: Callable[[], T], most_steps: int = _MOST_STEPS, modules: Collection[str] | None = None) -> T:
        """Call `load`, and be filled meanwhile. With `modules`, only their steps count, and the rest runs faster."""
        tracer = _Tracer(self.steps.add, self._note_call, most_steps)
        try:
            return tracer.run(load, modules)
        finally:
            self.has_all_steps &= tracer.count <= most_steps

    def _note_call(self, frame: FrameType, is_loading: bool) -> None:
        if is_loading:
            self.codes[id(frame.f_code)] = frame.f_code, frame.f_globals
        else:
            self.has_logged |= frame.f_code.co_name in ("handle", "_showwarnmsg")

    def add(self, other: "Recording") -> None:
        self.codes |= other.codes
        self.steps |= other.steps

    def packed(self) -> list[PackedCode]:
        return [
            PackedCode(identity, str(namespace.get("__name__")), marshal.dumps(code))
            for identity, (code, namespace) in self.codes.items()
        ]

    def add_from_a_fork(self, codes: list[PackedCode]) -> None:
        for one in codes:
            if module := sys.modules.get(one.module):
                copy = marshal.loads(one.marshalled)
                self.codes[one.identity] = self.codes[id(copy)] = copy, vars(module)

    @property
    def modules(self) -> set[str]:
        return {str(namespace.get("__name__")) for _, namespace in self.codes.values()}

    @property
    def has_seeded(self) -> bool:
        """Whether a step has seeded a global generator."""
        seedings = ((identity, at) for identity, (code, _) in self.codes.items() for at in seedings_in(code))
        return not self.steps.isdisjoint(seedings)

    def may_have_effects(self, attributes: Collection[str]) -> bool:
        """Whether a step prints, or writes to one of these. Adding 0 to a count changes nothing only this once."""
        if self.has_logged:
            return True
        for identity in {identity for identity, _ in self.steps} & self.codes.keys():
            for earlier, step in pairwise(instructions_of(self.codes[identity][0])):
                if (identity, step.offset) in self.steps and _may_have_effect(earlier, step, attributes):
                    return True
        return False


def _may_have_effect(earlier: dis.Instruction, step: dis.Instruction, attributes: Collection[str]) -> bool:
    if step.opname in ("STORE_ATTR", "STORE_GLOBAL"):
        return step.argval in attributes
    if step.opname == "STORE_SUBSCR":
        return earlier.opname in ("SWAP", "ROT_THREE")  # as in `counts[key] += more`
    if step.opname not in NAMED_LOADS:
        return False
    is_edit = step.argval in _EDITS and earlier.opname in NAMED_LOADS and earlier.argval in attributes
    return is_edit or step.argval in _OUTPUT


class NewCode(BaseException):
    """Ends a load that is about to run an instruction that was not recorded. `except Exception` lets it pass."""


def within(recording: Recording, load: Callable[[], T]) -> T:
    """Call `load`, which may take only the steps that were recorded."""

    def check(step: Step) -> None:
        if step not in recording.steps:
            raise NewCode

    def check_call(frame: FrameType, is_loading: bool) -> None:
        if not is_loading and frame.f_code.co_name in ("handle", "_showwarnmsg"):
            raise NewCode

    tracer = _Tracer(check, check_call, _MOST_STEPS)
    result = tracer.run(load)
    if tracer.count > _MOST_STEPS:
        raise NewCode
    return result


class _Tracer:
    """Tells of each call, and of each instruction outside the common libraries, in the thread that runs it."""

    def __init__(
        self, on_step: Callable[[Step], None], on_call: Callable[[FrameType, bool], None], most_steps: int
    ) -> None:
        self.count, self._most_steps = 0, most_steps
        self._on_step = on_step
        self._on_call = on_call
        self._is_loading = True
        self._last_called: FrameType | None = None

    def run(self, load: Callable[[], T], modules: Collection[str] | None = None) -> T:
        def within_modules(frame: FrameType, event: str, argument: Any) -> Tracer | None:
            if frame.f_globals.get("__name__") in (modules or ()) and self.count <= self._most_steps:
                return self._call(frame, event, argument)
            return None

        earlier = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 traces none unless some frame asked before
        sys.settrace(self._call if modules is None else within_modules)
        try:
            return load()
        finally:
            sys.settrace(earlier)
            self._last_called = None

    def _call(self, frame: FrameType, _event: str, _argument: Any) -> Tracer | None:
        if self.count > self._most_steps and frame is self._last_called:  # a generator that goes on
            return None
        module, self._last_called = frame.f_globals.get("__name__", NO_MODULE), frame
        if self._is_loading and module in _NOT_LOADING:
            self._is_loading, frame.f_trace_lines = False, False
            self._on_call(frame, False)
            return self._until_return
        self._on_call(frame, self._is_loading)
        if not self._is_loading or _is_library(module) or self.count > self._most_steps:
            return None
        # Asked for once a frame, because both `f_code` and `id` call the audit hooks.
        step = functools.partial(self._step, id(frame.f_code))
        frame.f_trace = step  # from Python 3.13, the next line works only after this one
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return step

    def _step(self, code_id: int, frame: FrameType, event: str, _argument: Any) -> Tracer | None:
        if event == "opcode":
            self.count += 1
            self._on_step((code_id, frame.f_lasti))
        if self.count > self._most_steps:
            frame.f_trace = None
        return frame.f_trace

    def _until_return(self, _frame: FrameType, event: str, _argument: Any) -> Tracer:
        self._is_loading = event == "return"
        return self._until_return


_is_library = functools.cache(is_library)
