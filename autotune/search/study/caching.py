"""Sizing the RAM cache, the settings to try it with, and what it would gain where it was not asked for."""

import contextlib
import math
from collections.abc import Iterator

from autotune.findings.cache import prospect
from autotune.findings.finding import Finding
from autotune.search.study.space import Space
from autotune.search.study.trials import Trials
from autotune.tuning.measure import Check, TrialFailed
from autotune.tuning.settings import Settings
from autotune.units import GB

# Samples that we did not size may be larger, and memory that the cache does not fill costs nothing.
_SIZE_MARGIN = 1.05
_LEAST_SHARE = 0.05
_LEAST_GAIN = 1.2
_PROBE = Settings(stock=False, cache_ram_gb=1)


def cached_candidates(trials: Trials, space: Space) -> Iterator[Settings]:
    """Yield the cheapest first if samples are kept whole, which leaves little to do. Augmenting takes the cores."""
    if not trials.options.cache:
        _look_at_the_prospect(trials, space)
        return
    if not (check := _size_the_cache(trials)) or "pooled" not in space.families:
        return
    fastest = list(filter(None, map(trials.fastest, ("threads", "pooled"))))
    candidates = [space.setting("queue", 0), space.setting("pooled", 1), *fastest, Settings(stock=False)]
    if not check.keeps_samples:
        candidates.insert(0, space.setting("pooled", math.ceil(trials.timer.rates.cores)))
    for settings in candidates:
        if gigabytes := cache_gb(trials, settings):
            yield settings.updated(cache_ram_gb=gigabytes)


def advice(trials: Trials) -> list[str]:
    """Say what `--cache` would cost and gain, where it was not given and that is worth a line."""
    if (check := trials.cache_prospect) is None or check.veto or not check.cache_spares:
        return []
    best = min(trials.timed(), key=trials.timer.period)
    period, needed = trials.timer.period(best), check.sample_bytes * trials.facts.summary["samples"]
    fitting = min(1.0, max(0.0, trials.timer.forecast.cache_room_bytes(best)) / needed)
    spared = check.cache_spares * fitting
    gain = period / max(trials.timer.rates.step, period * (1 - spared))
    if gain < _LEAST_GAIN:
        return []
    return [prospect(needed, check.keeps_samples, spared, gain, fitting)]


def _look_at_the_prospect(trials: Trials, space: Space) -> None:
    """Size the cache for the report. That takes a second, spent only where no number of workers would be enough."""
    period = min(*map(trials.timer.period, trials.timed()), trials.timer.rates.floor(space.setting("pooled", 1)))
    can_be_used = not (trials.options.constrain or trials.facts.is_stream or trials.facts.stock_only)
    if can_be_used and period >= _LEAST_GAIN * trials.timer.rates.step and trials.cache_prospect is None:
        with contextlib.suppress(TrialFailed):
            trials.cache_prospect = trials.measure.check(_PROBE, trials.baseline)


def cache_gb(trials: Trials, settings: Settings) -> float:
    """Return what the dataset needs, as far as there is room beside `settings`, or 0 if that is too little to help."""
    room, needed = trials.timer.forecast.cache_room_bytes(settings), trials.timer.cache_needs_bytes
    if room < _LEAST_SHARE * needed:
        trials.vetting.skip(settings.updated(cache_ram_gb=round(needed / GB, 3)), Finding("no_room_for_cache"))
        return 0
    return min(math.ceil(needed * _SIZE_MARGIN / 1e6), math.floor(room / 1e6)) / 1000


def _size_the_cache(trials: Trials) -> Check | None:
    try:
        check = trials.vetting.check(_PROBE, trials.baseline)
    except TrialFailed as failure:
        check = Check(failure.veto.scoped("cache"))
    if check.veto:
        trials.reject(_PROBE, check.veto)
        return None
    return check
