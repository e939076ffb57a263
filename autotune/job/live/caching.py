"""The job's caches under `--cache`, and without it, what one would take and gain."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from autotune.cache.caches import Cache, DryRun, open_cache
from autotune.cache.estimate import hit_seconds
from autotune.cache.samples import why_samples_vary
from autotune.errors import AutotuneError
from autotune.findings.cache import holding, prospect
from autotune.findings.finding import Finding
from autotune.job.live.tuner import LiveTuner
from autotune.job.watching import say
from autotune.units import GB

# Memory is taken only as a cache fills, and given back if several of them together take too much.
_SHARE_OF_SPARE_RAM = 0.75
_SURVEYED_SAMPLES = 128
_NOTABLE_SHARE = 0.1  # of all the waiting
_LEAST_GAIN = 1.2
# These are left as the user or a profile set them up.
_HANDS_OFF = ("only_watching", "has_a_profile")


class Caches:
    """The cache of each loader of the job."""

    def __init__(self, *, are_wanted: bool) -> None:
        self._are_wanted = are_wanted
        self._caches: dict[LiveTuner, Cache | None] = {}
        self._could_keep_samples: dict[LiveTuner, bool] = {}

    @property
    def held_bytes(self) -> int:
        return sum(cache.store.entry_bytes for cache in self._caches.values() if cache)

    def for_an_epoch(self, tuner: LiveTuner, dataset: Any) -> Cache | DryRun | None:
        if self._are_wanted:
            return self._cache_of(tuner, dataset)
        if tuner not in self._could_keep_samples:
            self._could_keep_samples[tuner] = tuner.length is not None and not why_samples_vary(dataset)
        # A survey patches libraries, so it runs only in workers, and only for a loader that has kept the job waiting.
        latest = tuner.controller.latest
        is_wanted = latest and latest.is_starved and tuner.known.state.survey.samples < _SURVEYED_SAMPLES
        if not is_wanted:
            return None
        return DryRun()

    def while_only_timed(self, tuner: LiveTuner, loader: Any = None) -> contextlib.AbstractContextManager[None]:
        """For torch's own iterator. The workers that it forks meanwhile go on using the cache."""
        if not (self._are_wanted and tuner.only_timed) or tuner.only_timed.kind in _HANDS_OFF:
            return _NOTHING
        if loader is None:
            cache = self._caches.get(tuner)
        else:
            cache = tuner.guarded(self._cache_of, tuner, loader.dataset)
        if cache:
            return cache.serving(tuner.described["batch_size"] or 1)
        return _NOTHING

    def _cache_of(self, tuner: LiveTuner, dataset: Any) -> Cache | None:
        if tuner not in self._caches:
            self._caches[tuner] = None
            size = _SHARE_OF_SPARE_RAM * min(tuner.room().spare_bytes, 1000 * GB)
            try:
                if size <= 0:
                    raise AutotuneError(str(Finding("no_room_for_cache")))
                keeps_samples = not (tuner.only_timed or isinstance(dataset, IterableDataset))
                self._caches[tuner] = open_cache(dataset, size / GB, keeps_samples=keeps_samples)
            except AutotuneError as error:
                say(f"{tuner.name} is not cached: {error}")
        if cache := self._caches[tuner]:
            cache.follow(dataset)
        return cache

    def shed(self, shortage: Finding) -> bool:
        """Give up a quarter of what each holds. False if that freed too little to be any help."""
        before = self.held_bytes
        for tuner, cache in self._caches.items():
            if cache and cache.store.entry_bytes:
                cache.store.shed(cache.store.entry_bytes / 4)
                say(f"the cache of {tuner.name} gives memory back, as RAM is short")
        return before - self.held_bytes > max(0, shortage.detail("left")) / 10

    def lines(self, tuners: list[LiveTuner]) -> Iterator[str]:
        """For the end of the job's summary."""
        waited = sum(tuner.stopwatch.wait_seconds for tuner in tuners)
        costly = [one for one in self._could_keep_samples if one.stopwatch.wait_seconds > _NOTABLE_SHARE * waited]
        for tuner in tuners:
            if cache := self._caches.get(tuner):
                store = cache.store
                words = holding(store.entry_bytes, cache.keeps_samples, is_full=store.is_full, has_shed=store.has_shed)
                yield f"  The cache of {tuner.name} {words}"
            elif tuner in costly and (words := self._prospect(tuner) or ""):
                yield f"  For {tuner.name}, {words}"

    def _prospect(self, tuner: LiveTuner) -> str | None:
        latest, known, samples = tuner.controller.latest, tuner.known, tuner.described.get("samples")
        if not (latest and latest.is_starved and latest.load and samples and tuner.length):
            return None
        survey = known.state.survey
        share, size = survey.saved_share, survey.needed_bytes(samples)
        is_whole = self._could_keep_samples[tuner] and not known.state.drawn_from and known.evidence.batch_bytes > 0
        is_whole &= not (known.evidence.has_changed or known.evidence.last_miss)
        if is_whole:
            cost = hit_seconds(tuner.described["batch_size"] or 1, known.evidence.batch_bytes)
            share, size = (
                1 - cost / latest.load,
                known.evidence.batch_bytes * samples // (tuner.described["batch_size"] or 1),
            )
        gain = latest.period / max(latest.period - latest.wait, latest.period * (1 - share), 1e-9)
        if gain >= _LEAST_GAIN:
            return prospect(size, is_whole, share, gain)
        return None


_NOTHING = contextlib.nullcontext()
