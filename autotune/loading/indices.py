"""The real sampler, which advances only when the plain run's would, and copies of it that run ahead."""

import contextlib
import copy
import pickle
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from types import GeneratorType
from typing import Any

from torch.utils import data

from autotune.dataset.fetching import Ticket
from autotune.dataset.generators import generator_in, global_generators, marks, states_kept
from autotune.profiler.line_profile import LineProfile

END = object()
_TORCHS_SAMPLERS = {
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler),
    *(data.DistributedSampler, data.BatchSampler, data.dataloader._InfiniteConstantSampler, range),
}


class Replayable:
    """A sampler of ours. Its iterators all give the same tickets, and reading one has no effect."""

    def __iter__(self) -> Iterator[Ticket]:
        raise NotImplementedError


class Indices:
    """One epoch's. Only the thread that takes the batches calls this."""

    def __init__(self, sampler: Iterable[Ticket], lines: LineProfile | None) -> None:
        self.position = 0
        self._is_known = is_harmless_to_copy(sampler)
        self._lines = lines
        self._sampler = sampler
        self._note_start()
        self.iterator: Iterator[Ticket] = lines.sampler_start.call(iter, sampler) if lines else iter(sampler)

    def _note_start(self) -> None:
        self._start: Start | None = None
        with contextlib.suppress(Exception):  # whatever copying its generator raises; it then has no forecast
            self._start = Start(_copied(self._sampler), marks(global_generators()))

    @property
    def is_harmless(self) -> bool:
        """Whether a copy may run in the trainer. It borrows the global generators from the main thread."""
        return self._is_known and self._start is not None and threading.current_thread() is threading.main_thread()

    def next(self) -> Ticket:
        """Return the next ticket, or END."""
        if self.position == 0 and isinstance(self.iterator, GeneratorType):  # none of its code has run yet
            self._note_start()
        self.position += 1
        if not self._lines:
            return next(self.iterator, END)
        if self.position == 1:
            return self._lines.first_ticket.call(next, self.iterator, END)
        return self._lines.later_tickets.call(next, self.iterator, END)

    def next_untimed(self) -> Ticket:
        """For any but the first."""
        self.position += 1
        return next(self.iterator, END)

    def forecast(self, *, is_forked: bool = False) -> "Forecast":
        """Return the tickets that are still to come. A fork has its own copy of the real iterator."""
        if is_forked:
            return Forecast(self.iterator, self.position)
        return Forecast(self._start or iter(()), self.position)


@dataclass
class Start:
    """A sampler as it was before its epoch, and the global generators' states then."""

    sampler: Any
    marks: list[bytes]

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


def is_torchs_own(sampler: Any) -> bool:
    return all(type(layer) in _TORCHS_SAMPLERS for layer in _layers(sampler))


def is_harmless_to_copy(sampler: Any) -> bool:
    """Whether a copy of it can run without anything showing that."""
    known = {*_TORCHS_SAMPLERS, list, tuple}
    return isinstance(sampler, Replayable) or all(type(layer) in known for layer in _layers(sampler))


def _layers(sampler: Any) -> list[Any]:
    """Return a sampler, and those that it draws its indices from."""
    layers = [sampler]
    while (inner := getattr(layers[-1], "batch_sampler", getattr(layers[-1], "sampler", None))) is not None:
        if any(inner is layer for layer in layers):
            break
        layers.append(inner)
    return layers


def copy_of(ticket: Ticket) -> Ticket:
    """A sampler may fill the same list again."""
    with contextlib.suppress(Exception):  # the error comes when the batch is due
        return pickle.loads(pickle.dumps(ticket))
    return ticket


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
