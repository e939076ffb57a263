"""Whether a dataset may be cached, and what that would take."""

import warnings
from dataclasses import replace
from itertools import islice
from typing import Any

from autotune.loading.cache import BENEATH_AUGMENTATION, open_cache, through_cache, why_uncacheable
from autotune.model.measure import Check, Veto
from autotune.search.checks import epochs
from autotune.search.checks.rehearsal import Stage

_SAMPLES = 8
_TRIAL_CACHE_GB = 16  # reserved, not used: room for a few samples of any size


def check_caching(stage: Stage) -> Check:
    fetching = stage.recipe.fetching
    if reason := why_uncacheable(fetching.dataset):
        return Check(_veto(reason))
    if changes := epochs.unseen_changes(replace(fetching, collate_fn=_discard)):
        return Check(
            Veto(f"could not verify it: {changes[0]} may change samples", BENEATH_AUGMENTATION, "cache", undecided=True)
        )
    tickets: list[Any] = list(islice(stage.recipe.tickets, _SAMPLES))
    if fetching.batched:
        tickets = [[index] for ticket in tickets for index in ticket][:_SAMPLES]
    with stage.untouched(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        store = open_cache(fetching.dataset, _TRIAL_CACHE_GB)
        empty_bytes = store.used_bytes
        load = replace(through_cache(fetching, store), collate_fn=_discard).start()
        for ticket in [*tickets, tickets[0]]:
            load(ticket)
            stage.progress()
    if store.refused:
        reasons = [str(warning.message) for warning in caught if "stopped caching" in str(warning.message)]
        return Check(_veto(reasons[0].partition(": ")[2]))
    if not store.stored:
        return Check(_veto("its indices are not whole numbers."))
    return Check(sample_bytes=(store.used_bytes - empty_bytes) // store.stored + 8)


def _veto(reason: str) -> Veto:
    return Veto(
        f"the dataset cannot be cached: {reason.removesuffix(BENEATH_AUGMENTATION).strip(' .')}",
        BENEATH_AUGMENTATION,
        "cache",
    )


def _discard(samples: Any) -> None:
    return None
