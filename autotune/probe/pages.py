"""The memory that one process holds, as well as its system can tell."""

import ctypes
import sys
from typing import NamedTuple

from autotune.probe.share import proc_sizes


class Pages(NamedTuple):
    """In bytes. Where the system cannot tell which pages are shared, all count as the process's own."""

    proportional: int  # its part of all that it maps
    private: int
    files: int  # of the proportional part


def pages_of(pid: int) -> Pages:
    """Count them, which takes milliseconds. All are 0 where nothing can be read."""
    # gVisor, and Linux before 4.14, have only the longer report.
    sizes = proc_sizes(f"{pid}/smaps_rollup") or proc_sizes(f"{pid}/smaps")
    if "Pss" in sizes:
        return Pages(sizes["Pss"], sizes.get("Private_Dirty", 0), sizes.get("Pss_File", 0))
    resident = resident_bytes(pid)
    return Pages(resident, resident, 0)


def resident_bytes(pid: int) -> int:
    """Return all that it has in RAM, shared or not, or 0 where that cannot be read. This is quick."""
    if sys.platform == "win32":
        kernel = ctypes.windll.kernel32
        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS, whose third word is the working set
        handle = ctypes.c_void_p(kernel.OpenProcess(0x1000, False, pid))  # PROCESS_QUERY_LIMITED_INFORMATION
        kernel.K32GetProcessMemoryInfo(handle, counters, ctypes.sizeof(counters))
        kernel.CloseHandle(handle)
        return int(counters[2])
    if sys.platform == "darwin":
        usage = (ctypes.c_uint64 * 12)()  # rusage_info_v0, whose tenth word is the physical footprint
        ctypes.CDLL(None).proc_pid_rusage(pid, 0, usage)
        return int(usage[9])
    return proc_sizes(f"{pid}/status").get("VmRSS", 0)
