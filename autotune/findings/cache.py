"""What speaks against caching, what a cache holds, and what one would gain."""

from autotune.findings.kind import MORE_RAM, Kind
from autotune.units import format_size

_CACHE_BENEATH = "Put autotune.cached(dataset, ram_gb=...) beneath the part that varies."
_WHAT = {True: "whole samples", False: "decoded files and the first steps of transforms"}


def _uncacheable(why: str) -> Kind:
    return Kind(f"the dataset cannot be cached: {why}", _CACHE_BENEATH, "cache")


KINDS = {
    "cache_needs_length": _uncacheable("it is not a map-style dataset with a length"),
    "cache_needs_numbers": _uncacheable("its indices are not whole numbers"),
    "cache_depends_on_epoch": _uncacheable("its samples can depend on the epoch ({path})"),
    "cache_random": _uncacheable("its samples are random"),
    "cache_outdated": _uncacheable("{what} has changed since its samples were stored"),
    "cache_was_stale": _uncacheable("sample {index} has changed unseen, so others may have been served stale"),
    "cache_cannot_watch": _uncacheable("it holds too much in memory to be watched for changes"),
    "cache_gets_whole_batches": _uncacheable("its __getitems__ returns whole batches, not samples"),
    "cache_cannot_pickle": _uncacheable("its samples cannot be pickled ({error})"),
    "cache_finds_nothing": _uncacheable("its samples vary, and it decodes no file in a way that can be kept"),
    "cache_sees_new_files": Kind(
        "the dataset cannot be cached: its files may still be changing", "Finish writing them first.", "cache"
    ),
    "cache_disagrees": Kind(
        "decoding a file again gave another result, though the file looks the same", "Leave out --cache.", "cache"
    ),
    "cache_has_shed": Kind("RAM ran short, so the cache has given memory back and grows no more", MORE_RAM, "cache"),
    "no_room_for_cache": Kind("too little RAM is left to cache a useful share", MORE_RAM, "cache"),
}


def holding(size_bytes: int, is_whole: bool, *, is_full: bool, has_shed: bool) -> str:
    if not size_bytes and not is_full:
        return "holds nothing: no sample or decoded file could be kept, or stay kept."
    held = f"holds {format_size(size_bytes)} of {_WHAT[is_whole]}"
    if has_shed:
        return f"{held}, after giving memory back."
    if is_full:
        return f"{held}, which is all that there is room for."
    return f"{held}."


def prospect(size_bytes: float, is_whole: bool, spared_share: float, gain: float, fitting_share: float = 1) -> str:
    room = ""
    if fitting_share < 1:
        room = f", of which {fitting_share:.0%} fits"
    return (
        f"--cache would keep {_WHAT[is_whole]} in about {format_size(int(size_bytes))} of RAM{room}, and spare "
        f"{spared_share:.0%} of the loading: its batches up to {gain:.1f}x as fast from the second epoch (an estimate)."
    )
