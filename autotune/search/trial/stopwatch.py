"""What loading a batch costs, counted in whichever process or thread loads it."""

import gc
import math
import multiprocessing
import operator
import threading
import time
from dataclasses import replace
from typing import Any

from torch.utils.data import get_worker_info

from autotune.dataset.fetching import Fetch, Fetching, Ticket
from autotune.probe.thread import kernel_counters
from autotune.search.trial import watchdog
from autotune.tuning.settings import Settings

FIELDS = (
    *("batches", "load", "load_squared", "load_cpu", "load_queued", "collate", "worker_cpu"),
    *("read_bytes", "disk_bytes"),
)
# Reading the kernel's counters takes some 60 µs, which would show against faster batches.
_LEAST_LOAD_SECONDS_FOR_READS = 0.003


class Stopwatch:
    """A plan's `instrument`. Each worker adds to a row of its own in shared memory."""

    def __init__(self, settings: Settings) -> None:
        self._rows = max(1, settings.num_workers)
        self._has_its_process = bool(settings.processes or not settings.batches_ahead)
        self._is_stock = settings.stock
        self.slowest = multiprocessing.RawValue("d")
        self._sums = multiprocessing.RawArray("d", self._rows * len(FIELDS))

    def totals(self) -> dict[str, float]:
        return {name: sum(self._sums[column :: len(FIELDS)]) for column, name in enumerate(FIELDS)}

    def __call__(self, fetching: Fetching) -> Fetch:
        watchdog.ensure_running()
        info = get_worker_info()
        if info and self._is_stock:
            gc.unfreeze()  # as in torch's own workers, which this trial stands for
        rows: dict[int, int] = {}
        last = threading.local()

        def collate(samples: Any) -> Any:
            began = time.perf_counter()
            batch = fetching.collate_fn(samples)
            last.collate = time.perf_counter() - began
            return batch

        load = replace(fetching, collate_fn=collate).start()

        def fetch(ticket: Ticket) -> Any:
            is_slow = getattr(last, "load", math.inf) > _LEAST_LOAD_SECONDS_FOR_READS
            before = kernel_counters() if is_slow else (0, 0, 0)
            began, cpu_began, process_began = time.perf_counter(), time.thread_time(), time.process_time()
            batch = load(ticket)
            is_first = not hasattr(last, "load")
            last.load, cpu, process_cpu = (
                time.perf_counter() - began,
                time.thread_time() - cpu_began,
                time.process_time(),
            )
            queued, read, disk = map(operator.sub, kernel_counters() if is_slow else (0, 0, 0), before)
            queued = min(queued, max(0, last.load - cpu))
            if self._has_its_process:  # it may have waited for native threads, as a tokenizer does
                cpu = max(cpu, min(process_cpu - process_began, last.load - queued))
            worker_cpu, last.process_cpu = process_cpu - getattr(last, "process_cpu", process_began), process_cpu
            row = info.id if info else rows.setdefault(threading.get_ident(), len(rows) % self._rows)
            costs = (1, last.load, last.load**2, cpu, queued, last.collate, worker_cpu if info else 0, read, disk)
            for column, cost in enumerate(costs, row * len(FIELDS)):
                self._sums[column] += cost
            if not is_first:
                self.slowest.value = max(self.slowest.value, last.load - queued)
            return batch

        return fetch
