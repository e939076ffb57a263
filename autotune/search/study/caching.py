"""Sizing the RAM cache, and the settings to try it with."""

import math
from collections.abc import Iterator

from autotune.model.measure import TrialFailed, Veto
from autotune.model.settings import Settings
from autotune.search.study.lab import Lab
from autotune.search.study.space import Space
from autotune.units import GB

# Samples that we did not size may be larger, and memory that the cache does not fill costs nothing.
_SIZE_MARGIN = 1.05
_LEAST_SHARE = 0.05


def cached_candidates(lab: Lab, space: Space) -> Iterator[Settings]:
    """Cheapest first: with a full cache there is little left for workers to do."""
    if not lab.options.cache or not _size_the_cache(lab) or "pooled" not in space.families:
        return
    fastest = [
        min(members, key=lab.period)
        for family in ("threads", "pooled")
        if (members := [settings for settings in lab.timed() if settings.family == family])
    ]
    for settings in (space.setting("queue", 0), space.setting("pooled", 1), *fastest, Settings(stock=False)):
        if gigabytes := cache_gb(lab, settings):
            yield settings.updated(cache_ram_gb=gigabytes)


def cache_gb(lab: Lab, settings: Settings) -> float:
    """What the dataset needs, as far as there is room beside `settings`; 0 if that is too little to help."""
    room = lab.forecast.cache_room_bytes(settings)
    if room < _LEAST_SHARE * lab.cache_needs_bytes:
        veto = Veto("too little RAM is left to cache a useful share", "Free RAM, or raise --ram-budget.", "cache")
        lab.skipped.setdefault(settings.updated(cache_ram_gb=round(lab.cache_needs_bytes / GB, 3)), veto)
        return 0
    return min(math.ceil(lab.cache_needs_bytes * _SIZE_MARGIN / 1e6), math.floor(room / 1e6)) / 1000


def _size_the_cache(lab: Lab) -> bool:
    probe = Settings(stock=False, cache_ram_gb=1)
    try:
        check = lab.check(probe, lab.baseline)
        veto = check.veto
    except TrialFailed as failure:
        veto = Veto(failure.veto.cause, failure.veto.fix, "cache")
    if veto:
        lab.reject(probe, veto)
        return False
    lab.cache_needs_bytes = check.sample_bytes * lab.facts.summary["samples"]
    return True
