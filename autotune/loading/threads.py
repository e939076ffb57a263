"""Thread workers, for map-style datasets."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from autotune.loading.recipe import Fetch, Ticket
from autotune.loading.thread_pool import Crew
from autotune.model.settings import Settings


class ThreadSource:
    """Each thread builds whole batches, as a process worker does."""

    def __init__(self, start_fetching: Callable[[], Fetch], settings: Settings, timeout_seconds: float) -> None:
        self.lookahead = settings.batches_ahead - settings.collation_queue_size
        self._start_fetching = start_fetching
        self._timeout_seconds = timeout_seconds
        self._crew = Crew(settings.threads, "worker", torch_threads=1)

    def begin(self, tickets: deque[Ticket], seeder: torch.Generator | None) -> None:
        self._crew.discard()
        self._tickets = tickets
        self._fetch = self._start_fetching()

    def take(self) -> Any:
        while self._tickets and len(self._crew) <= self.lookahead:
            self._crew.submit(partial(self._fetch, self._tickets.popleft()))
        if not self._crew:
            raise StopIteration
        return self._crew.collect(self._timeout_seconds)

    def close(self) -> None:
        self._crew.close()
