"""The trainer's side of the workers that guess a stage's results."""

from dataclasses import replace
from typing import Any

from autotune.guess.guessers import Guessers
from autotune.guess.report import Order
from autotune.guess.sandbox.monitor import Address
from autotune.guess.stream.worker import Source, StageGuesser
from autotune.tuning.settings import Settings

_MOST_CALLS_AHEAD = 1024


class StageGuessers(Guessers):
    """They count calls from their own start."""

    def __init__(self, *arguments: Any, source: Source) -> None:
        super().__init__(*arguments)
        self._source = source
        self._next = self._depth = 0

    @property
    def is_running_low(self) -> bool:
        return 2 * len(self._queue.coming) < self._depth

    def send_ahead(self, settings: Settings, calls_a_batch: int) -> None:
        self._start_workers(settings.processes)
        self._depth = min(settings.batches_ahead * calls_a_batch, _MOST_CALLS_AHEAD)
        buffered = replace(settings, prefetch_factor=(self._depth + calls_a_batch) // settings.processes + 1)
        while len(self._queue.coming) < self._depth:
            self._send(buffered, self._next, None, Order(has_ticket=False))
            self._next += 1

    def _assignment(self, lane: int, monitor: Address | None) -> StageGuesser:
        return StageGuesser(**vars(super()._assignment(lane, monitor)), source=self._source)
