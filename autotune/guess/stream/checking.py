"""What the check of a stage's guess does otherwise than that of a batch."""

import threading
from functools import cached_property
from typing import Any

from autotune.findings.finding import Finding
from autotune.guess.checking import Checker
from autotune.guess.state.baseline import process_surroundings
from autotune.guess.state.opaque import Native
from autotune.guess.stream.worker import state_of
from autotune.loading.counters import Loaded


class StageChecker(Checker):
    """A guess must have drawn from the very states that the generators have now."""

    is_rehearsal = False  # the real call has moved them by then, and the two outcomes are compared

    def _read_surroundings(self) -> dict[str, Any]:
        return process_surroundings()

    def look_into_natives(self, is_wanted: bool) -> None:
        """Their pickles are compared once a batch, since a tokenizer's takes as long as a call."""
        for part in self._natives:
            part.goes_by_its_pickle = is_wanted

    @cached_property
    def _natives(self) -> list[Any]:
        return list(self._reach.of_type(Native))

    def why_draws_differ(self, guess: Loaded) -> Finding | None:
        used = guess.report.seeds
        if self.is_rehearsal or not (used or guess.drew):
            return None
        now = {one.name: state_of(one) for one in self._own.draws.generators if one.name in used}  # type: ignore[union-attr]
        is_alone = threading.current_thread() is threading.main_thread()  # or the loop may draw at any moment
        for name in sorted({*used, *guess.drew}):
            if not (is_alone and name in now and now[name] == used[name]):
                return Finding("stream_draws_unforeseen", shared=name)
        return None
