"""Where the time goes, and what would help where settings cannot."""

import math

from autotune.search.study.timer import Timer
from autotune.search.study.trials import Trials
from autotune.search.study.windows import restart_seconds
from autotune.tuning.measure import OtherLoader
from autotune.tuning.settings import LEAST_FREE_VRAM_SHARE, Settings
from autotune.tuning.worker_lines import stock_worker_advice
from autotune.units import format_duration, format_size

# The best setting is limited by something other than the step if it is this much slower than the ceiling.
_SHORT_OF_CEILING = 1.1
_NEARLY_FULL_VRAM_SHARE = 0.05
_NOTABLE_SHARE = 0.1
_DEAR_START_SECONDS = 0.5
# Samples this cheap cost mostly the Python call that fetches them.
_TRIVIAL_SAMPLE_SECONDS = 50e-6


def ms_per_batch(trials: Trials) -> dict[str, float]:
    """Return where the time goes under the user's own settings."""
    reading = trials.timer.readings[trials.baseline][-1]
    timing, rates = reading.timing, trials.timer.rates
    waiting = min(rates.reading, timing.load)
    collate = timing.collate * (timing.load_cpu / max(timing.load - waiting, timing.load_cpu, 1e-9))
    others = trials.timer.wait_for_others
    parts = {
        "sampler": _if_notable(timing.sampler, reading.period),
        "reading": waiting,
        "waiting_for_a_core": _if_notable(timing.load_queued, timing.load),
        "sample_cpu": max(0, timing.load_cpu - collate),
        "collate": collate,
        "device_copy": trials.facts.device_copy_seconds or 0,
        "other_loaders": others,
        "step": rates.step - others,
    }
    if trials.baseline.processes:
        parts["hand_over"] = max(0, timing.worker_cpu - timing.load_cpu) + timing.wait_cpu
        restart = restart_seconds(reading.window, timing, rates.step)
        if reading.window.whole_epochs and not trials.baseline.persistent_workers:
            restart = timing.stop_seconds + rates.start_seconds(trials.baseline.processes)
        parts["worker_restarts"] = restart / (trials.timer.epoch_batches or math.inf)
    return {name: seconds * 1000 for name, seconds in parts.items() if seconds > 0}


def _if_notable(seconds: float, whole_seconds: float) -> float:
    if seconds > _NOTABLE_SHARE * whole_seconds:
        return seconds
    return 0


def advice(trials: Trials, best: Settings, period: float) -> list[str]:
    if period <= trials.timer.rates.step * _SHORT_OF_CEILING:
        found = [_at_the_ceiling(trials, best)]
        found += [f"Not measured: {one}" for one in trials.timer.latest(best).step_findings]
    else:
        found = _what_limits_loading(trials, best) or ["What keeps this short of the ceiling is unknown."]
    found += _for_stock_workers(trials, best)
    return found + _about_other_loaders(trials, period) + _about_threads(trials) + _about_the_device(trials, best)


def _at_the_ceiling(trials: Trials, best: Settings) -> str:
    timing = trials.timer.latest(best)
    if timing.other_wait > _NOTABLE_SHARE * timing.period:
        return "This loader keeps up. The steps wait for another one."
    epoch_seconds = timing.period * (trials.timer.epoch_batches or math.inf)
    if any(pass_seconds(one) > _NOTABLE_SHARE * epoch_seconds for one in trials.timer.forecast.other_loaders):
        return "This loader keeps up."
    seen = " over the stream's start" if trials.facts.is_stream else ""
    return f"The step is the limit now{seen}: only a faster model, precision or device will speed this up further."


def _for_stock_workers(trials: Trials, best: Settings) -> list[str]:
    if best.family != "pooled":
        return []
    stock = [trials.timer.pooled(one).full_collections for one in trials.timed("stock") if one.processes]
    collections = max(stock, default=0)
    return stock_worker_advice(cap_native_threads=best.cap_native_threads, full_collections_per_batch=collections)


def _about_other_loaders(trials: Trials, period: float) -> list[str]:
    found, epoch_seconds = [], period * (trials.timer.epoch_batches or math.inf)
    for other in trials.timer.forecast.other_loaders:
        name, workers = f"The loader at {other.place}", other.settings.processes
        if other.live_workers > workers:
            found.append(
                f"{name} is made again and again, and each copy keeps its workers: {other.live_workers} so far. "
                "Make it once, or turn persistent_workers off."
            )
        if (seconds := pass_seconds(other)) > _NOTABLE_SHARE * epoch_seconds:
            found.append(
                f"{name} loads for about {format_duration(seconds)} a pass under your settings, beside "
                f"{format_duration(epoch_seconds)} for an epoch here."
            )
        elif workers and not other.settings.persistent_workers and other.start_seconds > _DEAR_START_SECONDS:
            found.append(f"{name} starts its workers for every pass, at {other.start_seconds:.1f} s each.")
    return found


