"""Timing a later epoch of the cache without first running a whole one."""

import itertools
from dataclasses import replace
from typing import Any

from autotune.dataset.fetching import Fetch, Fetching, Ticket
from autotune.loading.cache import through_cache
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe

# Enough that the repeated samples do not all sit in the processor's own cache.
_TICKETS = 4


class CacheHits:
    """An instrument that swaps a share of the indices for ones that are in the cache already."""

    def __init__(self, recipe: Recipe, plan: Plan, share: float) -> None:
        self._instrument = plan.instrument
        self._share = share
        tickets = vars(plan.cache).setdefault("_hit_tickets", list(itertools.islice(recipe.tickets, _TICKETS)))
        self._repeated = [index for ticket in tickets for index in ticket] if recipe.fetching.batched else tickets
        load = replace(through_cache(recipe.fetching, plan.cache), collate_fn=_nothing).start()
        for ticket in tickets:
            load(ticket)

    def __call__(self, fetching: Fetching) -> Fetch:
        cached = fetching.dataset
        # The other samples must stay misses, as they would in a cache that is full.
        fetch = self._instrument(replace(fetching, dataset=_Mixed(cached, set(self._repeated))))
        counter = itertools.count()

        def swapped(index: Any) -> Any:
            turn = next(counter)
            is_hit = int((turn + 1) * self._share) > int(turn * self._share)
            return self._repeated[turn % len(self._repeated)] if is_hit else index

        def fetch_swapped(ticket: Ticket) -> Any:
            return fetch([swapped(index) for index in ticket] if fetching.batched else swapped(ticket))

        return fetch_swapped


class _Mixed:
    def __init__(self, cached: Any, repeated: set[Any]) -> None:
        self._cached = cached
        self._repeated = repeated

    def __getitem__(self, index: Any) -> Any:
        return self._cached[index] if index in self._repeated else self._cached.dataset[index]


def _nothing(samples: Any) -> None:
    return None
