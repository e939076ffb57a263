"""Timing a later epoch of the cache without first running a whole one."""

import itertools
from dataclasses import replace
from typing import Any

from autotune.cache.caches import through_cache
from autotune.cache.parts import serving
from autotune.cache.samples import CachedDataset
from autotune.dataset.fetching import Fetch, Fetching, Ticket
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe

# Enough that the repeated samples do not all sit in the processor's own cache.
_TICKETS = 4


class CacheHits:
    """An instrument that swaps a share of the indices for ones that are in the cache already."""

    def __init__(self, recipe: Recipe, plan: Plan, share: float) -> None:
        self._instrument = plan.instrument
        self._share = share
        if (tickets := vars(plan.cache).get("hit_tickets")) is None:
            tickets = vars(plan.cache)["hit_tickets"] = list(itertools.islice(recipe.tickets, _TICKETS))
            load = replace(through_cache(recipe.fetching, plan.cache), collate_fn=_nothing).start()
            for ticket in [*tickets, *tickets, tickets[0]]:  # a first load may only show what can be kept
                load(ticket)
        if recipe.fetching.batched:
            self._repeated = [index for ticket in tickets for index in ticket]
        else:
            self._repeated = tickets

    def __call__(self, fetching: Fetching) -> Fetch:
        # The other samples must stay misses, as they would in a cache that is full.
        fetch = self._instrument(replace(fetching, dataset=_Mixed(fetching.dataset)))
        counter = itertools.count()

        def swapped(index: Any) -> tuple[Any, bool]:
            turn = next(counter)
            hits = int(turn * self._share)
            is_hit = int((turn + 1) * self._share) > hits
            return self._repeated[hits % len(self._repeated)] if is_hit else index, is_hit

        def fetch_swapped(ticket: Ticket) -> Any:
            return fetch([swapped(index) for index in ticket] if fetching.batched else swapped(ticket))

        return fetch_swapped


class _Mixed:
    """A dataset that serves some indices from the cache and the others past it."""

    def __init__(self, dataset: Any) -> None:
        self._cached = dataset
        if isinstance(dataset, CachedDataset):
            self._plain = dataset.dataset
        else:
            self._plain = dataset

    def __getitem__(self, wanted: tuple[Any, bool]) -> Any:
        index, is_hit = wanted
        if is_hit:
            return self._cached[index]
        with serving(None):
            return self._plain[index]


def _nothing(samples: Any) -> None:
    return None
