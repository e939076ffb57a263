"""Where the time goes, and what would help where settings cannot."""

from autotune.model.settings import LEAST_FREE_VRAM_SHARE, Settings
from autotune.search.study.lab import Lab
from autotune.search.study.windows import restart_seconds
from autotune.units import format_size

# The best setting is limited by something other than the step if it is this much slower than the ceiling.
_SHORT_OF_CEILING = 1.1
_NEARLY_FULL_VRAM_SHARE = 0.05
# Samples this cheap cost mostly the Python call that fetches them.
_TRIVIAL_SAMPLE_SECONDS = 50e-6


def ms_per_batch(lab: Lab) -> dict[str, float]:
    """Under the user's own settings."""
    reading = lab.readings[lab.baseline][-1]
    timing, rates = reading.timing, lab.rates
    waiting = min(rates.reading, timing.load) if timing.load else 0
    collate = timing.collate * (timing.load_cpu / max(timing.load - waiting, timing.load_cpu, 1e-9))
    parts = {
        "reading": waiting,
        "sample_cpu": max(0, timing.load_cpu - collate),
        "collate": collate,
        "device_copy": lab.facts.device_copy_seconds or 0,
        "step": rates.step,
    }
    if lab.baseline.processes:
        parts["hand_over"] = max(0, timing.worker_cpu - timing.load_cpu) + timing.wait_cpu
        restart = restart_seconds(reading.window, timing, rates.step)
        if reading.window.whole_epochs and not lab.baseline.persistent_workers:
            restart = timing.stop_seconds + rates.start_seconds(lab.baseline.processes)
        parts["worker_restarts"] = restart / lab.epoch_batches if lab.epoch_batches else 0
    return {name: seconds * 1000 for name, seconds in parts.items() if seconds > 0}


def advice(lab: Lab, best: Settings, period: float) -> list[str]:
    if period <= lab.rates.step * _SHORT_OF_CEILING:
        found = ["The step is the limit now: only a faster model, precision or device will speed this up further."]
    else:
        found = _what_limits_loading(lab, best)
    return found + _about_threads(lab) + _about_the_device(lab, best)


def _about_threads(lab: Lab) -> list[str]:
    if lab.options.threads or lab.options.constrain or lab.facts.is_stream:
        return []
    if any("cannot be pickled" in veto.cause for _, veto in lab.vetoes.found):
        return ["Thread workers need no pickling. If the dataset is thread-safe, search again with --threads."]
    if lab.rates.reading > max(lab.rates.load_cpu, lab.rates.step):
        return ["Loading mostly waits, which threads do in less RAM. If the dataset is thread-safe, try --threads."]
    return []


def _what_limits_loading(lab: Lab, best: Settings) -> list[str]:
    rates, facts, found = lab.rates, lab.facts, []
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
        timing = lab.readings[best][-1].timing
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


def _about_the_device(lab: Lab, best: Settings) -> list[str]:
    facts, found, free = lab.facts, [], lab.free_vram_share
    if facts.vram_can_spill and free is not None and free < LEAST_FREE_VRAM_SHARE:
        overflow = (
            " VRAM is nearly full: on Windows the overflow goes to system memory, which can slow the step many times "
            "over, and no loader setting cures that. Use a smaller batch or model."
        )
        untried = "" if lab.options.pin_memory != "auto" else " Pinning was not tried; --pin-memory allow would."
        found.append(f"Only {free:.0%} of VRAM stayed free.{overflow * (free < _NEARLY_FULL_VRAM_SHARE)}{untried}")
    batch = lab.forecast.batch
    if facts.can_pin and not batch.torch_can_pin and (best.stock or not best.pin_memory):
        found.append(f"Torch cannot pin {batch.type_name}. Give it a pin_memory() method to speed up the device copy.")
    return found


def page_cache_warning(lab: Lab) -> str | None:
    timings = [
        reading.timing for readings in lab.readings.values() for reading in readings if reading.timing.read_bytes
    ]
    if not timings or not lab.epoch_batches:
        return None
    epoch_bytes = timings[0].read_bytes * lab.epoch_batches * lab.facts.ranks_on_node
    disk_share = sum(timing.disk_bytes for timing in timings) / sum(timing.read_bytes for timing in timings)
    if disk_share > 0.5 or epoch_bytes < lab.forecast.resources.ram_bytes - lab.forecast.base_bytes:
        return None
    return (
        f"Trials seem to have read from the page cache, but an epoch reads about {format_size(epoch_bytes)}, "
        "more than fits there. Real epochs may be slower and want more workers."
    )
