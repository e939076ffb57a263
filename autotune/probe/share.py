"""What this process tree may use of the machine. Needs only the standard library, so a training job can ask."""

import ctypes
import functools
import os
import re
import sys
from pathlib import Path

from autotune.probe.allocation import read_allocation
from autotune.probe.cgroup import Cgroups

# A process stays in its groups, so a poll only rereads their counters.
own_cgroups = functools.cache(Cgroups.find)


def usable_cores() -> float:
    """Return the tightest limit on cores: under Slurm, one task's. The ranks that torchrun starts divide them."""
    return min(core_limits().values())


def core_limits() -> dict[str, float]:
    """Return the limits on cores, by the name of their source."""
    host = os.cpu_count() or 1
    limits = {"host": float(host)}
    if hasattr(os, "sched_getaffinity"):
        limits["affinity"] = float(len(os.sched_getaffinity(0)))
    elif sys.platform == "win32" and host <= 64:  # above that, the mask covers only one processor group
        own, system = ctypes.c_size_t(), ctypes.c_size_t()
        ctypes.windll.kernel32.GetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.byref(own), ctypes.byref(system))
        limits["affinity"] = float(own.value.bit_count() or host)
    return limits | own_cgroups().core_limits() | read_allocation(os.environ).task_core_limits


def available_ram_bytes() -> int | None:
    """Return the least headroom of the host and of every cgroup level, or None on macOS. It is cheap to poll."""
    if sys.platform == "win32":
        status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(ctypes.byref(status)):
            return None
        # Windows refuses allocations once RAM plus page file is promised, even with physical memory free.
        return int(min(status.physical_available, status.commit_available))
    rooms = (proc_sizes("meminfo").get("MemAvailable"), own_cgroups().ram_headroom_bytes())
    return min((room for room in rooms if room is not None), default=None)


def open_file_limit(*, hard: bool = False) -> int | None:
    """Return the limit on open files, or None where the system sets none."""
    if sys.platform == "win32":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[hard]
    if limit == resource.RLIM_INFINITY:
        return None
    return limit


def proc_sizes(report: str) -> dict[str, int]:
    """Return the sizes that a file below /proc lists, in bytes: none if it cannot be read."""
    try:
        text = Path("/proc", report).read_text(errors="replace")
    except OSError:
        return {}
    return {name: int(size) * 1024 for name, size in re.findall(r"^(\w+):\s+(\d+) kB$", text, re.MULTILINE)}


class _MemoryStatus(ctypes.Structure):
    """The Windows MEMORYSTATUSEX."""

    _fields_ = (
        ("length", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("physical_total", ctypes.c_uint64),
        ("physical_available", ctypes.c_uint64),
        ("commit_total", ctypes.c_uint64),
        ("commit_available", ctypes.c_uint64),
        ("virtual", ctypes.c_uint64 * 3),
    )
