"""A probe as a table for the terminal."""

import textwrap

from autotune.probe.gpus import Gpu
from autotune.probe.machine import Machine
from autotune.units import count_of, format_size

_WIDTH = 80
_LABEL_WIDTH = 15
_OS_NAMES = {"linux": "Linux", "windows": "Windows", "macos": "macOS"}


def machine_table(machine: Machine) -> str:
    return "\n".join(
        textwrap.fill(text, _WIDTH, initial_indent=label.ljust(_LABEL_WIDTH), subsequent_indent=" " * _LABEL_WIDTH)
        for label, text in _rows(machine)
    )


def _rows(machine: Machine) -> list[tuple[str, str]]:
    cores = _with_binding_limit(machine.cores_bound_by, {k: f"{v:.4g}" for k, v in machine.core_limits.items()})
    ram = _with_binding_limit(machine.ram_bound_by, {k: format_size(v) for k, v in machine.ram_limits_bytes.items()})
    system = _OS_NAMES[machine.os]
    if machine.wsl:
        system += " (WSL)"
    rows = [
        ("OS", system),
        ("Start method", machine.start_method),
        ("Cores", cores),
        ("RAM", ram),
        ("RAM available", format_size(machine.ram_available_bytes)),
    ]
    if machine.slurm_tasks > 1:
        rows.append(("Slurm", f"{machine.slurm_tasks} tasks on this node; the figures are one task's share"))
    if machine.ranks > 1:
        share = f"{machine.cores / machine.ranks:.4g} of the cores and {format_size(machine.ram_bytes / machine.ranks)}"
        rows.append(("Ranks", f"{count_of(machine.ranks, 'rank')}, each with {share}"))
    shm = _free_of(machine.shm_free_bytes, machine.shm_bytes)
    rows.append(("/dev/shm", shm or _unknown(machine.unknown, "shm_free_bytes")))
    rows.append(("Open files", _open_files(machine)))
    for gpu in machine.gpus:
        rows += _gpu_rows(gpu, machine)
    if "gpus" in machine.unknown:
        rows.append(("GPU", _unknown(machine.unknown, "gpus")))
    elif not machine.gpus:
        rows.append(("GPU", "none visible"))
    if machine.gpus or machine.driver:
        rows.append(("Driver", machine.driver or _unknown(machine.unknown, "driver")))
    return rows + [("Note", note) for note in machine.notes]


def _gpu_rows(gpu: Gpu, machine: Machine) -> list[tuple[str, str]]:
    rows = [
        (f"GPU {gpu.index}", gpu.name or _unknown(gpu.unknown, "name")),
        ("  VRAM", _free_of(gpu.vram_free_bytes, gpu.vram_bytes) or _unknown(gpu.unknown, "vram_bytes")),
    ]
    if gpu.driver_model or machine.os == "windows" or machine.wsl:
        rows.append(("  Driver model", gpu.driver_model or _unknown(gpu.unknown, "driver_model")))
    return rows


def _with_binding_limit(source: str | None, limits: dict[str, str]) -> str:
    if source in (None, "host"):
        return f"{limits['host']}, all that the host has"
    return f"{limits[str(source)]}, limited by {source} (host: {limits['host']})"


def _open_files(machine: Machine) -> str:
    if machine.open_files is None:
        return _unknown(machine.unknown, "open_files")
    if machine.open_files_hard in (None, machine.open_files):
        return str(machine.open_files)
    return f"{machine.open_files}, which `ulimit -n` can raise to {machine.open_files_hard}"


def _free_of(free_bytes: int | None, total_bytes: int | None) -> str | None:
    if free_bytes is None or total_bytes is None:
        return None
    return f"{format_size(free_bytes)} free of {format_size(total_bytes)}"


def _unknown(reasons: dict[str, str], name: str) -> str:
    return f"unknown ({reasons[name]})"
