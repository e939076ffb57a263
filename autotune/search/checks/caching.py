"""Whether a dataset may be cached, and what that would take."""

import warnings
from dataclasses import replace
from itertools import islice
from typing import Any

from autotune.loading.cache import open_cache, through_cache, why_uncacheable
from autotune.model.findings import Finding
from autotune.model.measure import Check
from autotune.search.checks import epochs
from autotune.search.checks.rehearsal import Stage

_SAMPLES = 8
_TRIAL_CACHE_GB = 16  # reserved, not used: room for a few samples of any size


def check_caching(stage: Stage) -> Check:
    fetching = stage.recipe.fetching
    if finding := why_uncacheable(fetching.dataset):
        return Check(finding)
    if changes := epochs.unseen_changes(replace(fetching, collate_fn=_discard)):
        return Check(Finding("samples_may_change", change=changes[0]))
    tickets: list[Any] = list(islice(stage.recipe.tickets, _SAMPLES))
    if fetching.batched:
        tickets = [[index] for ticket in tickets for index in ticket][:_SAMPLES]
    with stage.untouched(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cache = open_cache(fetching.dataset, _TRIAL_CACHE_GB)
        store, empty_bytes = cache._store, cache._store.used_bytes
        load = replace(through_cache(fetching, cache), collate_fn=_discard).start()
        for ticket in [*tickets, tickets[0]]:
            load(ticket)
            stage.progress()
    if cache._books.refusal or not store.stored:
        return Check(cache._books.refusal or Finding("cache_needs_numbers"))
    return Check(sample_bytes=(store.used_bytes - empty_bytes) // store.stored + 8)


def _discard(samples: Any) -> None:
    return None
