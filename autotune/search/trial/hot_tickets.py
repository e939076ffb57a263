"""Timing a later epoch of the cache without first running a whole one."""

import itertools
from dataclasses import replace
from typing import Any

from autotune.loading.cache import through_cache
from autotune.loading.plan import Plan
from autotune.loading.recipe import Fetch, Fetching, Recipe, Ticket

# Enough that the hot samples do not all sit in the processor's own cache.
_HOT_TICKETS = 4


class HotTickets:
    """An instrument that swaps a share of the indices for ones that are in the cache already."""

    def __init__(self, recipe: Recipe, plan: Plan, share: float) -> None:
        self._instrument = plan.instrument
        self._share = share
        tickets = vars(plan.cache).setdefault("hot_tickets", list(itertools.islice(recipe.tickets, _HOT_TICKETS)))
        self._hot = [index for ticket in tickets for index in ticket] if recipe.fetching.batched else tickets
        load = replace(through_cache(recipe.fetching, plan.cache), collate_fn=_nothing).start()
        for ticket in tickets:
            load(ticket)

    def __call__(self, fetching: Fetching) -> Fetch:
        cached = fetching.dataset
        # The other samples must stay misses, as they would in a cache that is full.
        fetch = self._instrument(replace(fetching, dataset=_Mixed(cached, set(self._hot))))
        counter = itertools.count()

        def swapped(index: Any) -> Any:
            turn = next(counter)
            is_hit = int((turn + 1) * self._share) > int(turn * self._share)
            return self._hot[turn % len(self._hot)] if is_hit else index

        def fetch_swapped(ticket: Ticket) -> Any:
            return fetch([swapped(index) for index in ticket] if fetching.batched else swapped(ticket))

        return fetch_swapped


class _Mixed:
    def __init__(self, cached: Any, hot: set[Any]) -> None:
        self._cached = cached
        self._hot = hot

    def __getitem__(self, index: Any) -> Any:
        return self._cached[index] if index in self._hot else self._cached.dataset[index]


def _nothing(samples: Any) -> None:
    return None
