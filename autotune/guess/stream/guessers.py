"""The trainer's side of the workers that guess stages' results."""

import math
from collections import deque
from dataclasses import replace
from typing import Any

from autotune.guess.guessers import Guessers
from autotune.guess.report import Order
from autotune.guess.sandbox.monitor import Address
from autotune.guess.stream.calls import Snapshot
from autotune.guess.stream.worker import RunLength, Source, StageGuesser
from autotune.loading.counters import Loaded
from autotune.tuning.settings import Settings

_MOST_CALLS_AHEAD = 1024
# A message costs both sides as much as a brief call, so one holds a run of them. It must not look like a hang.
_MOST_CALLS_A_RUN, _MOST_SECONDS_A_RUN = 16, 1.0


def run_length(calls_a_batch: list[int], slowest_call_seconds: float) -> RunLength:
    """Several stages get whole batches, since the last may be the collate function. Their calls may vary in number."""
    if len(calls_a_batch) > 1:
        return RunLength(calls_a_batch[0], 2 * sum(calls_a_batch))
    in_time = _MOST_SECONDS_A_RUN / max(slowest_call_seconds, 1e-9)
    calls = max(1, int(min(calls_a_batch[0], _MOST_CALLS_A_RUN, in_time)))
    return RunLength(calls, calls)


class StageGuessers(Guessers):
    """They take runs of calls in turn, which they count from their own start."""

    def __init__(self, *arguments: Any, source: Source) -> None:
        super().__init__(*arguments)
        self._source = source
        self._arrived: deque[tuple[Loaded, Snapshot]] = deque()
        self._next = self._depth = 0

    @property
    def is_running_low(self) -> bool:
        return 2 * len(self._queue.coming) <= self._depth

    def send_ahead(self, settings: Settings, calls_a_batch: int) -> None:
        self._start_workers(settings.processes)
        calls = min(settings.batches_ahead * calls_a_batch, _MOST_CALLS_AHEAD)
        self._depth = max(settings.batches_ahead, math.ceil(calls / self._source.run_length.of_all))
        buffered = replace(settings, prefetch_factor=self._depth // settings.processes + 1)
        while len(self._queue.coming) < self._depth:
            self._send(buffered, self._next, None, Order(has_ticket=False))
            self._next += 1

    def pop(self) -> Loaded:
        """Return the guess of the next call. Its tensors are made now, under that call's modes."""
        if not self._arrived:
            run = super().pop()
            if run.report is None:
                return run
            for guess, outcome in zip(run.report, run.batch, strict=True):
                guess.seconds, guess.cpu_seconds = run.seconds / len(run.batch), run.cpu_seconds / len(run.batch)
                self._arrived.append((guess, outcome))
        guess, outcome = self._arrived.popleft()
        guess.batch = outcome.copy()
        return guess

    def _patience_seconds(self) -> float:
        return super()._patience_seconds() + self._source.run_length.of_all * self._own.evidence.slowest_load_seconds

    def _assignment(self, lane: int, monitor: Address | None) -> StageGuesser:
        return StageGuesser(**vars(super()._assignment(lane, monitor)), source=self._source)
