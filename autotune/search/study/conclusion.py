"""Writing down what a search found."""

import statistics
from dataclasses import dataclass

from autotune.model.measure import Facts, Veto
from autotune.model.memory import loading_bytes
from autotune.model.settings import Settings
from autotune.profile.evidence import CacheResult, Evidence, Gain, Rejection, Result, TrialRow, Verdict
from autotune.search.study import diagnosis
from autotune.search.study.caching import cache_gb
from autotune.search.study.lab import Lab
from autotune.search.study.race import Race
from autotune.units import GB


@dataclass(frozen=True)
class Outcome:
    loader: Settings
    pipeline: Settings | None
    facts: Facts
    evidence: Evidence


def conclude(
    lab: Lab, race: Race | None, faults: list[tuple[Settings, Veto]], verdict: Verdict, cold_period: float | None
) -> Outcome:
    """`verdict` stands unless the race or a fault says otherwise."""
    loader, pipeline = race.winners() if race else (lab.baseline, None)
    best = pipeline or loader
    if faults:
        verdict = "own_settings_wrong"
    elif best != lab.baseline:
        verdict = "faster"
    elif race and race.is_finished:
        verdict = "too_noisy" if race.could_hide_a_gain() else "no_gain"
    raced = race.periods[lab.baseline] if race else []
    baseline_period = statistics.geometric_mean(raced) if raced else lab.period(lab.baseline)

    def result(settings: Settings) -> Result:
        gain = race.against_baseline(settings).gain() if race and settings != lab.baseline else None
        return _result(lab, settings, baseline_period / (gain.ratio if gain else 1), gain)

    best_period = 1 / result(best).batches_per_second
    cache = None
    if best.cache_ram_gb and lab.epoch_batches:
        uncached = min(lab.period(one) for one in lab.timed() if not one.cache_ram_gb)
        first_seconds = (cold_period or uncached) * lab.epoch_batches
        cache = CacheResult(lab.cache_share(best), first_seconds, best_period * lab.epoch_batches)
    ceiling = lab.ceiling and min(lab.ceiling.seconds / lab.ceiling.batches, lab.rates.step)
    evidence = Evidence(
        verdict=verdict,
        baseline=result(lab.baseline),
        loader=result(loader),
        pipeline=result(pipeline) if pipeline else None,
        ceiling=Result("data costs nothing", 1 / ceiling, _epoch_seconds(lab, ceiling)) if ceiling else None,
        cache=cache,
        advice_cache_ram_gb=cache_gb(lab, loader) if lab.cache_needs_bytes and lab.options.constrain else None,
        ms_per_batch=diagnosis.ms_per_batch(lab) if lab.forecast.base_bytes else {},
        faults=[Rejection(settings.describe(), veto.cause, veto.fix) for settings, veto in faults],
        rejections=_rejections(lab, [veto for _, veto in faults], baseline_period),
        unchecked=list(lab.unchecked),
        advice=diagnosis.advice(lab, best, best_period) if lab.forecast.base_bytes else [],
        notes=_notes(lab, loader, best, bool(faults)),
        check_seconds=lab.check_seconds,
        seed=lab.options.seed,
        trials=[_row(lab, settings) for settings, readings in lab.readings.items() if readings],
    )
    return Outcome(loader, pipeline, lab.facts, evidence)


def _epoch_seconds(lab: Lab, period: float) -> float | None:
    return period * lab.epoch_batches if lab.epoch_batches else None


def _ram_gb(lab: Lab, settings: Settings) -> float | None:
    timings = [reading.timing for reading in lab.readings[settings]]
    measured = (lab.forecast.base_bytes or timings[0].idle_ram_bytes or 0) + max(map(loading_bytes, timings))
    # A trial fills little of the cache, but a real run fills it.
    cache = min(settings.cache_ram_gb * GB, lab.cache_needs_bytes) * lab.facts.ranks_on_node
    return (measured + cache) / GB if measured else None


def _result(lab: Lab, settings: Settings, period: float, gain: Gain | None) -> Result:
    ram_gb = _ram_gb(lab, settings)
    forecast = max(lab.forecast.ram_bytes(settings) / GB, ram_gb or 0) if lab.forecast.base_bytes else None
    return Result(settings.describe(), 1 / period, _epoch_seconds(lab, period), ram_gb, forecast, gain)


def _row(lab: Lab, settings: Settings) -> TrialRow:
    periods = [reading.period for reading in lab.readings[settings]]
    speeds = 1 / lab.period(settings), 1 / max(periods), 1 / min(periods)
    return TrialRow(settings.describe(), settings.family, settings.num_workers, *speeds, _ram_gb(lab, settings))


def _rejections(lab: Lab, faults: list[Veto], baseline_period: float) -> list[Rejection]:
    """One for each fix, with the setting that it would help most."""
    by_fix: dict[str, Rejection] = {}
    for settings, veto in [*lab.vetoes.found, *lab.skipped.items()]:
        if veto in faults:
            continue
        period = lab.rates.step if settings.cache_ram_gb else lab.rates.period(settings)
        if veto.scope == "pinning":
            period -= (lab.facts.device_copy_seconds or 0) / 2
        name = "the cache" if veto.scope == "cache" else settings.describe()
        rejection = Rejection(name, veto.cause, veto.fix, max(1.0, round(baseline_period / max(period, 1e-9), 2)))
        key = "".join(letter for letter in veto.cause if not letter.isdigit())[:40]
        if key not in by_fix or (rejection.would_unlock or 0) > (by_fix[key].would_unlock or 0):
            by_fix[key] = rejection
    return list(by_fix.values())


def _notes(lab: Lab, loader: Settings, best: Settings, has_faults: bool) -> list[str]:
    notes = []
    if has_faults:
        notes.append(f'"Yours" and the gains refer to the nearest sound setting: {lab.baseline.describe()}.')
    elif veto := lab.baseline.num_workers and lab.forecast.base_bytes and lab.forecast.veto(lab.baseline):
        notes.append(f"Your own settings ran, but are at risk when their queues fill: {veto.cause}. {veto.fix}")
    if warning := diagnosis.page_cache_warning(lab):
        notes.append(warning)
    if lab.draws_randomly and best.batches_ahead and not best.processes:
        notes.append(
            "With this pipeline, seeded runs do not repeat: its threads share the trainer's random generators."
        )
    if lab.facts.is_stream and max(best.processes, 1) != max(lab.baseline.processes, 1):
        notes.append("Another number of workers interleaves the stream's shards differently; the samples are the same.")
    if loader.persistent_workers != lab.baseline.persistent_workers and not lab.facts.is_stream:
        notes.append(
            "Switching persistent_workers by hand changes a seeded shuffle from epoch 2; wrap and run keep it."
        )
    if lab.epoch_batches is None:
        notes.append("The epoch's length is unknown, so worker restarts are not in these figures.")
    if lab.forecast.other_loaders:
        notes.append("Speeds and gains are for training steps; validation and saving take what they took before.")
    return notes
