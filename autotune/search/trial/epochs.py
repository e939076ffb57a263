"""The user's epochs during a search: one stream of tickets that outlasts the feeds of all the trials."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, count, islice
from typing import Any

from torch.utils.data import DataLoader

from autotune.dataset.fetching import Ticket
from autotune.dataset.summary import batches_per_epoch
from autotune.findings.finding import Finding
from autotune.guess.sampler_watch import SamplerWatch
from autotune.loading.indices import END, Replayable, copy_of, is_harmless_to_copy
from autotune.loading.recipe import Recipe

_WATCHED_TICKETS = 3


class _Loan(Replayable):
    """The rest of an epoch, as one feed's sampler."""

    def __init__(self, lent: list[Ticket], more: Callable[[], Ticket]) -> None:
        self._lent = lent
        self._more = more

    def __iter__(self) -> Iterator[Ticket]:
        for number in count():
            if number == len(self._lent):
                if (ticket := self._more()) is END:
                    return
                self._lent.append(ticket)
            yield self._lent[number]


class Epochs:
    """It lends each feed its tickets. What a feed took and did not deliver goes to a later one."""

    def __init__(self, loader: DataLoader[Any], batches_read_before: int) -> None:
        self.recipe = Recipe.of_loader(loader)
        self.batches = batches_per_epoch(loader)
        self.was_seen = False  # whether `batches` was counted
        self.number = self.position = self.delivered = 0
        self._batches_read_before = batches_read_before
        self._stream_was_restarted = False
        self._last_length = 0
        self.against_reading_ahead: Finding | None = None
        self._has_watched = False
        self._lent: deque[Ticket] = deque()
        self.sampler_seconds = 0.0
        self.keeps_order = True

    def start(self, loader: DataLoader[Any], *, is_measuring: bool) -> None:
        # A loop may end its epochs early; a stream that was restarted on the way has run longer.
        # One batch may be a peek, unless that is all that the loop ever takes.
        is_whole = self.position > 1 or self.position == self._last_length == 1
        if (is_measuring or self.position == 1) and is_whole and not self._stream_was_restarted:
            self.batches, self.was_seen = self.position, True
        self._last_length = self.position
        self.recipe = Recipe.of_loader(loader)
        self._sampled = self._timed(self._watched(iter(self.recipe.tickets)))
        self._lent = deque()
        if self.number == 0 and not self.recipe.fetching.is_stream:
            # What earlier launches read is in the page cache, so it goes last.
            read = self._batches_read_before % (self.batches or self._batches_read_before + 1)
            self._sampled = chain(self._sampled, list(islice(self._sampled, read)))
        self.number += 1
        self.position, self._stream_was_restarted = 0, False

    def _watched(self, tickets: Iterator[Ticket]) -> Iterator[Ticket]:
        yield from islice(tickets, 1)
        if not (self._has_watched or is_harmless_to_copy(self.recipe.tickets)):
            watch, before_the_last = SamplerWatch(self.recipe.tickets), (self.batches or _WATCHED_TICKETS + 2) - 2
            for ticket in islice(tickets, max(0, min(before_the_last, _WATCHED_TICKETS))):
                self._has_watched = True
                self.against_reading_ahead = self.against_reading_ahead or watch.after_a_ticket()
                yield ticket
                self.against_reading_ahead = self.against_reading_ahead or watch.after_a_step()
        yield from tickets

    def _timed(self, tickets: Iterator[Ticket]) -> Iterator[Ticket]:
        for number in count(1):
            began = time.perf_counter()
            ticket = next(tickets, END)
            # The first makes the epoch's order, and the next few are being watched.
            self.sampler_seconds += (time.perf_counter() - began) * (number > 4)
            if ticket is END:
                return
            yield ticket

    def __iter__(self) -> Iterator[Ticket]:
        yield from list(self._lent)
        while (ticket := self._lend()) is not END:
            yield ticket

    def loan(self) -> Replayable:
        """Return the same tickets, for a feed that reads them twice."""
        return _Loan(list(self._lent), self._lend)

    def _lend(self) -> Ticket:
        if (ticket := next(self._sampled, END)) is not END:
            self._lent.append(ticket := copy_of(ticket))
        return ticket

    def feed_was_closed(self) -> None:
        self._stream_was_restarted |= self.recipe.fetching.is_stream and self.position > 0
        if self._lent and not (self.keeps_order or self.recipe.fetching.is_stream):
            # They were read ahead, so a cache on the way would flatter the next trial.
            self._sampled, self._lent = chain(self._sampled, self._lent), deque()

    @property
    def is_over(self) -> bool:
        """For a stream that has been started again, and so would run too long."""
        return self._stream_was_restarted and self.position >= (self.batches or float("inf"))

    @property
    def share_run(self) -> float:
        """Of the epochs that were begun."""
        if self.batches:
            return min(1, self.delivered / (self.number * self.batches))
        return 1

    def count(self) -> None:
        if self._lent:
            self._lent.popleft()
        self.position += 1
        self.delivered += 1

    def skip(self) -> bool:
        """Pass over a batch that is being replayed. False at the epoch's end."""
        self._stream_was_restarted |= self.recipe.fetching.is_stream
        if self.is_over or not (self._lent or list(islice(self._sampled, 1))):
            return False
        self.count()
        return True
