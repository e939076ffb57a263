"""The RAM and CPU time that a tree of processes uses."""

import contextlib
import shutil
import sys

import psutil

from autotune.probe.pages import pages_of
from autotune.probe.share import proc_sizes, used_ram_bytes


class Footprint:
    """What the processes below one use. Pages that workers share count once."""

    def __init__(self, root_pid: int, tasks_on_node: int) -> None:
        self._tasks_on_node = tasks_on_node
        self._root = psutil.Process(root_pid)
        self._shm_before = _shm_used_bytes()
        self._library_bytes: int | None = None

    def processes(self) -> list[psutil.Process]:
        try:
            return self._root.children(recursive=True)
        except psutil.Error:
            return []

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self.processes():
            with contextlib.suppress(psutil.Error, OSError):
                times = process.cpu_times()
                total += times.user + times.system
        return total

    def exceeds(self, limit_bytes: int) -> bool:
        # The exact figure is slow to read, and the resident sizes bound it.
        bound = sum(_resident_bytes(process) for process in self.processes()) + self._queued_bytes()
        return bound > limit_bytes and self.ram_bytes() > limit_bytes

    def ram_bytes(self) -> int:
        private = shared = files = 0
        for process in self.processes():
            if "Pss_Anon" in (rollup := proc_sizes(f"{process.pid}/smaps_rollup")):
                private += rollup["Pss_Anon"]
                shared += rollup["Pss_Shmem"]
                # Whole, since the training needs its libraries even where other programs share them.
                files = max(files, proc_sizes(f"{process.pid}/status").get("RssFile", 0))
            else:
                private += _unique_bytes(process)
        # gVisor counts a shared page in every process that maps it.
        private = int(min(private, used_ram_bytes()))
        # Mapped files that come later are the dataset's, and the kernel can drop them.
        if self._library_bytes is None:
            self._library_bytes = files
        return private + max(shared, self._queued_bytes()) + min(files, self._library_bytes)

    def _queued_bytes(self) -> int:
        """Return the size of torch's batches in /dev/shm, those on their way included, which no process has mapped."""
        # The node has one /dev/shm, and its other tasks run the same trial.
        return max(0, _shm_used_bytes() - self._shm_before) // self._tasks_on_node


def _unique_bytes(process: psutil.Process) -> int:
    if sys.platform == "win32":
        with contextlib.suppress(psutil.Error, OSError, RuntimeError):
            return int(process.memory_full_info().uss)
    return pages_of(process.pid).proportional or _resident_bytes(process)


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return int(process.memory_info().rss)
    except (psutil.Error, OSError):
        return 0


def _shm_used_bytes() -> int:
    try:
        return shutil.disk_usage("/dev/shm").used
    except OSError:
        return 0
