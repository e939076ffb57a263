"""Reading a sampler ahead of the user's own loader, without anyone being able to tell."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import data

from autotune.dataset.changes import Snapshot, Write
from autotune.dataset.contents import SCALARS, assign, held_iterator
from autotune.dataset.fetching import Ticket
from autotune.dataset.generators import Generator, generator_in, global_generators, marks, moved
from autotune.findings.finding import Finding
from autotune.profiler.line_profile import LineProfile

# These settle a whole epoch at their first index.
_SETTLED = {
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler),
    *(data.DistributedSampler, data.BatchSampler, data.dataloader._InfiniteConstantSampler, range),
}
# Any other sampler is read on time for this many batches first, to see what it does.
_BATCHES_ON_TRIAL = 3
_SNAPSHOT_SECONDS = 0.005
_DATA = (data.Dataset,)
_OWN_GENERATOR = "the sampler's generator"
END = object()


@dataclass
class SamplerHabits:
    """What one loader's sampler has been seen to do."""

    is_trusted: bool = False
    batches_watched: int = 0
    draws: set[str] = field(default_factory=set)  # after its first ticket
    others_draw: set[str] = field(default_factory=set)
    objection: Finding | None = None  # to reading it early


@dataclass
class _Pull:
    """What an early read would have done, to be made up for when it falls due."""

    draws: list[tuple[Generator, bytes, bytes]]  # the states before and after
    error: Exception | None
    writes: list[Write]  # to the dataset


