"""How much more RAM can be taken right now."""

import ctypes
import functools
import sys

import psutil

from autotune.probe.cgroup import Cgroups

# A process stays in its groups, so a poll only rereads their counters.
own_cgroups = functools.cache(Cgroups.find)


def available_ram_bytes() -> int:
    """The least headroom of the host, every cgroup level and, on Windows, the commit limit. Cheap enough to poll."""
    rooms = (psutil.virtual_memory().available, own_cgroups().ram_headroom_bytes(), _commit_headroom_bytes())
    return min(room for room in rooms if room is not None)


class _MemoryStatus(ctypes.Structure):
    """The Windows MEMORYSTATUSEX."""

    _fields_ = (
        ("length", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("physical", ctypes.c_uint64 * 2),
        ("commit_total", ctypes.c_uint64),
        ("commit_available", ctypes.c_uint64),
        ("virtual", ctypes.c_uint64 * 3),
    )


def _commit_headroom_bytes() -> int | None:
    """Windows refuses allocations once RAM plus page file is promised, even with physical memory free."""
    if sys.platform == "win32":
        status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
        if ctypes.windll.kernel32.GlobalMemoryStatusEx(ctypes.byref(status)):
            return int(status.commit_available)
    return None