def pass_seconds(other: OtherLoader) -> float:
    """Estimate a pass of a loader that does not feed the steps, from its first batches. It is 0 if unknown."""
    if other.wait_a_step is not None:
        return 0
    loading = (other.load_seconds or 0) * (other.epoch_batches or 0) / max(1, other.settings.num_workers)
    if other.settings.persistent_workers:
        return loading
    return loading + other.settings.processes * other.start_seconds


def _about_threads(trials: Trials) -> list[str]:
    if trials.options.threads or trials.options.constrain or trials.facts.is_stream:
        return []
    if any(veto.kind == "unpicklable" for _, veto in trials.vetting.vetoes.found):
        return ["Thread workers need no pickling. If the dataset is thread-safe, search again with --threads."]
    if trials.timer.rates.reading > max(trials.timer.rates.load_cpu, trials.timer.rates.step):
        return ["Threads would wait in less RAM than workers. If the dataset is thread-safe, try --threads."]
    return []


def _what_limits_loading(trials: Trials, best: Settings) -> list[str]:
    rates, facts, found = trials.timer.rates, trials.facts, []
    cpu, timing, period = rates.cpu(best), trials.timer.pooled(best), trials.timer.period(best)
    loss = period - rates.step
    if timing.sampler > loss / 2:
        return [
            f"The sampler takes {timing.sampler * 1000:.1f} ms a batch in the trainer, which no worker can take over."
        ]
    if trials.timer.epoch_batches == 1 and facts.summary.get("batches_per_epoch") != 1:
        return [
            "Your loop makes a new iterator for each batch, so nothing can load ahead. Keep one, and call next() on it."
        ]
    if facts.cores < min(2, trials.timer.forecast.resources.cores / facts.ranks_on_node):
        return [
            "After its imports the script may use only one core, and its workers inherit that. Some library or "
            "OMP_PROC_BIND has narrowed it; widen it again with os.sched_setaffinity."
        ]
    if timing.load_queued > timing.load / 4 and rates.busy_share(timing) < 0.6:
        found.append("Loading waits for cores that other programs keep busy. Search again when the machine is quiet.")
    cores_needed = (cpu + rates.step_cpu) / rates.step
    if cores_needed > rates.cores * 0.9 and not rates.reading > cpu:
        each = " a rank" if facts.ranks_on_node > 1 else ""
        found.append(
            f"The cores are the limit: loading and the step need about {max(cores_needed, rates.cores + 1):.0f}{each} "
            f"to reach the ceiling, and there are {rates.cores:g}. Use more cores, or cheaper decoding."
        )
    if rates.reading > cpu and timing.disk_bytes:
        found.append("Loading mostly waits for storage. Copy the data to a local disk, or read it in larger pieces.")
    elif rates.reading > cpu:
        found.append("Loading mostly waits, and what for is unknown: it may be storage, a network or a lock.")
    samples = facts.summary.get("batch_size") or 1
    if not (facts.has_batched_indexing or facts.is_stream) and rates.load_cpu / samples < _TRIVIAL_SAMPLE_SECONDS:
        found.append(
            "Samples are tiny, so fetching them one by one is the cost. Index whole batches with __getitems__."
        )
    return found


def _about_the_device(trials: Trials, best: Settings) -> list[str]:
    facts, found, free = trials.facts, [], trials.timer.free_vram_share
    if facts.vram_can_spill and free is not None and free < LEAST_FREE_VRAM_SHARE:
        sentences = [f"Only {free:.0%} of VRAM stayed free."]
        if free < _NEARLY_FULL_VRAM_SHARE:
            sentences.append(
                "VRAM is nearly full: on Windows the overflow goes to system memory, which can slow the step many "
                "times over, and no loader setting cures that. Use a smaller batch or model."
            )
        if trials.options.pin_memory == "auto":
            sentences.append("Pinning was not tried; --pin-memory allow would.")
        found.append(" ".join(sentences))
    batch = trials.timer.forecast.batch
    if facts.can_pin and not batch.torch_can_pin and (best.stock or not best.pin_memory):
        found.append(f"Torch cannot pin {batch.type_name}. Give it a pin_memory() method to speed up the device copy.")
    return found


def page_cache_warning(timer: Timer) -> str | None:
    timings = [
        reading.timing for readings in timer.readings.values() for reading in readings if reading.timing.read_bytes
    ]
    if not timings or not timer.epoch_batches:
        return None
    epoch_bytes = timings[0].read_bytes * timer.epoch_batches * timer.forecast.facts.ranks_on_node
    disk_share = sum(timing.disk_bytes for timing in timings) / sum(timing.read_bytes for timing in timings)
    if disk_share > 0.5 or epoch_bytes < timer.forecast.resources.ram_bytes - timer.forecast.base_bytes:
        return None
    return (
        f"Trials seem to have read from the page cache, but an epoch reads about {format_size(epoch_bytes)}, "
        "more than fits there. Real epochs may be slower and want more workers."
    )
