"""Where the time goes, and what would help where settings cannot."""

from autotune.model.settings import LEAST_FREE_VRAM_SHARE, Settings
from autotune.search.study.timer import Timer
from autotune.search.study.trials import Trials
from autotune.search.study.windows import restart_seconds
from autotune.units import format_size

# The best setting is limited by something other than the step if it is this much slower than the ceiling.
_SHORT_OF_CEILING = 1.1
_NEARLY_FULL_VRAM_SHARE = 0.05
# Samples this cheap cost mostly the Python call that fetches them.
_TRIVIAL_SAMPLE_SECONDS = 50e-6


def ms_per_batch(trials: Trials) -> dict[str, float]:
    """Under the user's own settings."""
    reading = trials.timer.readings[trials.baseline][-1]
    timing, rates = reading.timing, trials.timer.rates
    waiting = min(rates.reading, timing.load) if timing.load else 0
    collate = timing.collate * (timing.load_cpu / max(timing.load - waiting, timing.load_cpu, 1e-9))
    parts = {
        "reading": waiting,
        "sample_cpu": max(0, timing.load_cpu - collate),
        "collate": collate,
        "device_copy": trials.facts.device_copy_seconds or 0,
        "step": rates.step,
    }
    if trials.baseline.processes:
        parts["hand_over"] = max(0, timing.worker_cpu - timing.load_cpu) + timing.wait_cpu
        restart = restart_seconds(reading.window, timing, rates.step)
        if reading.window.whole_epochs and not trials.baseline.persistent_workers:
            restart = timing.stop_seconds + rates.start_seconds(trials.baseline.processes)
        parts["worker_restarts"] = restart / trials.timer.epoch_batches if trials.timer.epoch_batches else 0
    return {name: seconds * 1000 for name, seconds in parts.items() if seconds > 0}


def advice(trials: Trials, best: Settings, period: float) -> list[str]:
    if period <= trials.timer.rates.step * _SHORT_OF_CEILING:
        found = ["The step is the limit now: only a faster model, precision or device will speed this up further."]
    else:
        found = _what_limits_loading(trials, best)
    return found + _about_threads(trials) + _about_the_device(trials, best)


def _about_threads(trials: Trials) -> list[str]:
    if trials.options.threads or trials.options.constrain or trials.facts.is_stream:
        return []
    if any(veto.kind == "unpicklable" for _, veto in trials.vetting.vetoes.found):
        return ["Thread workers need no pickling. If the dataset is thread-safe, search again with --threads."]
    if trials.timer.rates.reading > max(trials.timer.rates.load_cpu, trials.timer.rates.step):
        return ["Loading mostly waits, which threads do in less RAM. If the dataset is thread-safe, try --threads."]
    return []


def _what_limits_loading(trials: Trials, best: Settings) -> list[str]:
    rates, facts, found = trials.timer.rates, trials.facts, []
    cpu = rates.cpu(best)
    cores_needed = (cpu + rates.step_cpu) / rates.step
    if cores_needed > rates.cores * 0.9 and not rates.reading > cpu:
        each = " a rank" if facts.ranks_on_node > 1 else ""
        found.append(
            f"The cores are the limit: loading and the step need about {max(cores_needed, rates.cores + 1):.0f}{each} "
            f"to reach the ceiling, and there are {rates.cores:g}. Use more cores, or cheaper decoding."
        )
        if best.processes and "OpenCV" in facts.thread_pools:
            found.append("OpenCV starts threads in every worker. Call cv2.setNumThreads(0) in worker_init_fn.")
        timing = trials.timer.latest(best)
        if best.processes and "BLAS" in facts.thread_pools and timing.worker_cpu > 2 * timing.load_cpu > rates.step:
            found.append("Workers use much CPU in other threads. If that is BLAS, start with OMP_NUM_THREADS=1.")
    if rates.reading > cpu:
        found.append("Loading mostly waits for storage. Copy the data to a local disk, or read it in larger pieces.")
    samples = facts.summary.get("batch_size") or 1
    if not (facts.has_batched_indexing or facts.is_stream) and rates.load_cpu / samples < _TRIVIAL_SAMPLE_SECONDS:
        found.append(
            "Samples are tiny, so fetching them one by one is the cost. Index whole batches with __getitems__."
        )
    return found


def _about_the_device(trials: Trials, best: Settings) -> list[str]:
    facts, found, free = trials.facts, [], trials.timer.free_vram_share
    if facts.vram_can_spill and free is not None and free < LEAST_FREE_VRAM_SHARE:
        overflow = (
            " VRAM is nearly full: on Windows the overflow goes to system memory, which can slow the step many times "
            "over, and no loader setting cures that. Use a smaller batch or model."
        )
        untried = "" if trials.options.pin_memory != "auto" else " Pinning was not tried; --pin-memory allow would."
        found.append(f"Only {free:.0%} of VRAM stayed free.{overflow * (free < _NEARLY_FULL_VRAM_SHARE)}{untried}")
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
