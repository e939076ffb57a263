"""Diverting the calls to a stream's stages. Each function stays the object that everything holds."""

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from autotune.guess.stream.calls import Call
from autotune.guess.stream.stage import StageGroup

_PLACEHOLDER = "the diversion"


@contextlib.contextmanager
def diverted(group: StageGroup, answer: Callable[[Call], Any]) -> Iterator[None]:
    """Meanwhile, `answer` takes this thread's calls."""
    diversion = _Diversion(group, answer)
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(diversion.end)
        for stage in group.stages:
            if stage.function.__code__ is not stage.code:  # an earlier stage or another stream has it, or a reload
                continue
            numbers = [number for number, one in enumerate(group.stages) if one.function is stage.function]
            blank, take = _trampoline(stage.code), functools.partial(diversion.take, numbers)
            constants = tuple(take if one == _PLACEHOLDER else one for one in blank.co_consts)
            afterwards.callback(setattr, stage.function, "__code__", stage.code)
            stage.function.__code__ = blank.replace(co_consts=constants)
        yield


class _Diversion:
    """Calls from other threads and processes, and those within a call, go straight on."""

    def __init__(self, group: StageGroup, answer: Callable[[Call], Any]) -> None:
        self._group = group
        self._answer = answer
        self._thread: tuple[int, int] | None = os.getpid(), threading.get_ident()

    def end(self) -> None:
        """The collector does not look into code objects, so a cycle through ours would keep the stream open."""
        self._thread = None
        del self._answer

    def take(self, numbers: list[int], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """`numbers` are those of the stages that share the function."""
        group, thread = self._group, self._thread
        real = group.stages[numbers[0]].real
        if thread != (os.getpid(), threading.get_ident()):
            return real(*arguments, **options)
        call = next(filter(None, (group.call_with(number, arguments, options) for number in numbers)), None)
        if call is None:
            group.strays += 1
            return real(*arguments, **options)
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
            return {_PLACEHOLDER!r}.__call__(({"".join(f"{one}, " for one in positional)}), {{{", ".join(named)}}})"""
    outer, *_ = compile(source, "<autotune>", "exec").co_consts
    return next(one for one in outer.co_consts if type(one) is CodeType)
