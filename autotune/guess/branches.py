"""Keeping a worker within the branches that rehearsals have run, where loading has state that no check can read."""

from collections.abc import Container, Iterable
from types import CodeType, FunctionType
from typing import Any

from autotune.cache.parts import keep_nothing_of_this
from autotune.dataset.fetching import Fetch, Ticket
from autotune.dataset.traps import Branch, Trap, branches_of, with_traps, without_traps
from autotune.guess.state.recording import Recording
from autotune.guess.state.tripwires import unpatched


class Branches:
    """In a worker. A rare branch might move a cursor there, and leave the trainer's behind."""

    def __init__(self, functions: Iterable[FunctionType], rehearsed: Container[object]) -> None:
        self.entered: set[Branch] = set()  # though they were not rehearsed
        self._trapped = {one: with_traps(one.__code__, rehearsed, self._on_entry) for one in map(unpatched, functions)}

    def fetch(self, fetch: Fetch, ticket: Ticket) -> Any:
        """Return the batch, unless it enters another branch. The sampler and the hand-over may run any of them."""
        for function, code in self._trapped.items():
            if function.__code__ is without_traps(code):  # a stream's stage may have been diverted
                function.__code__ = code
        try:
            return fetch(ticket)
        except Trap:
            return None
        finally:
            for function, code in self._trapped.items():
                if function.__code__ is code:
                    function.__code__ = without_traps(code)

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
