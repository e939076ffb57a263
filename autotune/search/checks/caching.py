"""What a cache would hold for this dataset, how large it would grow, and how much of the loading it would spare."""

import random
import time
import warnings
from dataclasses import replace
from typing import Any

from autotune.cache.caches import Cache, open_cache, patch_libraries, through_cache
from autotune.cache.estimate import Survey, take_left
from autotune.dataset.fetching import Fetch
from autotune.dataset.summary import length_of
from autotune.findings.finding import Finding
from autotune.search.checks.rehearsal import Stage
from autotune.tuning.measure import Check

_TIMED_SAMPLES = 8
# A trial of the cache loads its samples again, so it would be credited with whatever else makes that quicker.
_OWN_CACHE_SHARE, _LEAST_SPARED_SECONDS = 0.4, 0.001
_TRIAL_CACHE_GB = 16  # room for a few samples of any size
# Enough to see how samples share files, if it can be had in about a second.
_SURVEYED_SAMPLES, _SURVEY_SECONDS = 256, 1.0
_MOST_INDICES, _DRAWING_SECONDS = 200_000, 0.2

# Before the script can take hold of a decoder.
patch_libraries()


def check_caching(stage: Stage) -> Check:
    dataset = stage.recipe.fetching.dataset
    if stage.recipe.fetching.is_stream or not length_of(dataset):
        return Check(Finding("cache_needs_length"))
    with stage.untouched(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        indices, drawn = _some_indices(stage)
        cache, few = open_cache(dataset, _TRIAL_CACHE_GB), indices[:_TIMED_SAMPLES]
        first = _seconds(stage, None, few)
        for _ in range(3):  # the first sample shows what can be kept, and some parts are kept once they repeat
            _seconds(stage, cache, few)
        cached, plain = _seconds(stage, cache, few), _seconds(stage, None, few)
        if not cache.held_bytes:
            return Check(cache.why_empty(dataset))
        if plain < _OWN_CACHE_SHARE * first and first - plain > _LEAST_SPARED_SECONDS:
            return Check(Finding("quicker_without_cache", first=first, again=plain))
        each = cache.held_bytes / len(set(map(repr, few)))
        if not cache.keeps_samples:
            each = _survey(stage, cache, indices).needed_bytes(drawn) / drawn
    return Check(sample_bytes=int(each) + 1, cache_spares=max(0, 1 - cached / plain), keeps_samples=cache.keeps_samples)


def _some_indices(stage: Stage) -> tuple[list[Any], int]:
    """Return indices from all over the sampler, which may go through a shard at a time, and how many it gave."""
    drawn: list[Any] = []
    until = time.perf_counter() + _DRAWING_SECONDS
    for ticket in stage.recipe.tickets:
        if stage.recipe.fetching.batched:
            drawn += ticket
        else:
            drawn.append(ticket)
        if len(drawn) >= _MOST_INDICES or (len(drawn) >= _TIMED_SAMPLES and time.perf_counter() > until):
            break
    return random.Random(0).sample(drawn, min(len(drawn), _SURVEYED_SAMPLES)), len(drawn)


def _loading(stage: Stage, cache: Cache | None) -> Fetch:
    """Return a function that loads one index."""
    fetch = replace(through_cache(stage.recipe.fetching, cache), collate_fn=type).start()

    def load(index: Any) -> None:
        fetch([index] if stage.recipe.fetching.batched else index)
        stage.progress()

    return load


def _seconds(stage: Stage, cache: Cache | None, indices: list[Any]) -> float:
    """Return the median time of a load, since a hit is now and then checked by loading it again."""
    load, seconds = _loading(stage, cache), []
    for index in indices:
        began = time.perf_counter()
        load(index)
        seconds.append(time.perf_counter() - began)
    return sorted(seconds)[len(seconds) // 2]


def _survey(stage: Stage, cache: Cache, indices: list[Any]) -> Survey:
    survey, load, until = Survey(entries=[]), _loading(stage, cache), time.perf_counter() + _SURVEY_SECONDS
    cache.lists_entries = True
    for index in indices:
        load(index)
        survey.add(take_left() or Survey())
        if survey.samples >= _TIMED_SAMPLES and time.perf_counter() > until:
            break
    return survey
