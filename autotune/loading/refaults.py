"""What loading pays for memory that glibc gives back to the kernel, and needs again. Pooled workers keep theirs."""

import mmap
import sys
from pathlib import Path
from typing import NamedTuple

# A fault takes from a quarter of a microsecond to three, in a virtual machine. More kernel time is something else.
_MOST_SECONDS_A_FAULT = 4e-6
_LEAST_PAGES = 4_000_000 // mmap.PAGESIZE


class Usage(NamedTuple):
    """The page faults and kernel time so far, and the pages that the process holds."""

    faults: int = 0
    kernel_seconds: float = 0
    resident_pages: int = 0


def read_usage(*, of_all_threads: bool = False) -> Usage:
    if sys.platform != "linux":
        return Usage()
    import resource

    if of_all_threads:
        usage = resource.getrusage(resource.RUSAGE_SELF)
    else:
        usage = resource.getrusage(resource.RUSAGE_THREAD)
    try:
        return Usage(usage.ru_minflt, usage.ru_stime, int(Path("/proc/self/statm").read_bytes().split()[1]))
    except OSError:
        return Usage()


def refault_seconds(before: Usage, after: Usage) -> float:
    """Faults that left the process larger filled a cold heap, and will not come again. The others will."""
    pages = after.faults - before.faults - max(0, after.resident_pages - before.resident_pages)
    if pages < _LEAST_PAGES or not before.faults:
        return 0
    return min(after.kernel_seconds - before.kernel_seconds, pages * _MOST_SECONDS_A_FAULT)
