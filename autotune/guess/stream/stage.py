"""The functions that a stream spends its time in."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import CodeType, FunctionType
from typing import Any

from autotune.dataset.contents import MISSING
from autotune.guess.state.reach import Reach
from autotune.guess.stream.calls import Call

Place = int | str  # of an argument: its position, or its keyword


class StageReach(Reach):
    """What a stream's own loop reads and writes, such as its position, is none of the stage's."""

    not_for_loading = Reach.not_for_loading | {"__iter__", "__next__"}


@dataclass
class Stage:
    """A function, with the arguments that are the same objects in each call, such as `self`."""

    function: FunctionType
    code: CodeType  # its own
    context: dict[Place, Any]
    seconds: float  # of the batch in which it was found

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
        return held | {self.name: self.real}

    def weakly(self) -> Callable[[], "Stage | None"]:
        """Return a way back to it that keeps no dataset alive."""
        try:
            function, code, seconds = weakref.ref(self.function), self.code, self.seconds
            context = {place: weakref.ref(one) for place, one in self.context.items()}
        except TypeError:
            return lambda: None

        def recall() -> Stage | None:
            held = {place: reference() for place, reference in context.items()}
            if (alive := function()) is None or any(one is None for one in held.values()):
                return None
            return Stage(alive, code, held, seconds)

        return recall


@dataclass
class StageGroup:
    """The stages that the same workers run ahead, in the order of their first calls. None calls another."""

    stages: list[Stage]
    classes: set[type]  # the script's own, which their other arguments have held
    strays: int = 0  # calls of their functions with another context, or with more than data

    def __len__(self) -> int:
        return len(self.stages)

    @property
    def roots(self) -> dict[str, Any]:
        roots: dict[str, Any] = {}
        for number, stage in enumerate(self.stages, 1):
            for name, root in stage.roots.items():
                if roots.setdefault(name, root) is not root:
                    roots[f"{name} (no. {number})"] = root
        return roots | {kind.__name__: kind for kind in self.classes}

    def run(self, call: Call) -> Any:
        return self.stages[call.stage].real(*call.arguments, **call.options)

    def call_with(self, number: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> Call | None:
        """None for a call of the same function that is not that stage's."""
        given: dict[Place, Any] = dict(enumerate(arguments)) | options
        if any(given.pop(place, MISSING) is not one for place, one in self.stages[number].context.items()):
            return None
        try:
            return Call(number, arguments, options, list(given.values()), self.classes)
        except Exception:  # it is no data, or we have failed to read it
            return None

    def only_costliest(self, count: int) -> "StageGroup":
        kept = set(map(id, sorted(self.stages, key=lambda one: -one.seconds)[:count]))
        return replace(self, stages=[one for one in self.stages if id(one) in kept], strays=0)

    def weakly(self) -> Callable[[], "StageGroup | None"]:
        """Return a way back to it that keeps no dataset alive."""
        recalls, classes = [one.weakly() for one in self.stages], self.classes

        def recall() -> StageGroup | None:
            stages = [stage for one in recalls if (stage := one())]
            if len(stages) < len(recalls):
                return None
            return StageGroup(stages, classes)

        return recall
