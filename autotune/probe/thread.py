"""What the kernel has counted for the calling thread."""

import contextlib
import os
import sys


class CoreWait:
    """How long the thread that made it has waited for a core. It opens its file once, before any guard watches."""

    def __init__(self) -> None:
        self._descriptor = -1
        with contextlib.suppress(OSError):
            self._descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def seconds(self) -> float:
        """Return 0 where the kernel does not count it."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError, ValueError, IndexError):
                return int(os.pread(self._descriptor, 128, 0).split()[1]) / 1e9
        return 0


def kernel_counters() -> tuple[float, float, float]:
    """Return this thread's seconds of waiting for a core, and its bytes read: in all, and from disk. 0 off Linux."""
    _running_ns, waiting_ns, *_ = _numbers_in("schedstat") or [0] * 2
    read_bytes, _written_bytes, _reads, _writes, disk_bytes, *_ = _numbers_in("io") or [0] * 5
    return waiting_ns / 1e9, read_bytes, disk_bytes


def _numbers_in(report: str) -> list[int]:
    try:
        with open(f"/proc/thread-self/{report}", "rb", buffering=0) as file:
            return [int(word) for word in file.read().split() if word.isdigit()]
    except OSError:
        return []
