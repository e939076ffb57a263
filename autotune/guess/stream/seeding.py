"""Seeds for single samples, so that a worker can pass over the others' calls and still make the right draws."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from autotune.dataset.contents import Opaque, reach
from autotune.dataset.generators import generator_in, global_generators, is_global, marks, moved, states_kept
from autotune.loading.seeding import seed_of

T = TypeVar("T")

# The first calls make the plain run's draws, until they have shown which generators the function uses.
_LEAST_OBSERVED, _MOST_OBSERVED = 2, 16


@dataclass
class Seeding(Opaque):
    """Whether a stream's samples may get seeds, and the generators for which they have."""

    is_allowed: bool = False
    names: set[str] = field(default_factory=set)


class SampleSeeds(Opaque):
    """For one function and one pass. Nothing here depends on timing, so a seeded run repeats whatever is tuned.

    A call draws under a seed that follows from the generator's state, which then moves on by one draw.
    A generator that is also used between the calls is left alone, since it may decide the order of the samples.
    """

    def __init__(self, seeding: Seeding, held: Any) -> None:
        """The function uses what is `held`."""
        self._seeding = seeding
        self._generators = global_generators()
        with contextlib.suppress(Exception):  # one that is not found keeps the plain run's draws
            values = ((path, value) for path, value in reach({"stage": held}, ()) if not is_global(value))
            self._generators += [one for path, value in values if (one := generator_in(path, value))]
        self._calls = 0
        self._is_observing = True
        self._drawn_within: set[str] = set()
        self._marks: list[bytes] = []  # after the last call

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        if not (self._generators and self._seeding.is_allowed):
            return function(*arguments)
        if self._is_observing:
            return self._observed(function, *arguments)
        try:
            with states_kept(self._generators):
                for one in self._generators:
                    one.seed(seed_of(one.mark()))
                return function(*arguments)
        finally:
            for one in self._generators:
                one.draw()

    def _observed(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._calls:
            drawn_between = moved(self._generators, self._marks)
            self._generators = [one for one in self._generators if one.name not in drawn_between]
        before = marks(self._generators)
        result = function(*arguments)
        self._drawn_within |= moved(self._generators, before)
        self._marks = marks(self._generators)
        self._calls += 1
        if self._calls >= (_LEAST_OBSERVED if self._drawn_within else _MOST_OBSERVED):
            self._is_observing = False
            self._generators = [one for one in self._generators if one.name in self._drawn_within]
            self._seeding.names |= {one.name for one in self._generators}
        return result
