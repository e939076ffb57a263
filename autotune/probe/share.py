"""What this process tree may use of the machine. Needs only the standard library, so a training job can ask."""

import ctypes
import functools
import math
import mmap
import os
import re
import sys
from collections import Counter
from pathlib import Path

from autotune.probe.allocation import Allocation, read_allocation
from autotune.probe.cgroup import Cgroups
from autotune.probe.peers import ranks_on_these_cores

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


def rank_cores(allocation: Allocation) -> float:
    """Return one rank's cores. Each limit is divided by the ranks that are inside it."""
    shares = []
    for source, cores in core_limits().items():
        if source == "affinity":
            shares.append(cores / ranks_on_these_cores(allocation.own_ranks))
        elif source in allocation.task_core_limits:
            shares.append(cores * allocation.shares / allocation.own_ranks)
        else:
            shares.append(cores / allocation.node_ranks)
    return min(shares)


def unenforced_ram_bytes(allocation: Allocation) -> int | None:
    """Return Slurm's limit for this node, unless a cgroup holds the job to it. Slurm may kill a job that passes it."""
    limit = min(allocation.node_ram_limits.values(), default=None)
    if limit is None or any(enforced <= limit for enforced in own_cgroups().ram_limits().values()):
        return None
    return limit


def available_ram_bytes() -> int | None:
    """Return the least headroom of the host and of every cgroup level, if any can be read. It is cheap to poll."""
    if sys.platform == "darwin":
        return _available_on_macos()
    if sys.platform == "win32":
        status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(ctypes.byref(status)):
            return None
        # Windows refuses allocations once RAM plus page file is promised, even with physical memory free.
        return int(min(status.physical_available, status.commit_available))
    rooms = (proc_sizes("meminfo").get("MemAvailable"), own_cgroups().ram_headroom_bytes())
    return min((room for room in rooms if room is not None), default=None)


def used_ram_bytes() -> float:
    """Return what the whole machine or sandbox uses, which bounds a sum that counts shared pages repeatedly."""
    sizes = proc_sizes("meminfo")
    if "MemAvailable" not in sizes:
        return math.inf
    return sizes["MemTotal"] - sizes["MemAvailable"]


def _available_on_macos() -> int | None:
    system = ctypes.CDLL(None)
    pages = (ctypes.c_uint32 * 38)()  # vm_statistics64, which is what flavour 4 asks for
    if system.host_statistics64(system.mach_host_self(), 4, pages, ctypes.byref(ctypes.c_uint32(len(pages)))):
        return None
    free, _active, inactive = pages[:3]
    return int(free + inactive) * mmap.PAGESIZE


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
    """Return the sizes that a file below /proc lists, in bytes and summed by name: none if it cannot be read."""
    try:
        text = Path("/proc", report).read_text(errors="replace")
    except OSError:
        return {}
    sizes: Counter[str] = Counter()
    for name, size in re.findall(r"^(\w+):\s+(\d+) kB$", text, re.MULTILINE):
        sizes[name] += int(size) * 1024
    return dict(sizes)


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