class Tickets:
    """Only the training thread calls this, so the sampler never races it for the global generators."""

    def __init__(self, sampler: Iterable[Ticket], habits: SamplerHabits, lines: LineProfile | None = None) -> None:
        self._iterator: Iterator[Ticket] = lines.sampler_start.call(iter, sampler) if lines else iter(sampler)
        self._lines, self._stage = lines, lines.first_ticket if lines else None
        self._sampler = sampler
        self._habits = habits
        self._ready: deque[Ticket] = deque()
        self._early: deque[_Pull] = deque()
        self._due = 0
        self._batch_size = getattr(sampler, "batch_size", None)
        self._has_ended = False
        layers = _layers(sampler)
        self._innermost = layers[-1]
        self.is_settled = habits.is_trusted or all(map(_is_settled, layers))
        held = (generator_in(_OWN_GENERATOR, getattr(layer, "generator", None)) for layer in layers)
        self._generators = ([] if self.is_settled else global_generators()) + [one for one in held if one][:1]
        if not (self.is_settled or habits.batches_watched) and (path := held_iterator({"sampler": sampler}, _DATA)):
            self._object(Finding("sampler_keeps_position", path=path))
        self._left_as: list[bytes] | None = None
        self._snapshot: Snapshot | None = None

    def catch_up(self, count: int) -> None:
        """Do what the user's own loader would have done by now, which is to read `count` tickets."""
        is_on_trial = not self.is_settled and self._habits.batches_watched < _BATCHES_ON_TRIAL and self._due > 0
        if is_on_trial and self._left_as:
            self._habits.others_draw |= moved(self._generators, self._left_as)
        try:
            while self._due < count and (self._early or not self._has_ended):
                self._due += 1
                if self._early:
                    self._make_up_for(self._early.popleft())
                elif self.is_settled:
                    self._pull()
                elif self._due == 1:
                    self._pull_first()
                else:
                    self._pull_watching()
        finally:
            if not self.is_settled and self._habits.batches_watched < _BATCHES_ON_TRIAL:
                self._habits.batches_watched += is_on_trial
                self._left_as = marks(self._generators)

    def next(self, dataset: Snapshot | None = None) -> Ticket:
        """END if there is none to be had now. `dataset` is up to date, and shows what the sampler writes to it."""
        habits = self._habits
        if habits.objection is None and (shared := habits.draws & habits.others_draw):
            self._object(Finding("sampler_shares_generator", generator=min(shared)))
        if getattr(self._sampler, "batch_size", None) != self._batch_size:
            self._object(Finding("loop_writes_to_sampler", path="batch_sampler.batch_size"))
        is_known = (self.is_settled or habits.batches_watched >= _BATCHES_ON_TRIAL) and not habits.objection
        if not (self._ready or self._has_ended) and is_known:
            self._pull_early(None if self.is_settled else dataset)
        return self._ready.popleft() if self._ready else END

    def _pull(self) -> None:
        stage, self._stage = self._stage, self._lines.later_tickets if self._lines else None
        try:
            ticket = stage.call(next, self._iterator) if stage else next(self._iterator)
        except StopIteration:
            self._has_ended = True
            return
        try:
            self._ready.append(ticket if self.is_settled else _copied(ticket))
        except Exception:  # whatever its own copying raises
            self._ready.append(ticket)
            self._object(Finding("ticket_cannot_be_copied", type=type(ticket).__name__))

    def _pull_first(self) -> None:
        """A sampler without an end that shuffles now will do so again."""
        before = marks(self._generators)
        self._pull()
        shared = moved(self._generators, before) - {_OWN_GENERATOR}
        if shared and not all(hasattr(layer, "__len__") for layer in _layers(self._sampler)):
            self._object(Finding("sampler_shares_generator", generator=min(shared)))

    def _pull_watching(self) -> None:
        if self._habits.objection or self._habits.batches_watched >= _BATCHES_ON_TRIAL:
            self._pull()
            return
        before = marks(self._generators)
        self._pull_noting_writes()
        self._habits.draws |= moved(self._generators, before)

    def _pull_noting_writes(self) -> None:
        if self.is_settled:
            self._pull()
            return
        if self._snapshot is None:
            self._snapshot = Snapshot({"sampler": self._sampler}, _SNAPSHOT_SECONDS, closed=_DATA)
        elif writes := self._snapshot.writes():
            self._object(Finding("loop_writes_to_sampler", path=writes[0].path))
        self._pull()
        # A sampler may count its epochs as each one ends.
        if (writes := self._snapshot.writes()) and not self._is_in_last_ticket():
            self._object(Finding("sampler_keeps_position", path=writes[0].path))

    def _is_in_last_ticket(self) -> bool:
        try:
            return self._has_ended or self._due + len(self._early) + 1 >= len(self._sampler)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            return False

    def _pull_early(self, dataset: Snapshot | None) -> None:
        """The sampler draws from where its earlier reads left off, and everyone else from where they stand."""
        present = marks(self._generators)
        for pull in self._early:
            for generator, _, after in pull.draws:
                generator.rewind(after)
        before, error = marks(self._generators), None
        try:
            self._pull_noting_writes()
        except Exception as raised:
            error = raised
        draws = []
        for generator, now, start in zip(self._generators, present, before, strict=True):
            if (after := generator.mark()) != start:
                draws.append((generator, start, after))
            if after != now:
                generator.rewind(now)
        writes = dataset.writes() if dataset else []
        if dataset and writes:
            self._object(Finding("sampler_writes_to_dataset", path=writes[0].path))
            if all(write.holder is not None for write in writes):
                for write in writes:
                    assign(write.holder, write.key, write.old)
                dataset.writes()
        self._early.append(_Pull(draws, error, [write for write in writes if write.holder is not None]))

    def _make_up_for(self, pull: _Pull) -> None:
        for generator, before, after in pull.draws:
            if generator.mark() == before:
                generator.rewind(after)
            elif self.is_settled:  # torch's RandomSampler shuffles once more as it ends, and throws that away
                torch.randperm(len(self._innermost), generator=self._innermost.generator)
            else:
                self._object(Finding("sampler_drew_early", generator=generator.name))
        for write in pull.writes:
            assign(write.holder, write.key, write.new)
        if pull.error:
            raise pull.error

    def _object(self, finding: Finding) -> None:
        if self._habits.objection is None and not self._habits.is_trusted:
            self._habits.objection = finding


def is_torchs_own(sampler: Any) -> bool:
    return all(type(layer) in _SETTLED for layer in _layers(sampler))


def _is_settled(sampler: Any) -> bool:
    if type(sampler) is data.RandomSampler and sampler.generator is not None:
        return not sampler.replacement and sampler._num_samples is None
    return type(sampler) in _SETTLED


def _layers(sampler: Any) -> list[Any]:
    """A sampler, and those that it draws its indices from."""
    layers = [sampler]
    while (inner := getattr(layers[-1], "batch_sampler", getattr(layers[-1], "sampler", None))) is not None:
        if any(inner is layer for layer in layers):
            break
        layers.append(inner)
    return layers


def _copied(ticket: Ticket) -> Ticket:
    """A sampler may fill the same list again."""
    if type(ticket) in SCALARS:
        return ticket
    if type(ticket) in (list, tuple):
        return type(ticket)(map(_copied, ticket))
    # A deep copy of a tensor's view would copy the whole epoch's indices.
    return ticket.clone() if isinstance(ticket, torch.Tensor) else copy.deepcopy(ticket)
