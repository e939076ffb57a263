"""What speaks against caching, what a cache holds, and what one would gain."""

from collections.abc import Mapping

from autotune.findings.kind import MORE_RAM, Kind, unverified
from autotune.units import format_period, format_size

_CACHE_BENEATH = "Put autotune.cached(dataset, ram_gb=...) beneath the part that varies."
_WHAT = {True: "whole samples", False: "decoded files"}


def _uncacheable(why: str) -> Kind:
    return Kind(f"the dataset cannot be cached: {why}", _CACHE_BENEATH, "cache")


KINDS = {
    "cache_needs_length": _uncacheable("it is not a map-style dataset with a length"),
    "cache_needs_numbers": _uncacheable("its indices are not whole numbers"),
    "cache_depends_on_epoch": _uncacheable("its samples can depend on the epoch ({path})"),
    "cache_random": _uncacheable("its samples are random"),
    "cache_outdated": _uncacheable("{what} has changed since its samples were stored"),
    "cache_written_by_loading": _uncacheable("loading a sample changes {what}"),
    "cache_holds_an_iterator": _uncacheable("its samples may depend on how far {what} has been read"),
    "cache_would_untie": _uncacheable("its batches hold its own objects, which the loop may edit")._replace(
        fix="Put copies of them into the sample."
    ),
    "cache_set_up_by_worker": _uncacheable("each worker sets up {what} in its own way"),
    "cache_would_skip_effect": _uncacheable("loading a sample {what}"),
    "cache_was_stale": _uncacheable("sample {index} has changed unseen, so others may have been served stale"),
    "cache_cannot_watch": _uncacheable("it holds too much in memory to be watched for changes"),
    "cache_gets_whole_batches": _uncacheable("its __getitems__ returns whole batches, not samples"),
    "cache_cannot_pickle": _uncacheable("its samples cannot be pickled ({error})"),
    "cache_finds_nothing": _uncacheable("its samples vary, and it decodes no file in a way that can be kept"),
    "cache_sees_new_files": Kind(
        "the dataset cannot be cached: its files may still be changing", "Finish writing them first.", "cache"
    ),
    "quicker_without_cache": unverified(
        "a sample takes {first:.4f} s at first and {again:.4f} s the second time, with no cache of ours",
        "Search again after a whole epoch has run, or use `autotune run --cache`, which times the real job.",
        "cache",
    ),
    "cache_disagrees": Kind(
        "a kept result differs from a new one, though all that was watched is the same", "Run with --no-cache.", "cache"
    ),
    "cache_was_dropped": Kind(
        "the cache was dropped, as the disk ran short or a kept result was wrong", "See to the disk first.", "cache"
    ),
    "no_room_for_cache": Kind(
        "too little RAM or disk is left to cache a useful share", f"{MORE_RAM} Or set TMPDIR to a larger disk.", "cache"
    ),
    "no_place_for_cache": Kind(
        "the cache has no place: {error}", "Set TMPDIR to a folder on a local disk, or give --cache-dir.", "cache"
    ),
}


def contents(is_whole: bool, functions: Mapping[str, str | None]) -> str:
    """`functions` has, by name, why the results of each are not kept."""
    if kept := [f"{name}()" for name, refusal in functions.items() if refusal is None]:
        return f", with the results of {' and '.join(kept)}"
    return f" of {_WHAT[is_whole]}"


def refusals(functions: Mapping[str, str | None]) -> str:
    refused = [f" {name}() is not kept: {refusal}." for name, refusal in functions.items() if refusal]
    return "".join(refused[:2])


def holding(size_bytes: int, what: str, *, is_full: bool, hit_share: float, costs: tuple[float, float] | None) -> str:
    """`costs` are the seconds on a core that a batch takes without it and with it."""
    words = f"holds {format_size(size_bytes)}{what}"
    if is_full:
        words += ", which is all that there is room for"
    if hit_share:
        words += f": {hit_share:.0%} hits"
    if costs:
        words += f", and {format_period(costs[1])} of CPU time a batch, from {format_period(costs[0])}"
    return f"{words}."


def prospect(size_bytes: float, is_whole: bool, spared_share: float, gain: float, fitting_share: float = 1) -> str:
    room = ""
    if fitting_share < 1:
        room = f", of which {fitting_share:.0%} fits"
    return (
        f"--cache would keep {_WHAT[is_whole]} in about {format_size(int(size_bytes))}{room}, and spare "
        f"{spared_share:.0%} of the loading: its batches up to {gain:.1f}x as fast from the second epoch (an estimate)."
    )
