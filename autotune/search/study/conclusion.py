"""Writing down what a search found."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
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
from autotune.units import GB, format_size

_IMPOSSIBLE = 1.4  # times the ceiling's speed: more than a noisy machine explains


@dataclass(frozen=True)
class Outcome:
    """The answers for one loader, and what they rest on."""

    loader: Settings
    pipeline: Settings | None
    facts: Facts
    evidence: Evidence
    other_loaders: tuple[OtherLoader, ...]

    def sections(self) -> dict[str, Any]:
        workload = {key: value for key, value in self.facts.summary.items() if value is not None}
        if self.pipeline is None:
            return {"loader": self.loader.section(), "workload": workload}
        return {"loader": self.loader.section(), "pipeline": self.pipeline.section(), "workload": workload}


def conclude(trials: Trials, race: Race | None, verdict: Verdict, cold_period: float | None, reason: str) -> Outcome:
    """Return the outcome. `verdict` stands unless the race or a fault says otherwise; `reason` is why it ended."""
    timer, loader, pipeline = trials.timer, trials.baseline, None
    baseline_period = timer.period(trials.baseline)
    if race and race.periods[trials.baseline]:
        loader, pipeline = race.winners()
        baseline_period = statistics.geometric_mean(race.periods[trials.baseline])
    best = pipeline or loader
    own = timer.pooled(trials.baseline)
    cpu_share = min(1, (own.trainer_cpu + own.worker_cpu) / own.period)

    def result(settings: Settings) -> Result:
        if race is None or settings == trials.baseline:
            return _result(timer, settings, baseline_period, None)
        gain = race.against_baseline(settings).gain(cpu_share)
        return _result(timer, settings, baseline_period / gain.ratio, gain)

    best_period = 1 / result(best).batches_per_second
    evidence = Evidence(
        verdict=_verdict(trials, race, best, verdict),
        baseline=result(trials.baseline),
        loader=result(loader),
        pipeline=result(pipeline) if pipeline else None,
        ceiling=_ceiling(timer),
        cache=_cache(trials, best, best_period, cold_period),
        costly_lines=list(map(str, timer.costly_lines)),
        faults=[Rejection(settings.describe(), veto.cause, veto.fix) for settings, veto in trials.faults],
        check_seconds=trials.vetting.check_seconds,
        seed=trials.options.seed,
        unchecked=list(dict.fromkeys([*trials.vetting.unchecked, *_unseen(trials, loader, best)])),
        notes=_notes(trials, loader, best),
        trials=[_row(trials, settings) for settings, readings in timer.readings.items() if readings],
    )
    if timer.cache_needs_bytes and trials.options.constrain:
        evidence = replace(evidence, advice_cache_ram_gb=caching.cache_gb(trials, loader))
    evidence = replace(evidence, rejections=_rejections(trials, baseline_period, best_period))
    if timer.forecast.base_bytes:  # the search got as far as the ceiling
        advice = diagnosis.advice(trials, best, best_period) + caching.advice(trials)
        evidence = replace(evidence, ms_per_batch=diagnosis.ms_per_batch(trials), advice=advice)
    if evidence.verdict == "faster" and evidence.ceiling:
        evidence = replace(evidence, unreliable_because=_past_the_ceiling(1 / best_period, evidence.ceiling))
    if evidence.verdict == "unconfirmed":
        evidence = replace(evidence, ended_because=reason, best_unconfirmed=_promising(trials, baseline_period))
    return Outcome(loader, pipeline, trials.facts, evidence, timer.forecast.other_loaders)


def _verdict(trials: Trials, race: Race | None, best: Settings, otherwise: Verdict) -> Verdict:
    if trials.faults:
        return "own_settings_wrong"
    if best != trials.baseline:
        return "faster"
    if race is None or not race.is_finished:
        return otherwise
    if race.could_hide_a_gain():
        return "too_noisy"
    return "no_gain"


def _ceiling(timer: Timer) -> Result | None:
    if timer.ceiling is None:
        return None
    period = min(timer.ceiling.period, timer.rates.step)
    return Result("data costs nothing", 1 / period, _epoch_seconds(timer, period))


def _cache(trials: Trials, best: Settings, period: float, cold_period: float | None) -> CacheResult | None:
    timer = trials.timer
    if not (best.cache_ram_gb and timer.epoch_batches):
        return None
    uncached = min(timer.period(one) for one in trials.timed() if not one.cache_ram_gb)
    first_seconds = (cold_period or uncached) * timer.epoch_batches
    return CacheResult(timer.cache_share(best), first_seconds, period * timer.epoch_batches)


def _promising(trials: Trials, baseline_period: float) -> Result | None:
    fastest = min(trials.timed(), key=trials.timer.period)
    if (period := trials.timer.period(fastest)) * LEAST_GAIN >= baseline_period:
        return None
    return _result(trials.timer, fastest, period, None)


def _past_the_ceiling(speed: float, ceiling: Result) -> str | None:
    if speed < _IMPOSSIBLE * ceiling.batches_per_second:
        return None
    return (
        f"the answer ran at {speed:.0f} batches/s, and free data at only {ceiling.batches_per_second:.0f}. So steps "
        "differ in cost, or leave work pending that short trials miss. `autotune run` times the whole job."
    )


def _epoch_seconds(timer: Timer, period: float) -> float | None:
    return period * (timer.epoch_batches or 0) or None


def _ram_gb(timer: Timer, settings: Settings) -> float | None:
    timings = [reading.timing for reading in timer.readings[settings]]
    measured = (timer.forecast.base_bytes or timings[0].idle_ram_bytes or 0) + max(map(loading_bytes, timings))
    # A trial fills little of the cache, but a real run fills it.
    cache = min(settings.cache_ram_gb * GB, timer.cache_needs_bytes) * timer.forecast.facts.ranks_on_node
    if not measured:
        return None
    return (measured + cache) / GB


def _result(timer: Timer, settings: Settings, period: float, gain: Gain | None) -> Result:
    ram_gb, forecast = _ram_gb(timer, settings), None
    if timer.forecast.base_bytes:
        forecast = max(timer.forecast.ram_bytes(settings) / GB, ram_gb or 0)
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
    """Return one for each topic, with the setting that it would help most."""
    by_topic: dict[tuple[str, ...], Rejection] = {}
    for settings, veto in [*trials.vetting.vetoes.found, *trials.vetting.skipped.items()]:
        if any(veto == fault for _, fault in trials.faults):
            continue
        period = trials.timer.rates.period(settings)
        if settings.cache_ram_gb:
            period = trials.timer.rates.step
        if veto.scope == "pinning":
            period -= (trials.facts.device_copy_seconds or 0) / 2
        if veto.scope in ("ahead", "processes", "stock_workers") and not settings.cache_ram_gb:
            # A fix would allow any number.
            period = min(period, trials.timer.rates.floor(settings))
        name = {"cache": "the cache", "ahead": "loading ahead"}.get(veto.scope) or settings.describe()
        unlocked = 1.0
        if period * LEAST_GAIN < best_period:  # a gain that the answer already has is none that a fix would unlock
            unlocked = round(baseline_period / max(period, 1e-9), 2)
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
    if leaked := trials.timer.leaked_bytes:
        notes.append(
            f"Loading leaks about {format_size(leaked)} with every batch. Unless workers restart for each epoch, "
            "memory grows for as long as the job runs."
        )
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
