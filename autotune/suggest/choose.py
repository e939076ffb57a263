"""Picking a preset and scaling it down. Nothing is known of the workload, so the sizes here are assumptions."""

from autotune.probe.machine import Machine
from autotune.profile.model import Profile
from autotune.suggest.presets import GPU_PRESETS, WINDOWS_PRESET, load_preset
from autotune.tuning.settings import TORCH_DEFAULT_PREFETCH
from autotune.units import GB, MB, count_of, format_size

_LOW_VRAM_BYTES = 18 * GB  # takes in the cards sold as 16 GB, which have 17.2
_CACHE_SHARE = 0.75  # of available RAM, as SAM-RFI advises; workers may have the rest
_FORKED_WORKER_BYTES = 500 * MB
_SPAWNED_WORKER_BYTES = 1 * GB  # it imports torch again and copies the dataset
_BATCH_BYTES = 100 * MB  # 128 float images of 224x224 are 77 MB
_BATCHES_HELD = 2  # by the training loop: the one just delivered and the one before


def suggest_profile(machine: Machine, preset: str | None = None) -> Profile:
    """Return the named preset, or the one that suits `machine`, never with more than the machine can carry."""
    name = preset or _pick(machine)
    start = load_preset(name)
    wanted_workers, wanted_prefetch = start.loader["num_workers"], start.loader["prefetch_factor"]
    workers, prefetch = wanted_workers, wanted_prefetch
    notes = [f"Based on the {name} preset; nothing was measured."]
    if preset is None and not machine.gpus:
        notes.append("No NVIDIA GPU was found, so that preset is only a cautious default.")

    limits = _worker_limits(machine)
    cause = min(limits, key=limits.__getitem__)
    if limits[cause] < workers:
        workers = limits[cause]
        notes.append(f"Cut from {count_of(wanted_workers, 'worker')} to {workers} to fit {cause}.")
    if workers and (room := _batches_in_shm(machine)) is not None and workers * prefetch > room:
        prefetch = room // workers
        notes.append(f"Cut prefetch from {wanted_prefetch} to {prefetch} to fit /dev/shm.")

    advice = list(start.evidence.get("advice", []))
    evidence = {"measured": False, "preset": name, "advice": advice}
    available_gb = machine.ram_available_bytes / machine.ranks / GB
    if cache_gb := min(start.evidence.get("advice_cache_ram_gb", 0), int(_CACHE_SHARE * available_gb)):
        evidence["advice_cache_ram_gb"] = cache_gb
        advice.append(f"If your trainer can cache data in RAM, give it up to {cache_gb} GB.")
    loader = {**start.loader, "num_workers": workers, "prefetch_factor": prefetch}
    if not workers:
        loader |= {"prefetch_factor": None, "persistent_workers": False}
    return Profile(
        loader=loader,
        machine=machine.to_dict(),
        evidence={**evidence, "notes": [*notes, *start.evidence.get("notes", [])]},
    )


def _pick(machine: Machine) -> str:
    vram_bytes = min((gpu.vram_bytes for gpu in machine.gpus if gpu.vram_bytes), default=0)
    if machine.os == "windows" and vram_bytes < _LOW_VRAM_BYTES:
        return WINDOWS_PRESET
    if (model := machine.slug.partition("-")[0]) in GPU_PRESETS:
        return model
    fitting = [name for name, vram_gb in GPU_PRESETS.items() if vram_gb * GB <= vram_bytes]
    if not fitting:
        return next(iter(GPU_PRESETS))
    return fitting[-1]


def _worker_limits(machine: Machine) -> dict[str, int]:
    """Return the most workers for one rank, by the words for what limits them."""
    cores, ram_bytes = machine.cores / machine.ranks, machine.ram_available_bytes / machine.ranks
    each = ""
    if machine.ranks > 1:
        each = " a rank"
    worker_bytes = _FORKED_WORKER_BYTES if machine.start_method == "fork" else _SPAWNED_WORKER_BYTES
    # One core drives a GPU. Without one, the model itself needs its half.
    spare_cores = cores / 2
    if machine.gpus:
        spare_cores = max(0, cores - 1)
    limits = {
        f"{cores:.4g} core{'' if cores == 1 else 's'}{each}": int(spare_cores),
        f"{format_size(ram_bytes)} of available RAM{each}": int((1 - _CACHE_SHARE) * ram_bytes / worker_bytes),
    }
    if (room := _batches_in_shm(machine)) is not None:
        words = f"{format_size(machine.shm_free_bytes or 0)} of /dev/shm (in Docker, raise --shm-size)"
        limits[words] = room // TORCH_DEFAULT_PREFETCH
    return limits


def _batches_in_shm(machine: Machine) -> int | None:
    """Return how many batches one rank's workers may have in flight."""
    if machine.shm_free_bytes is None:
        return None
    return max(0, machine.shm_free_bytes // machine.ranks // _BATCH_BYTES - _BATCHES_HELD)
