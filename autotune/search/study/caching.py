"""Sizing the RAM cache, and the settings to try it with."""

import math
from collections.abc import Iterator

from autotune.model.findings import Finding
from autotune.model.measure import TrialFailed
from autotune.model.settings import Settings
from autotune.search.study.space import Space
from autotune.search.study.trials import Trials
from autotune.units import GB

# Samples that we did not size may be larger, and memory that the cache does not fill costs nothing.
_SIZE_MARGIN = 1.05
_LEAST_SHARE = 0.05


def cached_candidates(trials: Trials, space: Space) -> Iterator[Settings]:
    """Cheapest first: with a full cache there is little left for workers to do."""
    if not trials.options.cache or not _size_the_cache(trials) or "pooled" not in space.families:
        return
    fastest = list(filter(None, map(trials.fastest, ("threads", "pooled"))))
    for settings in (space.setting("queue", 0), space.setting("pooled", 1), *fastest, Settings(stock=False)):
        if gigabytes := cache_gb(trials, settings):
            yield settings.updated(cache_ram_gb=gigabytes)


def cache_gb(trials: Trials, settings: Settings) -> float:
    """What the dataset needs, as far as there is room beside `settings`; 0 if that is too little to help."""
    room, needed = trials.timer.forecast.cache_room_bytes(settings), trials.timer.cache_needs_bytes
    if room < _LEAST_SHARE * needed:
        trials.vetting.skip(settings.updated(cache_ram_gb=round(needed / GB, 3)), Finding("no_room_for_cache"))
        return 0
    return min(math.ceil(needed * _SIZE_MARGIN / 1e6), math.floor(room / 1e6)) / 1000


def _size_the_cache(trials: Trials) -> bool:
    probe = Settings(stock=False, cache_ram_gb=1)
    try:
        veto = trials.vetting.check(probe, trials.baseline).veto
    except TrialFailed as failure:
        veto = failure.veto.scoped("cache")
    if veto:
        trials.reject(probe, veto)
    return veto is None
