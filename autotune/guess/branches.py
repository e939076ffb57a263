"""Keeping a worker within the branches that rehearsals have run, where loading has state that no check can read."""

from collections.abc import Container
from types import CodeType, FunctionType

from autotune.cache.parts import keep_nothing_of_this
from autotune.dataset.traps import Branch, branches_of, with_traps, without_traps
from autotune.guess.state.reach import Reach
from autotune.guess.state.recording import Recording
from autotune.guess.state.tripwires import unpatched


class Branches:
    """A worker's, for as long as it lives. A rare branch might move a cursor there, and leave the trainer's behind."""

    def __init__(self) -> None:
        self.entered: set[Branch] = set()  # since `clear`
        self._functions: list[FunctionType] = []

    def lay_traps(self, reach: Reach, rehearsed: Container[object]) -> None:
        """Until `clear`."""
        self._functions = list(set(map(unpatched, reach.own_functions)))
        for function in self._functions:
            function.__code__ = with_traps(function.__code__, rehearsed, self._on_entry)

    def clear(self) -> None:
        for function in self._functions:
            function.__code__ = without_traps(function.__code__)
        self.entered, self._functions = set(), []

    def _on_entry(self, branch: Branch) -> None:
        self.entered.add(branch)
        keep_nothing_of_this()  # a bare `except` may go on


def branches_run(recording: Recording) -> set[Branch]:
    codes: dict[int, CodeType] = {identity: code for identity, (code, _) in recording.codes.items()}
    return {
        branch
        for identity in {identity for identity, _ in recording.steps} & codes.keys()
        for branch in branches_of(codes[identity])
        if any((identity, offset) in recording.steps for offset in range(branch.start, branch.end, 2))
    }
