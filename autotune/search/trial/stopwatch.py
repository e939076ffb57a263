"""What loading a batch costs, counted in whichever process or thread loads it."""

import ctypes
import gc
import operator
import os
import threading
import time
from dataclasses import replace
from typing import Any

from torch.utils.data import get_worker_info

from autotune.dataset.contents import Opaque
from autotune.dataset.fetching import Fetch, Fetching, Ticket
from autotune.handover.shared import SharedBlock
from autotune.probe.thread import kernel_counters
from autotune.search.guard import inside as guard
from autotune.search.trial import watchdog
from autotune.tuning.settings import Settings

FIELDS = (
    *("batches", "load", "load_squared", "load_cpu", "load_queued", "collate", "worker_cpu"),
    *("read_bytes", "disk_bytes", "guarding"),
)
# Reading the kernel's counters takes some 60 µs, which would show against faster batches.
_LEAST_LOAD_SECONDS_FOR_READS = 0.003
_ROWS = 1021


class Stopwatch:
    """A plan's `instrument`. Each worker adds to a row of its own in shared memory."""

    def __init__(self, settings: Settings, *, is_checked: bool = False) -> None:
        self._pid = os.getpid()
        self.has_its_process = bool(settings.processes or not settings.batches_ahead)
        self._is_stock = settings.stock
        self._is_checked = is_checked
        # A guesser can write to no other shared memory.
        self._block = SharedBlock(8 * (_ROWS * len(FIELDS) + 1))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_block": (self._block.size, self._block.handle())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _block=SharedBlock(*state["_block"]))

    @property
    def _sums(self) -> Any:
        return self._block.view().cast("B").cast("d")[1:]

    @property
    def slowest(self) -> ctypes.c_double:
        return ctypes.c_double.from_buffer(self._block.view())

    def totals(self) -> dict[str, float]:
        return {name: sum(self._sums[column :: len(FIELDS)]) for column, name in enumerate(FIELDS)}

    def __call__(self, fetching: Fetching) -> Fetch:
        in_a_worker = get_worker_info() is not None or os.getpid() != self._pid
        if not self._is_checked:  # a guesser may not write to the mailbox, and its feed notices a hang
            watchdog.ensure_running()
        if in_a_worker and self._is_stock:
            gc.unfreeze()  # as in torch's own workers, which this trial stands for
        return _TimedFetch(self, fetching, in_a_worker)

    def add(self, costs: dict[str, float], *, is_first: bool) -> None:
        """Count one batch, in the row of the calling process or thread."""
        sums, first_column = self._sums, self._row() * len(FIELDS)
        for column, name in enumerate(FIELDS, first_column):
            sums[column] += costs[name]
        if not is_first:
            self.slowest.value = max(self.slowest.value, costs["load"] - costs["load_queued"])

    def _row(self) -> int:
        """Those that start together have ids that lie close, so no two share a row."""
        return threading.get_native_id() % _ROWS


class _TimedFetch(Opaque):
    """Loads batches, and adds what each cost to a stopwatch."""

    def __init__(self, stopwatch: Stopwatch, fetching: Fetching, in_a_worker: bool) -> None:
        self._stopwatch = stopwatch
        self._in_a_worker = in_a_worker
        self._collate_fn = fetching.collate_fn
        self._load = replace(fetching, collate_fn=self._collate).start()
        self._last = threading.local()

    def _collate(self, samples: Any) -> Any:
        began = time.perf_counter()
        batch = self._collate_fn(samples)
        self._last.collate = time.perf_counter() - began
        return batch

    def __call__(self, ticket: Ticket) -> Any:
        last = self._last
        is_first = not hasattr(last, "load")
        if is_first or last.load > _LEAST_LOAD_SECONDS_FOR_READS:
            read_counters = kernel_counters
        else:
            read_counters = _no_counters
        before, guarded_before = read_counters(), guard.cost.seconds
        began, cpu_began, process_began = time.perf_counter(), time.thread_time(), time.process_time()
        batch = self._load(ticket)
        last.load, cpu, process_cpu = time.perf_counter() - began, time.thread_time() - cpu_began, time.process_time()
        queued, read, disk = map(operator.sub, read_counters(), before)
        queued = min(queued, max(0, last.load - cpu))
        if self._stopwatch.has_its_process:  # it may have waited for native threads, as a tokenizer does
            cpu = max(cpu, min(process_cpu - process_began, last.load - queued))
        worker_cpu, last.process_cpu = process_cpu - getattr(last, "process_cpu", process_began), process_cpu
        costs = {
            "batches": 1,
            "load": last.load,
            "load_squared": last.load**2,
            "load_cpu": cpu,
            "load_queued": queued,
            "collate": last.collate,
            "worker_cpu": worker_cpu * self._in_a_worker,
            "read_bytes": read,
            "disk_bytes": disk,
            "guarding": guard.cost.seconds - guarded_before,
        }
        self._stopwatch.add(costs, is_first=is_first)
        return batch


def _no_counters() -> tuple[float, float, float]:
    return 0, 0, 0
