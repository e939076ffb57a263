"""Writing down what a search found."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from autotune.profile.evidence import CacheResult, Evidence, Gain, Rejection, Result, TrialRow, Verdict
from autotune.search.study import caching, diagnosis
from autotune.search.study.race import Race
from autotune.search.study.statistics import LEAST_GAIN
from autotune.search.study.timer import Timer
from autotune.search.study.trials import Trials
from autotune.tuning.measure import Facts, OtherLoader
from autotune.tuning.memory import loading_bytes
from autotune.tuning.settings import Settings
from autotune.units import GB

_IMPOSSIBLE = 1.4  # times the ceiling's speed: more than a noisy machine explains


@dataclass(frozen=True)
class Outcome:
    loader: Settings
    pipeline: Settings | None
    facts: Facts
    evidence: Evidence
    other_loaders: tuple[OtherLoader, ...]

    def sections(self) -> dict[str, Any]:
        workload = {key: value for key, value in self.facts.summary.items() if value is not None}
        pipeline = {"pipeline": self.pipeline.section()} if self.pipeline else {}
        return {"loader": self.loader.section(), **pipeline, "workload": workload}


def conclude(trials: Trials, race: Race | None, verdict: Verdict, cold_period: float | None, reason: str) -> Outcome:
    """`verdict` stands unless the race or a fault says otherwise. `reason` is why it may be unconfirmed."""
    loader, pipeline = race.winners() if race else (trials.baseline, None)
    best, timer = pipeline or loader, trials.timer
    if trials.faults:
        verdict = "own_settings_wrong"
    elif best != trials.baseline:
        verdict = "faster"
    elif race and race.is_finished:
        verdict = "too_noisy" if race.could_hide_a_gain() else "no_gain"
    raced = race.periods[trials.baseline] if race else []
    baseline_period = statistics.geometric_mean(raced) if raced else timer.period(trials.baseline)
    own = timer.pooled(trials.baseline)
    cpu_share = min(1, (own.trainer_cpu + own.worker_cpu) / own.period)

    def result(settings: Settings) -> Result:
        gain = race.against_baseline(settings).gain(cpu_share) if race and settings != trials.baseline else None
        return _result(timer, settings, baseline_period / (gain.ratio if gain else 1), gain)

    best_period = 1 / result(best).batches_per_second
    cache = None
    if best.cache_ram_gb and timer.epoch_batches:
        uncached = min(timer.period(one) for one in trials.timed() if not one.cache_ram_gb)
        first_seconds = (cold_period or uncached) * timer.epoch_batches
        cache = CacheResult(timer.cache_share(best), first_seconds, best_period * timer.epoch_batches)
    ceiling = min(timer.ceiling.period, timer.rates.step) if timer.ceiling else None
    fastest = min(trials.timed(), key=timer.period)
    is_promising = verdict == "unconfirmed" and timer.period(fastest) * LEAST_GAIN < baseline_period
    evidence = Evidence(
        best_unconfirmed=_result(timer, fastest, timer.period(fastest), None) if is_promising else None,
        ended_because=reason if verdict == "unconfirmed" else None,
        unreliable_because=_past_the_ceiling(best_period, ceiling) if verdict == "faster" else None,
        verdict=verdict,
        baseline=result(trials.baseline),
        loader=result(loader),
        pipeline=result(pipeline) if pipeline else None,
        ceiling=Result("data costs nothing", 1 / ceiling, _epoch_seconds(timer, ceiling)) if ceiling else None,
        cache=cache,
        advice_cache_ram_gb=caching.cache_gb(trials, loader)
        if timer.cache_needs_bytes and trials.options.constrain
        else None,
        ms_per_batch=diagnosis.ms_per_batch(trials) if timer.forecast.base_bytes else {},
        costly_lines=list(map(str, timer.costly_lines)),
        faults=[Rejection(settings.describe(), veto.cause, veto.fix) for settings, veto in trials.faults],
        rejections=_rejections(trials, baseline_period, best_period),
        unchecked=list(dict.fromkeys([*trials.vetting.unchecked, *_unseen(trials, loader, best)])),
        advice=diagnosis.advice(trials, best, best_period) + caching.advice(trials)
        if timer.forecast.base_bytes
        else [],
        notes=_notes(trials, loader, best),
        check_seconds=trials.vetting.check_seconds,
        seed=trials.options.seed,
        trials=[_row(trials, settings) for settings, readings in timer.readings.items() if readings],
    )
    return Outcome(loader, pipeline, trials.facts, evidence, timer.forecast.other_loaders)


def _past_the_ceiling(period: float, ceiling: float | None) -> str | None:
    if not ceiling or period * _IMPOSSIBLE > ceiling:
        return None
    return (
        f"the answer ran at {1 / period:.0f} batches/s, and free data at only {1 / ceiling:.0f}. So steps differ in "
        "cost, or leave work pending that short trials miss. `autotune run` times the whole job."
    )


def _epoch_seconds(timer: Timer, period: float) -> float | None:
    return period * timer.epoch_batches if timer.epoch_batches else None


def _ram_gb(timer: Timer, settings: Settings) -> float | None:
    timings = [reading.timing for reading in timer.readings[settings]]
    measured = (timer.forecast.base_bytes or timings[0].idle_ram_bytes or 0) + max(map(loading_bytes, timings))
    # A trial fills little of the cache, but a real run fills it.
    cache = min(settings.cache_ram_gb * GB, timer.cache_needs_bytes) * timer.forecast.facts.ranks_on_node
    return (measured + cache) / GB if measured else None


def _result(timer: Timer, settings: Settings, period: float, gain: Gain | None) -> Result:
    ram_gb = _ram_gb(timer, settings)
    forecast = max(timer.forecast.ram_bytes(settings) / GB, ram_gb or 0) if timer.forecast.base_bytes else None
    return Result(
        settings.describe(), 1 / period, _epoch_seconds(timer, period), ram_gb, forecast, gain, settings.section()
    )


def _row(trials: Trials, settings: Settings) -> TrialRow:
    timer, proposer = trials.timer, trials.proposers.get(settings, "you")
    periods = [reading.period for reading in timer.readings[settings]]
    speeds = 1 / timer.period(settings), 1 / max(periods), 1 / min(periods)
    return TrialRow(
        settings.describe(), settings.family, settings.num_workers, *speeds, _ram_gb(timer, settings), proposer
    )


def _rejections(trials: Trials, baseline_period: float, best_period: float) -> list[Rejection]:
    """One for each topic, with the setting that it would help most."""
    by_topic: dict[tuple[str, ...], Rejection] = {}
    for settings, veto in [*trials.vetting.vetoes.found, *trials.vetting.skipped.items()]:
        if any(veto == fault for _, fault in trials.faults):
            continue
        period = trials.timer.rates.step if settings.cache_ram_gb else trials.timer.rates.period(settings)
        if veto.scope == "pinning":
            period -= (trials.facts.device_copy_seconds or 0) / 2
        if veto.scope in ("ahead", "processes") and not settings.cache_ram_gb:  # a fix would allow any number
            period = min(period, trials.timer.rates.floor(settings))
        name = {"cache": "the cache", "ahead": "loading ahead"}.get(veto.scope) or settings.describe()
        # A gain that the answer already has is none that a fix would unlock.
        unlocked = round(baseline_period / max(period, 1e-9), 2) if period * LEAST_GAIN < best_period else 1.0
        rejection = Rejection(name, veto.cause, veto.fix, max(1.0, unlocked))
        if veto.topic not in by_topic or (rejection.would_unlock or 0) > (by_topic[veto.topic].would_unlock or 0):
            by_topic[veto.topic] = rejection
    return list(by_topic.values())


def _unseen(trials: Trials, loader: Settings, best: Settings) -> Iterator[str]:
    timer, baseline = trials.timer, trials.baseline
    if loader.persistent_workers and not baseline.persistent_workers:
        yield (
            "Your loop was not seen to change the dataset between epochs. If it does so later, persistent workers "
            "will miss that: then leave persistent_workers off, or use autotune run, which notices."
        )
    if best.batches_ahead and not baseline.batches_ahead and not trials.facts.is_stream:
        yield "If your loop changes the dataset in mid-epoch later on, batches that were loaded ahead will miss that."
    longest = max(one.window.warm + one.timing.batches for one in timer.readings[baseline])
    if trials.facts.is_stream and longest < (timer.epoch_batches or math.inf):
        yield (
            f"Trials saw only the stream's start, {longest} batches at a time. If it loads in bursts, as at each new "
            "shard, real epochs are slower; `autotune run --watch` times them whole."
        )


def _notes(trials: Trials, loader: Settings, best: Settings) -> list[str]:
    notes, forecast = [], trials.timer.forecast
    if trials.faults:
        notes.append(f'"Yours" and the gains refer to the nearest sound setting: {trials.baseline.describe()}.')
    elif veto := trials.baseline.num_workers and forecast.base_bytes and forecast.veto(trials.baseline):
        notes.append(f"Your own settings ran, but are at risk when their queues fill: {veto}")
    if warning := diagnosis.page_cache_warning(trials.timer):
        notes.append(warning)
    if trials.vetting.draws_randomly and best.batches_ahead and not best.processes:
        notes.append(
            "With this pipeline, seeded runs do not repeat: its threads share the trainer's random generators."
        )
    if trials.facts.is_stream and max(best.processes, 1) != max(trials.baseline.processes, 1):
        notes.append(
            "Another number of workers interleaves the stream's shards differently. One epoch was read whole, and "
            "keeps its samples and length."
        )
    if loader.persistent_workers != trials.baseline.persistent_workers and not trials.facts.is_stream:
        notes.append(
            "Switching persistent_workers by hand changes a seeded shuffle from epoch 2; wrap and run keep it."
        )
    if trials.timer.epoch_batches is None:
        notes.append("The epoch's length is unknown, so worker restarts are not in these figures.")
    if best.cap_native_threads:
        notes.append("Capping native threads can change the last bits of a sum in the dataset.")
    if trials.facts.is_stateful:
        notes.append("This loader saves its position by worker, so use the answer from a run's start, not on a resume.")
    if forecast.other_loaders:
        notes.append("Speeds and gains are for this loader's steps alone.")
    return notes
