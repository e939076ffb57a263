"""What the job takes of this rank's share of cores, memory and descriptors, as it grows."""

import contextlib
import math
import multiprocessing
import os
import time
from collections.abc import Callable

import torch

from autotune.findings.finding import Finding
from autotune.job.watching import say
from autotune.loading.seeding import has_ranks
from autotune.probe.allocation import Allocation, read_allocation
from autotune.probe.pages import pages_of, resident_bytes
from autotune.probe.peers import peers
from autotune.probe.share import available_ram_bytes, open_file_limit, proc_sizes, rank_cores, unenforced_ram_bytes
from autotune.probe.turns import next_turn
from autotune.tuning.limits import MOST_WORKERS_ON_FEW_CORES, Room
from autotune.units import GB, MB

# The pages that a forked worker makes its own, and a fresh interpreter with torch.
_FORKED_WORKER_BYTES, _SPAWNED_WORKER_BYTES = 20 * MB, 300 * MB
# Workers are added only within the first share of what there is, and shed beyond the second.
_GROW_WITHIN, _SHED_BEYOND = 0.8, 0.92
# What the machine has free counts as short below this, or below a tenth of what it had.
_MOST_RESERVE_BYTES = 4 * GB
_GAP_SECONDS, _SHARE_OF_JOB = 0.25, 0.003
# Bindings and quotas seldom change.
_CORES_GAP_SECONDS = 8
# Even at the limit, counting pages takes no more than a twentieth of the time.
_LEAST_GAP_RATIO = 20


def _allocation() -> Allocation:
    return read_allocation(os.environ, _count_ranks)


def _count_ranks() -> int:
    """Lightning and mp.spawn do not say how many are on this node, but give each a GPU."""
    if not has_ranks():
        return 1
    world, gpus = torch.distributed.get_world_size(), torch.cuda.device_count()
    if gpus == 1:  # each may have been shown only its own
        return min(world, len(peers()))
    return min(world, gpus or world)


def ranks_here() -> int:
    """Return the ranks that divide this task's cores."""
    return _allocation().ranks


def usable_cores() -> float:
    """Return this rank's."""
    return rank_cores(_allocation())


def _children() -> list[int]:
    return [child.pid for child in multiprocessing.active_children() if child.pid]


class Footprint:
    """One budget for all the loaders of this process."""

    def __init__(self, ram_budget_bytes: int | None, added_workers: Callable[[], int] = int) -> None:
        self._added_workers = added_workers
        self._priced_until = 0.0
        self._rewritten_bytes: float | None = None
        self.due = 0.0
        self._stale_at = self._cores_stale_at = -math.inf
        self._cores = 1.0
        self._budget = ram_budget_bytes
        self._library_bytes: int | None = None
        self._most_available = 0
        self._counted = 0, 0, 0.0  # the bytes used and available, and when to count again
        self._worker_bytes = 0.0
        self._spare_bytes = self._spare_files = self._spare_workers = math.inf

    def room(self, batch_bytes: float, *, forks: bool) -> Room:
        if time.perf_counter() >= self._stale_at:
            self.poll()
        self._price_workers()
        spare_workers = max(MOST_WORKERS_ON_FEW_CORES, 2 * self._cores) - self._added_workers()
        return Room(
            cores=self._cores,
            spare_workers=min(spare_workers, self._spare_workers),
            fork_bytes=self._fork_bytes() if forks else 0,
            spare_bytes=self._spare_bytes,
            spare_files=self._spare_files,
            worker_bytes=max(self._worker_bytes, _FORKED_WORKER_BYTES if forks else _SPAWNED_WORKER_BYTES),
            batch_bytes=batch_bytes,
        )

    def _price_workers(self) -> None:
        """From the pages that each has made its own, such as by filling a cache. Counting them takes milliseconds."""
        began, children = time.perf_counter(), _children()
        if began < self._priced_until or not (children and self._added_workers()):
            return
        self._worker_bytes = max(pages_of(pid).private for pid in (min(children), max(children)))
        # Since the last fork, only a write has given the trainer a page of its own.
        self._rewritten_bytes = max(self._rewritten_bytes or 0, pages_of(os.getpid()).private)
        self._priced_until = next_turn((time.perf_counter() - began) / _SHARE_OF_JOB)

    def _fork_bytes(self) -> float:
        """Until a fork has shown how much the trainer rewrites, that may be all it has, as under CPU offloading."""
        if self._rewritten_bytes is not None:
            return self._rewritten_bytes
        return proc_sizes("self/status").get("RssAnon") or resident_bytes(os.getpid())

    def postpone(self, now: float) -> None:
        self.due = max(now, next_turn(_GAP_SECONDS))

    def poll(self) -> Finding | None:
        """What is about to run out."""
        allocation = _allocation()
        ranks = allocation.node_ranks
        if time.perf_counter() >= self._cores_stale_at:
            self._cores, self._cores_stale_at = usable_cores(), next_turn(_CORES_GAP_SECONDS)
        if has_ranks():  # now that the others stall too, and not when this rank next asks for room
            self._price_workers()
        left, until_shedding, self._spare_bytes, is_budget = math.inf, math.inf, math.inf, False
        if (available := available_ram_bytes()) is not None:
            self._most_available = max(self._most_available, available)
            left, until_shedding = available, available - min(_MOST_RESERVE_BYTES, self._most_available / 10)
            self._spare_bytes = until_shedding / 2 / ranks
        if self._budget and (used := self._used_bytes(budget := self._budget / ranks, available)):
            self._spare_bytes = min(self._spare_bytes, _GROW_WITHIN * budget - used)
            if is_budget := _SHED_BEYOND * budget - used < until_shedding:
                left, until_shedding = budget - used, _SHED_BEYOND * budget - used
        self._stale_at = next_turn(_GAP_SECONDS)
        self.due = max(self.due, self._stale_at)
        slurm_shortage, file_shortage = self._poll_slurm(allocation), self._poll_files()
        if until_shedding < 0:
            return Finding("ram_is_short", left=max(0, left), is_budget=is_budget)
        return slurm_shortage or file_shortage

    def _poll_slurm(self, allocation: Allocation) -> Finding | None:
        """Without a cgroup, Slurm sums resident sizes, so each fork counts the trainer's pages again."""
        if (node_limit := unenforced_ram_bytes(allocation)) is None:
            return None
        limit, trainer = node_limit / allocation.node_ranks, resident_bytes(os.getpid())
        workers = [resident_bytes(pid) for pid in _children()]
        used = trainer + sum(workers)
        spare = _GROW_WITHIN * limit - used
        self._spare_bytes = min(self._spare_bytes, spare)
        self._spare_workers = spare / max(trainer + _FORKED_WORKER_BYTES, max(workers, default=0))
        if used > _SHED_BEYOND * limit:
            return Finding("ram_is_short", left=max(0, limit - used), is_budget=False)
        return None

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
        children = [pages_of(pid) for pid in _children()]
        self._worker_bytes = max((one.private for one in children), default=self._worker_bytes)
        used, _, files = map(sum, zip(pages_of(os.getpid()), *children, strict=True))
        if not used:
            say("warning: --ram-budget cannot be enforced, since this system does not show what a process holds")
        # Mapped files that come after the libraries are the dataset's or the cache's, and the kernel can drop them.
        if self._library_bytes is None:
            self._library_bytes = files
        used -= max(0, files - self._library_bytes)
        self._counted = used, available or 0, next_turn((time.perf_counter() - began) / _SHARE_OF_JOB)
        self.due = next_turn((time.perf_counter() - began) * _LEAST_GAP_RATIO)
        return used
