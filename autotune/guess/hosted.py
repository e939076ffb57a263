"""A checked feed inside a library's own iterator, which keeps the sampler and saves its position."""

import weakref
from collections.abc import Iterator
from dataclasses import replace
from hashlib import blake2b
from typing import Any

import torch

from autotune.dataset.fetching import Ticket
from autotune.dataset.generators import Generator, states_kept
from autotune.guess.draws import Seeds, TrainerDraws, _Chain, _Start
from autotune.guess.own import InTrainer
from autotune.guess.spawning import SpawningFeed
from autotune.loading.indices import Forecast, Indices


class HostedFeed(SpawningFeed):
    """One epoch of a map-style dataset. The host's position is always that of the batch last delivered."""

    def __init__(self, host: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._own = _InHost(weakref.proxy(host), *arguments)


class _InHost(InTrainer):
    """The host has started the sampler, and has made torch's draw for the epoch."""

    def __init__(self, host: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._host = host

    def start_epoch(self) -> None:
        self.recipe = replace(self.recipe, generator=torch.Generator())
        super().start_epoch()
        self.draws = _ResumableDraws(self.draws.generators, self.state.drawn_from)

    def _start_sampler(self) -> None:
        self.indices = _HostsIndices(self._host, self.state.lines)

    def _seeded_generators(self) -> set[str]:
        """What the run before a checkpoint had learnt of them must not matter."""
        if self.evidence.is_exact:
            return set()
        return {one.name for one in self.draws.generators}


class _HostsIndices(Indices):
    """The tickets that the host would have fetched itself."""

    def __init__(self, host: Any, lines: Any) -> None:
        super().__init__(_Tickets(host), lines)
        self._host = host

    def forecast(self, *, is_forked: bool = False) -> Forecast:
        """A worker that is not forked gets a pickle of the sampler's iterator."""
        return Forecast(self._host._sampler_iter, self.position)


class _Tickets(Iterator[Ticket]):
    """Asks the host each time, since loading a state replaces its iterator."""

    def __init__(self, host: Any) -> None:
        self._host = host

    def __next__(self) -> Ticket:
        return self._host._next_index()


class _ResumableDraws(TrainerDraws):
    """A batch's seeds follow from the generators' present states alone, which is all that a checkpoint restores."""

    def __init__(self, generators: list[Generator], drawn_from: set[str]) -> None:
        super().__init__(generators)
        self._drawn_from = drawn_from

    def _start_of(self, generator: Generator) -> _Start:
        mark = generator.mark()
        return _Start(hash(mark), _Chain(_root_of(mark), self._number))

    def expected(self, number: int) -> Seeds:
        moving = [one for one in self.generators if one.name in self._drawn_from and one.name in self._starts]
        seeds = super().expected(self._number)
        if number == self._number:
            return seeds
        with states_kept(moving):
            for one in moving:
                for _ in range(number - self._number):
                    one.draw()
                seeds[one.name] = _Chain(_root_of(one.mark()), number).seed(number)
        return seeds

    def move_on(self, drew: frozenset[str]) -> None:
        for one in self.generators:
            if one.name in drew and one.name in self._starts:
                one.draw()


def _root_of(mark: bytes) -> int:
    return int.from_bytes(blake2b(mark, digest_size=8).digest(), "little")
