"""Everything that the probe finds, in one value."""

import multiprocessing
import os
import re
import shutil
import sys
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import psutil

from autotune.probe import share
from autotune.probe.allocation import read_allocation
from autotune.probe.gpus import Gpu, survey_gpus
from autotune.probe.peers import ranks_on_these_cores
from autotune.units import GB

# Brand, form factor and memory: the words of a GPU's name that do not name its model.
_FILLER = re.compile(r"nvidia|geforce|tesla|quadro|gpu|generation|edition|pcie|nvl|sxm\d*|hbm\w*|\d+gb")


@dataclass(frozen=True, kw_only=True)
class Machine:
    """What this process may use, with the source of each limit and the reason for each unknown."""

    os: str  # linux, windows or macos
    wsl: bool = False
    start_method: str
    cores: float  # for this process tree, like the RAM figures: divide by `ranks` for one rank's share
    ram_bytes: int
    ram_available_bytes: int
    ranks: int = 1
    slurm_tasks: int = 1  # on this node; the figures above are one task's share
    slurm_running_tasks: int = 1  # of those, the ones that srun has started, this one included
    shm_free_bytes: int | None = None
    shm_bytes: int | None = None
    open_files: int | None = None  # the soft limit
    open_files_hard: int | None = None
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    core_limits: dict[str, float] = field(default_factory=dict)  # by source; the smallest binds
    ram_limits_bytes: dict[str, int] = field(default_factory=dict)
    unknown: dict[str, str] = field(default_factory=dict)  # why a field is None or empty
    notes: tuple[str, ...] = ()

    @property
    def cores_bound_by(self) -> str | None:
        return min(self.core_limits, key=self.core_limits.__getitem__, default=None)

    @property
    def ram_bound_by(self) -> str | None:
        return min(self.ram_limits_bytes, key=self.ram_limits_bytes.__getitem__, default=None)

    @property
    def slug(self) -> str:
        """Return a part of a file name, such as `h100-16cpu` or `linux-2cpu`."""
        name = self.os
        if self.gpus:
            words = re.findall(r"[a-z0-9]+", (self.gpus[0].name or "").lower())
            name = "".join(word for word in words if not _FILLER.fullmatch(word))[:16] or "gpu"
        elif self.wsl:
            name = "wsl"
        return f"{name}-{max(1, round(self.cores))}cpu"

    def for_ranks(self, ranks: int) -> "Machine":
        """Return what a command with so many ranks has here: each brings a Slurm task's share that is still unused."""
        shares = min(self.slurm_tasks // self.slurm_running_tasks, ranks)
        # Only Slurm's own limit on cores is for one task.
        scaled = {name: limit * shares for name, limit in self.core_limits.items() if name.startswith("SLURM")}
        cores = self.core_limits | scaled
        return replace(
            self,
            cores=min(cores.values(), default=self.cores),
            ram_bytes=self.ram_bytes * shares,
            ram_available_bytes=self.ram_available_bytes * shares,
            ranks=max(self.ranks, ranks),
            core_limits=cores,
            ram_limits_bytes={name: size * shares for name, size in self.ram_limits_bytes.items()},
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the short form that a profile keeps."""
        return {
            "os": self.os,
            "wsl": self.wsl,
            "start_method": self.start_method,
            "cores": int(self.cores) if self.cores == int(self.cores) else round(self.cores, 2),
            "ram_gb": _gb(self.ram_bytes),
            "ram_available_gb": _gb(self.ram_available_bytes),
            "shm_free_gb": _gb(self.shm_free_bytes),
            "ranks": self.ranks,
            "gpus": [{"name": gpu.name, "vram_gb": _gb(gpu.vram_bytes)} for gpu in self.gpus],
        }

    def to_full_dict(self) -> dict[str, Any]:
        """Return everything, for `probe --json`."""
        per_rank = {
            "cores": self.cores / self.ranks,
            "ram_bytes": self.ram_bytes // self.ranks,
            "ram_available_bytes": self.ram_available_bytes // self.ranks,
        }
        return asdict(self) | {
            "cores_bound_by": self.cores_bound_by,
            "ram_bound_by": self.ram_bound_by,
            "per_rank": per_rank,
        }


def probe_machine() -> Machine:
    allocation, cgroups, survey = read_allocation(os.environ), share.own_cgroups(), survey_gpus()
    core_limits = share.core_limits()
    if "affinity" in core_limits:  # ranks that are bound apart each bring their own
        core_limits["affinity"] *= allocation.ranks / ranks_on_these_cores(allocation.ranks)
    node_ram = {"host": psutil.virtual_memory().total, **cgroups.ram_limits(), **allocation.node_ram_limits}
    ram_limits = {source: size // allocation.tasks for source, size in node_ram.items()}
    ram_bytes = min(ram_limits.values())
    unknown = dict(survey.unknown)
    shm_bytes, shm_free_bytes = _shared_memory(unknown)
    files = {"open_files": share.open_file_limit(), "open_files_hard": share.open_file_limit(hard=True)}
    unknown |= {name: "this OS sets no such limit" for name, limit in files.items() if limit is None}
    return Machine(
        os={"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux"),
        wsl=sys.platform == "linux" and "microsoft" in os.uname().release.lower(),
        # Asking without allow_none would fix the method, and a later set_start_method() would raise.
        start_method=multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0],
        cores=min(core_limits.values()),
        ram_bytes=ram_bytes,
        ram_available_bytes=min(ram_headroom_bytes() // allocation.tasks, ram_bytes),
        ranks=allocation.ranks,
        slurm_tasks=allocation.tasks,
        slurm_running_tasks=allocation.running_tasks,
        shm_free_bytes=shm_free_bytes,
        shm_bytes=shm_bytes,
        open_files=files["open_files"],
        open_files_hard=files["open_files_hard"],
        gpus=survey.gpus,
        driver=survey.driver,
        core_limits=core_limits,
        ram_limits_bytes=ram_limits,
        unknown=unknown,
        notes=survey.notes,
    )


def ram_headroom_bytes() -> int:
    """Return `share.available_ram_bytes`, or psutil's figure where that is unknown."""
    if (available := share.available_ram_bytes()) is not None:
        return available
    return psutil.virtual_memory().available


def _shared_memory(unknown: dict[str, str]) -> tuple[int | None, int | None]:
    if sys.platform != "linux":
        reason = "this OS has no /dev/shm"
    else:
        try:
            usage = shutil.disk_usage("/dev/shm")
        except OSError as error:
            reason = f"cannot read /dev/shm: {error.strerror}"
        else:
            if usage.total:
                return usage.total, usage.free
            reason = "/dev/shm is mounted without a size limit"
    unknown.update(shm_bytes=reason, shm_free_bytes=reason)
    return None, None


def _gb(size_bytes: int | None) -> float | None:
    if size_bytes is None:
        return None
    if size_bytes < GB:
        return round(size_bytes / GB, 2)
    return round(size_bytes / GB, 1)
