"""The real sampler, which advances only when the plain run's would, and copies of it that run ahead."""

import copy
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from types import GeneratorType
from typing import Any

from autotune.dataset.fetching import Ticket
from autotune.dataset.generators import generator_in, global_generators, marks, states_kept
from autotune.loading.tickets import END, is_torchs_own
from autotune.profiler.line_profile import LineProfile


class Indices:
    """One epoch's. Only the thread that takes the batches calls this."""

    def __init__(self, sampler: Iterable[Ticket], lines: LineProfile | None) -> None:
        self.position = 0
        self._is_known = is_torchs_own(sampler) or _is_over_a_list(sampler)
        self._lines = lines
        self._sampler = sampler
        self._start = Start.of(sampler)
        self.iterator: Iterator[Ticket] = lines.sampler_start.call(iter, sampler) if lines else iter(sampler)

    @property
    def is_harmless(self) -> bool:
        """Whether a copy may run in the trainer. It borrows the global generators from the main thread."""
        return self._is_known and threading.current_thread() is threading.main_thread()

    def next(self) -> Ticket:
        """Return the next ticket, or END."""
        stage = None
        if self.position == 0 and isinstance(self.iterator, GeneratorType):  # none of its code has run yet
            self._start = Start.of(self._sampler)
        if self._lines:
            stage = self._lines.later_tickets if self.position else self._lines.first_ticket
        self.position += 1
        return stage.call(next, self.iterator, END) if stage else next(self.iterator, END)

    def next_untimed(self) -> Ticket:
        """For any but the first."""
        self.position += 1
        return next(self.iterator, END)

    def forecast(self, *, is_forked: bool = False) -> "Forecast":
        """Return the tickets that are still to come. A fork has its own copy of the real iterator."""
        return Forecast(self.iterator if is_forked else self._start, self.position)


@dataclass
class Start:
    """A sampler as it was before its epoch, and the global generators' states then."""

    sampler: Any
    marks: list[bytes]

    @classmethod
    def of(cls, sampler: Any) -> "Start":
        return cls(_copied(sampler), marks(global_generators()))

    def replayed(self) -> Iterator[Ticket]:
        """Return an iterator that has given its first ticket."""
        generators = global_generators()
        with states_kept(generators):
            for one, mark in zip(generators, self.marks, strict=False):
                one.rewind(mark)
            tickets: Iterator[Ticket] = iter(_copied(self.sampler))
            next(tickets, None)
        return tickets


class Forecast:
    """What the sampler will probably give. Unless it is harmless, only a worker may ask."""

    def __init__(self, source: Iterator[Ticket] | Start, position: int) -> None:
        self._source = source
        self._position = position

    def ticket(self, number: int) -> Ticket:
        """Return it, or END. Numbers must rise from call to call."""
        if isinstance(self._source, Start):
            self._source, self._position = self._source.replayed(), 1
        skipped, self._position = number - self._position, number + 1
        return next(islice(self._source, skipped, None), END)


def _is_over_a_list(sampler: Any) -> bool:
    inner = (
        sampler.sampler
        if type(sampler).__module__ == "torch.utils.data.sampler" and hasattr(sampler, "sampler")
        else sampler
    )
    return type(inner) in (list, tuple)


def _copied(sampler: Any, depth: int = 0) -> Any:
    """Return a copy with its own attributes and generators, and the same for the samplers within it."""
    if depth > 8 or type(getattr(sampler, "__dict__", None)) is not dict:
        return sampler
    try:
        twin = object.__new__(type(sampler))
    except TypeError:  # a native type
        return sampler
    for name, value in vars(sampler).items():
        if name in ("sampler", "batch_sampler", "_sampler"):
            value = _copied(value, depth + 1)
        elif generator_in(name, value):
            value = copy.deepcopy(value)
        vars(twin)[name] = value
    return twin
