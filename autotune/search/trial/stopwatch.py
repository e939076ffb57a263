"""What loading a batch costs, counted in whichever process or thread loads it."""

import multiprocessing
import threading
import time
from dataclasses import replace
from typing import Any

from torch.utils.data import get_worker_info

from autotune.dataset.fetching import Fetch, Fetching, Ticket
from autotune.search.trial import watchdog

FIELDS = ("batches", "load", "load_squared", "load_cpu", "collate", "worker_cpu", "read_bytes", "disk_bytes")
# Reading the I/O counters takes some 30 µs, which would show against faster batches.
_LEAST_LOAD_SECONDS_FOR_READS = 0.003


class Stopwatch:
    """A plan's `instrument`. Each worker adds to a row of its own in shared memory."""

    def __init__(self, workers: int) -> None:
        self._rows = max(1, workers)
        self._sums = multiprocessing.RawArray("d", self._rows * len(FIELDS))

    def totals(self) -> dict[str, float]:
        return {name: sum(self._sums[column :: len(FIELDS)]) for column, name in enumerate(FIELDS)}

    def __call__(self, fetching: Fetching) -> Fetch:
        watchdog.ensure_running()
        info = get_worker_info()
        rows: dict[int, int] = {}
        last = threading.local()

        def collate(samples: Any) -> Any:
            began = time.perf_counter()
            batch = fetching.collate_fn(samples)
            last.collate = time.perf_counter() - began
            return batch

        load = replace(fetching, collate_fn=collate).start()

        def fetch(ticket: Ticket) -> Any:
            counts_reads = getattr(last, "load", 0) > _LEAST_LOAD_SECONDS_FOR_READS
            read_before, disk_before = _bytes_read() if counts_reads else (0, 0)
            began, cpu_began = time.perf_counter(), time.thread_time()
            batch = load(ticket)
            last.load, cpu = time.perf_counter() - began, time.thread_time() - cpu_began
            read, disk = _bytes_read() if counts_reads else (0, 0)
            process_cpu = time.process_time()
            worker_cpu, last.process_cpu = process_cpu - getattr(last, "process_cpu", process_cpu - cpu), process_cpu
            row = info.id if info else rows.setdefault(threading.get_ident(), len(rows) % self._rows)
            worker_cpu = worker_cpu if info else 0
            costs = (1, last.load, last.load**2, cpu, last.collate, worker_cpu, read - read_before, disk - disk_before)
            for column, cost in enumerate(costs, row * len(FIELDS)):
                self._sums[column] += cost
            return batch

        return fetch


def _bytes_read() -> tuple[int, int]:
    """By this thread: in all, and from the disk itself. Linux only."""
    try:
        with open("/proc/thread-self/io", "rb", buffering=0) as file:
            words = file.read().split()
    except OSError:
        return 0, 0
    return int(words[1]), int(words[9])
