"""`run --out`: what was found, as a profile. It gives a speed only for the very settings that ran at it."""

import json
import math
from dataclasses import replace
from pathlib import Path

from autotune.files import write_atomically
from autotune.findings.finding import Finding
from autotune.guess.stock import why_unsafe_on_stock
from autotune.job.live.advice import advice
from autotune.job.live.obstacles import why_it_waits
from autotune.job.live.options import Options
from autotune.job.live.tuner import LiveTuner
from autotune.profile.evidence import Result, RunEvidence
from autotune.profile.model import Profile
from autotune.tuning.settings import Settings
from autotune.tuning.worker_lines import stock_worker_advice
from autotune.units import GB, MB

# A cache's budget must also hold its index, which takes up to an eighth of what its entries do.
_CACHE_MARGIN = 1.15
_CACHE_ADVICE = (
    "The job also gained from the cache, which this profile does not hold. Go on using `autotune run`, "
    "or write the profile with --cache."
)
_PERSISTENCE_ADVICE = (
    "`loader` starts its workers anew in each epoch. Add persistent_workers only if your loop "
    "never changes the dataset, as set_epoch does: torch's workers would miss that."
)


def write_profile(options: Options, tuner: LiveTuner, cache_bytes: int) -> None:
    """Write the profile of a loader that has been timed. `cache_bytes` is what the job keeps in RAM for it."""
    assert options.out is not None
    write_atomically(Path(options.out), _as_yaml(_profile_of(options, tuner, cache_bytes)))


def _profile_of(options: Options, tuner: LiveTuner, cache_bytes: int) -> Profile:
    if cache_bytes and not options.cache:
        return _without_speeds(_profile_of(options, tuner, cache_bytes=0))
    own = _as_it_ran(tuner.own, options, tuner)
    found = own
    if not (tuner.only_timed or tuner.has_failed):
        found = _as_it_ran(tuner.controller.kept, options, tuner, cache_bytes)
    objection = why_unsafe_on_stock(tuner.known.evidence)
    if objection and objection.kind == "is_a_stream":  # a profile's workers would shard it
        found = own
    loader, loader_advice = _loader_section(own, found, objection)
    results = _results(options, tuner, cache_bytes)
    evidence = RunEvidence(
        verdict="tuned_live",
        baseline=results.get(tuner.own),
        loader=results.get(loader),
        timeline=tuner.history.timeline(),
        advice=[*loader_advice, *_advice(tuner, found)],
    )
    pipeline = None
    if found.cache_ram_gb or not found.stock:
        answer = replace(found, stock=False)
        pipeline, evidence = answer.section(), replace(evidence, pipeline=results.get(answer))
    if found == own:
        evidence = replace(evidence, verdict="kept_live")
        if reason := _why_inconclusive(tuner):
            evidence = replace(evidence, verdict="unconfirmed", ended_because=reason)
    return Profile(
        loader=loader.section(),
        pipeline=pipeline,
        options={} if options.pin_memory == "auto" else {"pin_memory": options.pin_memory},
        machine=options.machine,
        workload={key: value for key, value in tuner.described.items() if value is not None},
        evidence=evidence.to_dict(),
    )


def _without_speeds(profile: Profile) -> Profile:
    """A profile's cache also keeps whole samples, which this job did not ask for. Without it, no speed holds."""
    evidence = {key: value for key, value in profile.evidence.items() if key not in ("baseline", "loader", "pipeline")}
    return replace(profile, evidence=evidence | {"advice": [_CACHE_ADVICE, *evidence.get("advice", [])]})


def _loader_section(own: Settings, found: Settings, objection: Finding | None) -> tuple[Settings, list[str]]:
    """Return the nearest to `found` that is safe on stock torch, and advice. `objection` is why its workers are not."""
    if not (found.processes or found.stock):  # torch has no queue and no threads
        return own, []
    if objection:
        return own, [f"`loader` keeps your settings, as torch's own workers would not be safe: {objection}"]
    # Our workers notice when the loop changes the dataset. Torch's persistent ones never do.
    loader = Settings().updated(
        num_workers=found.num_workers,
        prefetch_factor=found.prefetch_factor,
        pin_memory=found.pin_memory,
        persistent_workers=own.persistent_workers,
    )
    if found.persistent_workers and not own.persistent_workers:
        return loader, [_PERSISTENCE_ADVICE]
    return loader, []


def _as_it_ran(settings: Settings, options: Options, tuner: LiveTuner, cache_bytes: int = 0) -> Settings:
    """Return `settings` with what the job did to them behind the controller's back."""
    if options.pin_memory == "never" and not tuner.only_timed:
        settings = replace(settings, pin_memory=False)
    if not cache_bytes:
        return settings
    cache_gb = math.ceil(cache_bytes * _CACHE_MARGIN / MB) * MB / GB
    # Without workers there is no hand-over, so torch's way and ours are the same.
    return replace(settings, cache_ram_gb=cache_gb, stock=settings.stock and settings.processes > 0)


def _results(options: Options, tuner: LiveTuner, cache_bytes: int) -> dict[Settings, Result]:
    """Return the speeds that were measured, by the settings that they hold for."""
    if tuner.only_timed and tuner.only_timed.kind == "has_a_profile":  # it ran under settings that we do not see
        return {}
    results = {}
    for reading in filter(None, (tuner.controller.first, tuner.controller.latest)):
        settings = _as_it_ran(reading.settings, options, tuner, cache_bytes)
        if tuner.stands_in(settings):  # under a profile, forked workers restart
            continue
        results[settings] = Result(
            setting=settings.describe(),
            batches_per_second=1 / reading.period,
            epoch_seconds=tuner.length and tuner.length * reading.period,
            settings=settings.section(),
        )
    return results


def _why_inconclusive(tuner: LiveTuner) -> str | None:
    """Return why the run does not show that the user's settings are good, or None if it does."""
    if tuner.only_timed:
        return str(tuner.only_timed)
    if tuner.controller.kept != tuner.own:
        return "only `autotune run` can speed this stream up without changing its order."
    if tuner.has_failed:
        return "an error in autotune ended the tuning."
    latest = tuner.controller.latest
    if latest and not latest.is_starved:
        return None
    return str(why_it_waits(tuner) or "the job ended while its loader still kept it waiting.")


def _advice(tuner: LiveTuner, found: Settings) -> list[str]:
    lines = advice([tuner], tuner.stopwatch.loop_seconds)
    if found.processes and not found.stock:
        counters = tuner.known.state.counters
        rate = counters.full_collections / max(1, counters.batches)
        lines += stock_worker_advice(cap_native_threads=found.cap_native_threads, full_collections_per_batch=rate)
    return lines


def _as_yaml(profile: Profile) -> bytes:
    """Return the profile's file, written without PyYAML, which the job's Python may lack. JSON values are YAML."""
    lines = ["# Written by `autotune run`. `autotune show FILE` explains it."]
    for name, section in profile.to_dict().items():
        if not (isinstance(section, dict) and section):
            lines.append(f"{name}: {json.dumps(section)}")
            continue
        lines.append(f"{name}:")
        lines += [f"  {key}: {json.dumps(value, default=str, ensure_ascii=False)}" for key, value in section.items()]
    # Python's escapes are YAML's, whereas JSON's would split a rare character in two. YAML forbids a bare DEL.
    return "\n".join([*lines, ""]).replace("\x7f", r"\x7f").encode("ascii", "backslashreplace")
