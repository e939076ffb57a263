"""Everything that the probe finds, in one value."""

import multiprocessing
import os
import re
import shutil
import sys
from dataclasses import asdict, dataclass, field
from typing import Any

import psutil

from autotune.probe.allocation import read_allocation
from autotune.probe.gpus import Gpu, survey_gpus
from autotune.probe.memory import available_ram_bytes, own_cgroups
from autotune.units import GB

# Brand, form factor and memory: the words of a GPU's name that do not name its model.
_FILLER = re.compile(r"nvidia|geforce|tesla|quadro|gpu|generation|edition|pcie|nvl|sxm\d*|hbm\w*|\d+gb")


@dataclass(frozen=True, kw_only=True)
class Machine:
    os: str  # linux, windows or macos
    wsl: bool = False
    start_method: str
    cores: float  # for this process tree, like the RAM figures: divide by `ranks` for one rank's share
    ram_bytes: int
    ram_available_bytes: int
    ranks: int = 1
    slurm_tasks: int = 1  # on this node; the figures above are one task's share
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
        """A part of a file name, such as `h100-16cpu` or `linux-2cpu`."""
        words = re.findall(r"[a-z0-9]+", (self.gpus[0].name or "gpu").lower()) if self.gpus else []
        model = "".join(word for word in words if not _FILLER.fullmatch(word))[:16] or ("gpu" if self.gpus else "")
        return f"{model or ('wsl' if self.wsl else self.os)}-{max(1, round(self.cores))}cpu"

    def to_dict(self) -> dict[str, Any]:
        """The short form that a profile keeps."""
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
        """Everything, for `probe --json`."""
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
    allocation, cgroups, survey = read_allocation(os.environ), own_cgroups(), survey_gpus()
    core_limits = {**_host_core_limits(), **cgroups.core_limits(), **allocation.task_core_limits}
    node_ram = {"host": psutil.virtual_memory().total, **cgroups.ram_limits(), **allocation.node_ram_limits}
    ram_limits = {source: size // allocation.tasks for source, size in node_ram.items()}
    ram_bytes = min(ram_limits.values())
    unknown = dict(survey.unknown)
    shm_bytes, shm_free_bytes = _shared_memory(unknown)
    open_files, open_files_hard = _open_file_limits(unknown)
    return Machine(
        os={"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux"),
        wsl=sys.platform == "linux" and "microsoft" in os.uname().release.lower(),
        # Asking without allow_none would fix the method, and a later set_start_method() would raise.
        start_method=multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0],
        cores=min(core_limits.values()),
        ram_bytes=ram_bytes,
        ram_available_bytes=min(available_ram_bytes() // allocation.tasks, ram_bytes),
        ranks=allocation.ranks,
        slurm_tasks=allocation.tasks,
        shm_free_bytes=shm_free_bytes,
        shm_bytes=shm_bytes,
        open_files=open_files,
        open_files_hard=open_files_hard,
        gpus=survey.gpus,
        driver=survey.driver,
        core_limits=core_limits,
        ram_limits_bytes=ram_limits,
        unknown=unknown,
        notes=survey.notes,
    )


def _host_core_limits() -> dict[str, float]:
    host = os.cpu_count() or 1
    limits = {"host": float(host)}
    if hasattr(os, "sched_getaffinity"):
        limits["affinity"] = float(len(os.sched_getaffinity(0)))
    elif sys.platform == "win32" and host <= 64:  # above that, the mask covers only one processor group
        limits["affinity"] = float(len(psutil.Process().cpu_affinity()))
    return limits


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


def _open_file_limits(unknown: dict[str, str]) -> tuple[int | None, int | None]:
    soft = hard = None
    if sys.platform != "win32":
        import resource

        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        soft, hard = (None if limit == resource.RLIM_INFINITY else limit for limit in limits)
    for name, limit in (("open_files", soft), ("open_files_hard", hard)):
        if limit is None:
            unknown[name] = "this OS sets no such limit"
    return soft, hard


def _gb(size_bytes: int | None) -> float | None:
    return None if size_bytes is None else round(size_bytes / GB, 2 if size_bytes < GB else 1)
