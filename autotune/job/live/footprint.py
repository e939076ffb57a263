"""What the job takes of this rank's share of cores, memory and descriptors, as it grows."""

import contextlib
import ctypes
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess

import torch

from autotune.findings.finding import Finding
from autotune.loading.seeding import has_ranks
from autotune.probe.allocation import read_allocation
from autotune.probe.share import available_ram_bytes, open_file_limit, proc_sizes, usable_cores
from autotune.tuning.policy import MOST_WORKERS_ON_FEW_CORES, Room
from autotune.units import GB, MB

# The pages that a forked worker makes its own, and a fresh interpreter with torch.
_FORKED_WORKER_BYTES, _SPAWNED_WORKER_BYTES = 20 * MB, 300 * MB
# Workers are added only within the first share of what there is, and shed beyond the second.
_GROW_WITHIN, _SHED_BEYOND = 0.8, 0.92
# What the machine has free counts as short below this, or below a tenth of what it had.
_MOST_RESERVE_BYTES = 4 * GB
_GAP_SECONDS, _SHARE_OF_JOB = 0.25, 0.003
# Even at the limit, counting pages takes no more than a twentieth of the time.
_LEAST_GAP_RATIO = 20


def ranks_here() -> int:
    """Those that divide this task's cores. Lightning and mp.spawn do not say, but give each rank a GPU."""
    allocation = read_allocation(os.environ)
    if "LOCAL_WORLD_SIZE" in os.environ or not has_ranks():
        return allocation.ranks
    world = torch.distributed.get_world_size()
    return max(1, min(world, torch.cuda.device_count() or world) // allocation.tasks)


class Footprint:
    """One budget for all the loaders of this process."""

    def __init__(
        self,
        ram_budget_bytes: int | None,
        cached_bytes: Callable[[], int] = int,
        added_workers: Callable[[], int] = int,
    ) -> None:
        self._added_workers = added_workers
        self._priced_until = 0.0
        self._rewritten_bytes: float | None = None
        self.due = 0.0
        self._polled_at = -math.inf
        self._budget, self._cached_bytes = ram_budget_bytes, cached_bytes
        self._most_available = 0
        self._counted = 0, 0, 0.0  # the bytes used and available, and when to count again
        self._worker_bytes = 0.0
        self._spare_bytes = self._spare_files = math.inf

    def room(self, batch_bytes: float, *, forks: bool) -> Room:
        if time.perf_counter() > self._polled_at + _GAP_SECONDS:
            self.poll()
        self._price_workers()
        cores = usable_cores() / ranks_here()
        return Room(
            cores=cores,
            spare_workers=max(MOST_WORKERS_ON_FEW_CORES, 2 * cores) - self._added_workers(),
            fork_bytes=self._fork_bytes() if forks else 0,
            spare_bytes=self._spare_bytes,
            spare_files=self._spare_files,
            worker_bytes=max(self._worker_bytes, _FORKED_WORKER_BYTES if forks else _SPAWNED_WORKER_BYTES),
            batch_bytes=batch_bytes,
        )

    def _price_workers(self) -> None:
        """From the pages that each has made its own, such as by filling a cache. Counting them takes milliseconds."""
        began, children = time.perf_counter(), multiprocessing.active_children()
        if began < self._priced_until or not (children and self._added_workers()):
            return
        oldest = min(children, key=lambda child: child.pid or 0)
        self._worker_bytes = max(_resident_bytes(oldest)[1], _resident_bytes(children[-1])[1])
        # Since the last fork, only a write has given the trainer a page of its own.
        self._rewritten_bytes = max(self._rewritten_bytes or 0, _resident_bytes(None)[1])
        self._priced_until = began + (time.perf_counter() - began) / _SHARE_OF_JOB

    def _fork_bytes(self) -> float:
        """Until a fork has shown how much the trainer rewrites, that may be all it has, as under CPU offloading."""
        if self._rewritten_bytes is not None:
            return self._rewritten_bytes
        return proc_sizes("self/status").get("RssAnon", 0)

    def postpone(self, now: float) -> None:
        self.due = now + _GAP_SECONDS

    def poll(self) -> Finding | None:
        """What is about to run out."""
        began = self._polled_at = time.perf_counter()
        ranks = ranks_here() * read_allocation(os.environ).running_tasks
        left, until_shedding, self._spare_bytes, is_budget = math.inf, math.inf, math.inf, False
        if (available := available_ram_bytes()) is not None:
            self._most_available = max(self._most_available, available)
            left, until_shedding = available, available - min(_MOST_RESERVE_BYTES, self._most_available / 10)
            self._spare_bytes = until_shedding / 2 / ranks
        if self._budget and (used := self._used_bytes(budget := self._budget / ranks, available)):
            self._spare_bytes = min(self._spare_bytes, _GROW_WITHIN * budget - used)
            if is_budget := _SHED_BEYOND * budget - used < until_shedding:
                left, until_shedding = budget - used, _SHED_BEYOND * budget - used
        self.due = max(self.due, began + _GAP_SECONDS)
        shortage = self._poll_files()
        if until_shedding < 0:
            return Finding("ram_is_short", left=max(0, left), is_budget=is_budget)
        return shortage

    def _poll_files(self) -> Finding | None:
        if (limit := open_file_limit()) is None:
            return None
        used = limit
        with contextlib.suppress(OSError):
            used = len(os.listdir("/dev/fd"))
        self._spare_files = _GROW_WITHIN * limit - used
        if used > _SHED_BEYOND * limit:
            return Finding("files_are_short", left=limit - used)
        return None

    def _used_bytes(self, budget: float, available: int | None) -> float:
        """Counting pages takes milliseconds a process. In between, all that the machine loses counts as ours."""
        began, (used, available_then, due) = time.perf_counter(), self._counted
        if available is not None and began < due:
            guess = used + available_then - available
            if guess < _SHED_BEYOND * budget and abs(guess - used) < budget / 10:
                return guess
        children = [_resident_bytes(child) for child in multiprocessing.active_children()]
        self._worker_bytes = max((private for _, private, _ in children), default=self._worker_bytes)
        used, _, shared = map(sum, zip(_resident_bytes(None), *children, strict=True))
        used += max(0, self._cached_bytes() - shared)  # most of a cache is mapped by no process at any one time
        self._counted = used, available or 0, began + (time.perf_counter() - began) / _SHARE_OF_JOB
        self.due = began + (time.perf_counter() - began) * _LEAST_GAP_RATIO
        return used


def _resident_bytes(child: BaseProcess | None) -> tuple[int, int, int]:
    """Its part of all the pages that it maps, those that are its own, and its part of shared memory. 0 on macOS."""
    if sys.platform == "win32":
        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS, whose third word is the working set
        handle = ctypes.c_void_p(child.sentinel if child else -1)
        ctypes.windll.kernel32.K32GetProcessMemoryInfo(handle, counters, ctypes.sizeof(counters))
        return counters[2], counters[2], 0
    sizes = proc_sizes(f"{child.pid if child else 'self'}/smaps_rollup")
    return sizes.get("Pss", 0), sizes.get("Private_Dirty", 0), sizes.get("Pss_Shmem", 0)
