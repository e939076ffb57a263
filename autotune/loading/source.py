"""The stages that turn tickets into batches, and the simplest of them."""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import torch

from autotune.loading.recipe import Fetch, Ticket


class Source(Protocol):
    """Only the training thread adds tickets, so the sampler never races it for the global generators.

    Before each `take`, `lookahead + 1` tickets are undelivered, or the epoch has no more.
    """

    lookahead: int

    def begin(self, tickets: deque[Ticket], seeder: torch.Generator | None) -> None:
        """Start an epoch, dropping what is left of the last. Workers are seeded from `seeder`, if there is one."""

    def take(self) -> Any:
        """The next batch, or the error that loading it raised. StopIteration from the epoch's end on."""

    def close(self) -> None: ...


class InlineSource:
    """Loads in whichever thread asks."""

    lookahead = 0

    def __init__(self, start_fetching: Callable[[], Fetch]) -> None:
        self._start_fetching = start_fetching

    def begin(self, tickets: deque[Ticket], seeder: torch.Generator | None) -> None:
        self._tickets = tickets
        self._fetch = self._start_fetching()

    def take(self) -> Any:
        if not self._tickets:
            raise StopIteration
        return self._fetch(self._tickets.popleft())

    def close(self) -> None:
        self._tickets = deque()
