"""How long a batch has been waited for lately, with all that happened: restarts, wrong guesses and trials."""

from typing import NamedTuple

from autotune.job.live.timeline import Stopwatch

# Marks lie this far apart, so a job of a billion batches has some 400.
_GROWTH = 1.05
_LEAST_BATCHES = 10


class _Mark(NamedTuple):
    """A stopwatch's totals at one moment."""

    batches: int = 0
    idle_seconds: float = 0
    epochs: int = 0


class Lately:
    """The second half of a loader's batches, or those since the last change of its settings."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._marks = [_Mark()]
        self._change = _Mark()

    def note(self, *, is_a_change: bool = False) -> None:
        stopwatch = self._stopwatch
        mark = _Mark(stopwatch.batches, stopwatch.idle_seconds, stopwatch.epochs)
        if mark.batches > _GROWTH * self._marks[-1].batches:
            self._marks.append(mark)
        if is_a_change:
            self._change = mark

    def wait(self) -> float | None:
        """Return the seconds a batch, or None if the last change is too recent."""
        stopwatch = self._stopwatch
        start = min(self._marks, key=lambda mark: abs(mark.batches - stopwatch.batches / 2))
        # A part of one epoch would leave out what each start costs.
        is_typical = stopwatch.epochs > self._change.epochs or stopwatch.epochs <= start.epochs + 1
        if is_typical:
            start = max(start, self._change)
        if (batches := stopwatch.batches - start.batches) < _LEAST_BATCHES:
            return None
        return max(0, stopwatch.idle_seconds - start.idle_seconds) / batches
