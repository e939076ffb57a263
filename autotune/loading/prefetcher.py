"""The collation queue: a daemon thread keeps finished batches ready."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from autotune.loading.recipe import Ticket
from autotune.loading.source import Source
from autotune.loading.thread_pool import Crew, SpareCrew


class Ahead:
    """Takes from `source` and applies `finish`, `size` batches ahead. Errors and the end queue up like batches.

    With `load_in_caller`, only `finish` leaves the calling thread: the dataset was not cleared for another.
    """

    def __init__(
        self,
        source: Source,
        size: int,
        finish: Callable[[Any], Any] | None = None,
        *,
        load_in_caller: bool = False,
        spare: SpareCrew | None = None,
    ) -> None:
        self.lookahead = source.lookahead + size
        self._source = source
        self._size = size
        self._finish = finish
        self._load_in_caller = load_in_caller
        self._spare = spare
        self._crew: Crew | None = None

    def begin(self, tickets: deque[Ticket], seeder: torch.Generator | None) -> None:
        if self._crew is not None:
            self._crew.discard()
        self._source.begin(tickets, seeder)

    def take(self) -> Any:
        if self._crew is None:  # only now, so that workers are forked before the thread exists
            kept = self._spare.take() if self._spare else None
            self._crew = Crew(1, "queue") if kept is None else kept
        while len(self._crew) <= self._size:
            load = _already_loaded(self._source) if self._load_in_caller else self._source.take
            self._crew.submit(partial(_finished, load, self._finish))
        return self._crew.collect()

    def close(self) -> None:
        crew, self._crew = self._crew, None
        if crew is not None and self._spare:
            self._spare.keep(crew)
        elif crew is not None:
            crew.close()
        self._source.close()


def _finished(load: Callable[[], Any], finish: Callable[[Any], Any] | None) -> Any:
    return finish(load()) if finish else load()


def _already_loaded(source: Source) -> Callable[[], Any]:
    try:
        batch = source.take()
    except Exception as error:
        return partial(_raise, error)
    return lambda: batch


def _raise(error: Exception) -> None:
    raise error
