"""What is said of a loader's cache: what it holds, or what `--cache` would do."""

from pathlib import PurePath

from autotune.cache.estimate import hit_seconds
from autotune.dataset.contents import names_used
from autotune.findings.cache import contents, holding, prospect, refusals
from autotune.guess.stock import why_wrong_on_stock
from autotune.job.live.cached_loader import CachedLoader
from autotune.tuning.reading import Reading

_LEAST_GAIN = 1.2
_MOST_OF_THE_LOADING = 0.5
_NOT_TO_BE_KEPT = {"loading_has_effect", "batch_is_the_datasets", "holds_a_position", "differs_from_own_way"}


def what_it_holds(loader: CachedLoader) -> str:
    cache, survey, store = loader.cache, loader.survey, loader.cache.store
    has_results = cache.keeps_samples or survey.has_decoded or None in survey.functions.values()
    if store and store.is_closed:
        return "was dropped, as the disk ran short or a kept result was wrong."
    # Torch's own workers send no surveys.
    if store is None or not store.held_bytes or (survey.samples and not has_results):
        return f"holds nothing: no sample, function or decoded file has been kept.{refusals(survey.functions)}"
    held = holding(
        store.held_bytes,
        contents(cache.keeps_samples, survey.functions),
        is_full=store.is_full,
        hit_share=survey.hits / max(1, survey.hits + survey.misses),
        costs=loader.costs,
    )
    if not cache.keeps_samples:  # other loaders and jobs may have filled it too
        held = f"is the node's, and {held}"
    if cache.keeps_samples or None in survey.functions.values():
        return held
    return held + refusals(survey.functions)


def what_the_flag_would_do(loader: CachedLoader) -> str | None:
    tuner, evidence = loader.tuner, loader.tuner.known.evidence
    latest = tuner.controller.latest
    # In the background, the job may not wait for it at all.
    if not (latest and latest.is_starved and latest.load) or tuner.stopwatch.is_in_background:
        return None
    held = {hold.finding.kind for hold in evidence.holds.values() if hold.finding}
    if why_wrong_on_stock(evidence) or evidence.assigned or held & _NOT_TO_BE_KEPT:
        return None
    if tuner.known.state.drawn_from:
        return _of_a_function(loader, latest)
    return _of_whole_samples(loader, latest)


def _of_whole_samples(loader: CachedLoader, latest: Reading) -> str | None:
    tuner, evidence = loader.tuner, loader.tuner.known.evidence
    samples, may_vary = tuner.described.get("samples"), evidence.has_changed or evidence.last_miss
    if may_vary or not (samples and loader.could_keep_samples and evidence.batch_bytes):
        return None
    share = 1 - hit_seconds(loader.batch_size, evidence.batch_bytes) / latest.load
    restarts = tuner.habits.restart_seconds / max(1, tuner.stopwatch.batches)  # which no cache spares
    gain = latest.period / max(latest.period - latest.wait + restarts, latest.period * (1 - share), 1e-9)
    if gain < _LEAST_GAIN:
        return None
    return prospect(evidence.batch_bytes * samples // loader.batch_size, True, share, gain)


def _of_a_function(loader: CachedLoader, latest: Reading) -> str | None:
    """Name the one that holds most of the costly lines, unless it plainly draws."""
    lines = loader.tuner.lines.costliest()
    if not loader.samples_come_again or latest.period < _LEAST_GAIN * latest.step:
        return None
    for code in loader.functions or ():
        places = {f"{PurePath(code.co_filename).name}:{line}" for _, _, line in code.co_lines()}
        share = sum(one.share for one in lines if PurePath(one.place.where).name in places)
        if share > _MOST_OF_THE_LOADING and not any("rand" in word for word in names_used(code)):
            return (
                f"{share:.0%} of the loading is in {code.co_name}(). If that draws nothing, --cache keeps its results "
                "from one epoch to the next (not measured)."
            )
    return None
