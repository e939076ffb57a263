"""The function that a stream spends its time in, and diverting the calls to it."""

import contextlib
import functools
import inspect
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

from autotune.dataset.contents import MISSING
from autotune.guess.state.reach import Reach
from autotune.guess.stream.calls import Call

Place = int | str  # of an argument: its position, or its keyword
_PLACEHOLDER = "the diversion"


class StageReach(Reach):
    """What a stream's own loop reads and writes, such as its position, is none of the stage's."""

    not_for_loading = Reach.not_for_loading | {"__iter__", "__next__"}


@dataclass
class Stage:
    """A function, with the arguments that are the same objects in each call, such as `self`."""

    function: FunctionType
    code: CodeType  # its own
    context: dict[Place, Any]
    classes: set[type]  # the script's own, which its other arguments have held
    strays: int = 0  # calls of the function with another context, or with more than data

    @property
    def name(self) -> str:
        return self.function.__qualname__.rpartition("<locals>.")[2]

    @functools.cached_property
    def real(self) -> FunctionType:
        """A twin that is never diverted."""
        function = self.function
        twin = FunctionType(
            self.code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin

    @property
    def roots(self) -> dict[str, Any]:
        names: dict[Place, str] = dict(enumerate(self.code.co_varnames[: self.code.co_argcount]))
        held = {str(names.get(place, f"argument {place}")): one for place, one in self.context.items()}
        return held | {self.name: self.real} | {kind.__name__: kind for kind in self.classes}

    def run(self, call: Call) -> Any:
        return self.real(*call.arguments, **call.options)

    def call_with(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Call | None:
        """None for a call of the same function that is not this stage's."""
        given: dict[Place, Any] = dict(enumerate(arguments)) | options
        if any(given.pop(place, MISSING) is not one for place, one in self.context.items()):
            return None
        try:
            return Call(arguments, options, list(given.values()), self.classes)
        except Exception:  # it is no data, or we have failed to read it
            return None

    @contextlib.contextmanager
    def diverted(self, answer: Callable[[Call], Any]) -> Iterator[None]:
        """Meanwhile, `answer` takes this thread's calls. The function stays the object that everything holds."""
        if self.function.__code__ is not self.code:  # another stream has it, or it was reloaded
            yield
            return
        blank = _trampoline(self.code)
        diversion = _Diversion(self, answer)
        constants = tuple(diversion if one == _PLACEHOLDER else one for one in blank.co_consts)
        self.function.__code__ = blank.replace(co_consts=constants)
        try:
            yield
        finally:
            self.function.__code__ = self.code
            diversion.end()

    def weakly(self) -> Callable[[], "Stage | None"]:
        """Return a way back to it that keeps no dataset alive."""
        try:
            function, code, classes = weakref.ref(self.function), self.code, self.classes
            context = {place: weakref.ref(one) for place, one in self.context.items()}
        except TypeError:
            return lambda: None

        def recall() -> Stage | None:
            held = {place: reference() for place, reference in context.items()}
            if (alive := function()) is None or any(one is None for one in held.values()):
                return None
            return Stage(alive, code, held, classes)

        return recall


class _Diversion:
    """Calls from other threads and processes, and those within a call, go straight on."""

    def __init__(self, stage: Stage, answer: Callable[[Call], Any]) -> None:
        self._stage = stage
        self._answer = answer
        self._thread: tuple[int, int] | None = os.getpid(), threading.get_ident()

    def end(self) -> None:
        """The collector does not look into code objects, so a cycle through ours would keep the stream open."""
        self._thread = None
        del self._answer

    def take(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        thread = self._thread
        if thread != (os.getpid(), threading.get_ident()):
            return self._stage.real(*arguments, **options)
        if (call := self._stage.call_with(arguments, options)) is None:
            self._stage.strays += 1
            return self._stage.real(*arguments, **options)
        caller = sys._getframe(1).f_back
        is_in_datasets = caller is not None and caller.f_globals.get("__name__") == "datasets.iterable_dataset"
        call.is_read_as_a_dict = is_in_datasets and caller.f_code.co_name == "apply_function"  # type: ignore[union-attr]
        call.ticket += (call.is_read_as_a_dict, *options)
        self._thread = None
        try:
            return self._answer(call)
        finally:
            self._thread = thread


@functools.lru_cache(64)
def _trampoline(code: CodeType) -> CodeType:
    """Return code with the same parameters and cells, which hands its arguments to a constant."""
    names, rest, keywords = inspect.getargs(code)
    positional = [*names[: code.co_argcount], *([f"*{rest}"] if rest else [])]
    named = [*(f"{name!r}: {name}" for name in names[code.co_argcount :]), *([f"**{keywords}"] if keywords else [])]
    signature = inspect.signature(FunctionType(code, {}, closure=tuple(map(CellType, code.co_freevars))))
    cells = ", ".join(code.co_freevars)
    source = f"""def outer({cells}):
        def stage{signature}:
            if False: ({cells})
            return {_PLACEHOLDER!r}.take(({"".join(f"{one}, " for one in positional)}), {{{", ".join(named)}}})"""
    outer, *_ = compile(source, "<autotune>", "exec").co_consts
    return next(one for one in outer.co_consts if type(one) is CodeType)
