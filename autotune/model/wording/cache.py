"""What speaks against caching."""

from autotune.model.wording.kind import MORE_RAM, Kind, unverified

_CACHE_BENEATH = "Put autotune.cached(dataset, ram_gb=...) beneath the part that varies."


def _uncacheable(why: str) -> Kind:
    return Kind(f"the dataset cannot be cached: {why}", _CACHE_BENEATH, "cache")


KINDS = {
    "cache_needs_length": _uncacheable("it is not a map-style dataset with a length"),
    "cache_needs_numbers": _uncacheable("its indices are not whole numbers"),
    "cache_depends_on_epoch": _uncacheable("its samples can depend on the epoch ({path})"),
    "cache_random": _uncacheable("its samples are random"),
    "cache_outdated": _uncacheable("{what} has changed since its samples were stored"),
    "cache_cannot_watch": _uncacheable("it holds too much in memory to be watched for changes"),
    "cache_gets_whole_batches": _uncacheable("its __getitems__ returns whole batches, not samples"),
    "cache_cannot_pickle": _uncacheable("its samples cannot be pickled ({error})"),
    "samples_may_change": unverified("{change} may change samples", _CACHE_BENEATH, "cache"),
    "no_room_for_cache": Kind("too little RAM is left to cache a useful share", MORE_RAM, "cache"),
}
