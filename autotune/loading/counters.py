"""What loading has cost so far. They are always on, and cost a few microseconds a batch."""

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from torch._utils import ExceptionWrapper

from autotune.cache.estimate import Survey, take_left
from autotune.dataset.fetching import Fetch, Ticket
from autotune.findings.finding import Finding
from autotune.loading.refaults import read_usage, refault_seconds
from autotune.profiler.stack_samples import Samples
from autotune.tuning.cost import Cost

# Reading every thread's clock takes some microseconds, which would show against faster batches.
_LEAST_SECONDS_FOR_ALL_CLOCKS = 0.002
_LEAST_SECONDS_FOR_FAULTS = 0.01


@dataclass
class Loaded:
    """What became of one ticket, wherever it was loaded."""

    number: int
    batch: Any = None
    error: Any = None  # an exception, or torch's wrapper of one from a worker
    seconds: float = 0  # in a worker, these two include the hand-over
    cpu_seconds: float = 0  # with that of native threads, except where the step runs beside it in one process
    native_seconds: float = 0  # a worker's other threads since its last batch; in the trainer, beyond `cpu_seconds`
    refault_seconds: float = 0  # the part of the CPU time that a pooled worker would not spend
    queued_seconds: float = 0  # the part of `seconds` that a worker waited for a core, on Linux
    pool_seconds: float = 0  # the part of `cpu_seconds` in which the trainer waited for its native threads
    is_capped: bool = False  # its native threads
    full_collections: int = 0  # of garbage, in a worker since its last batch
    fetch_seconds: float = 0  # in the dataset and the collate function
    samples: Samples | None = None  # of those
    size_bytes: int = 0  # where it crossed processes in our buffers
    survey: Survey | None = None  # of what a cache would keep
    drew: frozenset[str] = frozenset()  # the generators, by name, where that can be told
    first_states: dict[str, int] | None = None  # with a worker's first batch: where those generators stood
    # Of an epoch's first batch, to compare ranks by: what it was, and a checksum of where it left those generators.
    ticket: Ticket = None
    last_states: int | None = None
    wrote: str | None = None  # a path in the worker's copy of the dataset
    finding: Finding | None = None  # why its batch cannot be trusted
    owed_finish: "Callable[[Loaded], Loaded] | None" = None  # pinning or copying, left to the trainer
    report: Any = None  # of a guess: what it assumed, and what it would have done

    def note_refaults(self, seconds: float) -> None:
        self.refault_seconds = min(self.cpu_seconds, seconds)
        if self.survey:
            self.survey.set_refaults_apart(self.refault_seconds / max(self.cpu_seconds, 1e-9))

    @property
    def cost(self) -> Cost:
        return Cost(
            self.seconds,
            self.cpu_seconds,
            self.native_seconds,
            self.refault_seconds,
            self.queued_seconds,
            self.pool_seconds,
        )


def load(fetch: Fetch, number: int, ticket: Ticket, is_sampled: bool = False) -> Loaded:
    loaded, began, cpu_began = Loaded(number), time.perf_counter(), time.thread_time()
    loaded.samples = Samples() if is_sampled else None
    try:
        if loaded.samples:
            loaded.batch = loaded.samples.of(fetch, ticket)
        else:
            loaded.batch = fetch(ticket)
    except Exception as error:
        # Not kept in a variable: the traceback holds this frame, and a cycle would keep workers alive.
        del loaded
        return Loaded(
            number, error=error, seconds=time.perf_counter() - began, cpu_seconds=time.thread_time() - cpu_began
        )
    loaded.seconds, loaded.cpu_seconds = time.perf_counter() - began, time.thread_time() - cpu_began
    loaded.fetch_seconds = loaded.seconds
    loaded.survey = take_left()
    if number == 0:
        loaded.ticket = ticket
    return loaded


def raise_error_of(loaded: Loaded) -> NoReturn:
    try:
        if isinstance(loaded.error, ExceptionWrapper):
            loaded.error.reraise()
        raise loaded.error
    finally:
        loaded.error = None  # its traceback holds `loaded`, and a cycle would keep workers alive


def last_line_of(error: Any) -> str:
    """Return the kind and message of an exception, or of torch's wrapper of one."""
    text = str(getattr(error, "exc_msg", None) or f"{type(error).__name__}: {error}")
    return text.strip().splitlines()[-1]


def load_untimed(fetch: Fetch, number: int, ticket: Ticket) -> Loaded:
    try:
        return Loaded(number, fetch(ticket))
    except Exception as error:
        return Loaded(number, error=error)


def load_alone(so_far: "Counters", fetch: Fetch, number: int, ticket: Ticket, is_sampled: bool) -> Loaded:
    """In the thread that trains. While it waits for native threads that are on a core, it is computing."""
    if so_far.load_seconds < _LEAST_SECONDS_FOR_ALL_CLOCKS * so_far.batches:
        return load(fetch, number, ticket, is_sampled)
    usage = None
    if so_far.load_seconds >= _LEAST_SECONDS_FOR_FAULTS * so_far.batches:
        usage = read_usage()
    began = _cpu_seconds_without_other_python_threads()
    loaded = load(fetch, number, ticket, is_sampled)
    if usage:
        loaded.note_refaults(refault_seconds(usage, read_usage()))
    if began is not None and (ended := _cpu_seconds_without_other_python_threads()) is not None:
        loaded.pool_seconds = max(0, min(loaded.seconds, ended - began) - loaded.cpu_seconds)
        loaded.cpu_seconds += loaded.pool_seconds
        loaded.native_seconds = max(0, ended - began - loaded.cpu_seconds)
    return loaded


def _cpu_seconds_without_other_python_threads() -> float | None:
    others = other_python_threads_cpu_seconds()
    if others is None:
        return None
    return time.process_time() - others


def other_python_threads_cpu_seconds() -> float | None:
    """Of those that are alive, where that can be told."""
    others = [one.native_id for one in threading.enumerate() if one is not threading.current_thread()]
    if sys.platform != "linux":
        if others:
            return None
        return 0
    try:
        # Linux's clock for a thread's id. `pthread_getcpuclockid` can crash on a thread that has just ended.
        return sum(time.clock_gettime(~one << 3 | 6) for one in others if one)
    except OSError:
        return None


@dataclass
class Counters:
    """Totals. Only the thread that takes the batches writes them."""

    batches: int = 0
    wait_seconds: float = 0  # the trainer inside iter() and next()
    load_seconds: float = 0
    load_cpu_seconds: float = 0
    native_seconds: float = 0
    full_collections: int = 0
    size_bytes: int = 0
    worker_starts: int = 0
    start_seconds: float = 0  # the part of the wait that went on starting and stopping workers

    @property
    def mean_load_seconds(self) -> float:
        return self.load_seconds / max(1, self.batches)

    def count(self, loaded: Loaded) -> None:
        self.batches += 1
        self.load_seconds += loaded.seconds
        self.load_cpu_seconds += loaded.cpu_seconds
        self.native_seconds += loaded.native_seconds
        self.full_collections += loaded.full_collections
        self.size_bytes += loaded.size_bytes
