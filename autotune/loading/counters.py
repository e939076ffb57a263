"""What loading has cost so far. They are always on, and cost a few microseconds a batch."""

import time
from dataclasses import dataclass, fields
from typing import Any

from autotune.dataset.fetching import Fetch, Ticket
from autotune.model.findings import Finding


@dataclass
class Loaded:
    """What became of one ticket, wherever it was loaded."""

    number: int
    batch: Any = None
    error: Any = None  # an exception, or torch's wrapper of one from a worker
    seconds: float = 0  # in a worker, these two include the hand-over
    cpu_seconds: float = 0
    size_bytes: int = 0  # where it crossed processes in our buffers
    drew: frozenset[str] = frozenset()  # the generators, by name, where that can be told
    first_states: dict[str, int] | None = None  # with a worker's first batch: where those generators stood
    wrote: str | None = None  # a path in the worker's copy of the dataset
    finding: Finding | None = None  # why its batch cannot be trusted


def load(fetch: Fetch, number: int, ticket: Ticket) -> Loaded:
    loaded, began, cpu_began = Loaded(number), time.perf_counter(), time.thread_time()
    try:
        loaded.batch = fetch(ticket)
    except Exception as error:
        # Not kept in a variable: the traceback holds this frame, and a cycle would keep workers alive.
        del loaded
        return Loaded(number, error=error)
    loaded.seconds, loaded.cpu_seconds = time.perf_counter() - began, time.thread_time() - cpu_began
    return loaded


@dataclass
class Counters:
    """Totals. Only the thread that takes the batches writes them."""

    batches: int = 0
    wait_seconds: float = 0  # the trainer inside iter() and next()
    load_seconds: float = 0
    load_squared: float = 0  # for the spread
    load_cpu_seconds: float = 0
    size_bytes: int = 0
    worker_starts: int = 0
    start_seconds: float = 0  # the part of the wait that went on starting and stopping workers

    def count(self, loaded: Loaded) -> None:
        self.batches += 1
        self.load_seconds += loaded.seconds
        self.load_squared += loaded.seconds**2
        self.load_cpu_seconds += loaded.cpu_seconds
        self.size_bytes += loaded.size_bytes

    def since(self, earlier: "Counters") -> "Counters":
        return Counters(*(getattr(self, one.name) - getattr(earlier, one.name) for one in fields(self)))
