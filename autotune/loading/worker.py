"""A worker process. To a dataset it is one of torch's: the same `get_worker_info()`, seeds and `worker_init_fn`."""

import contextlib
import ctypes
import functools
import gc
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import time
from dataclasses import dataclass
from functools import partial
from multiprocessing import reduction
from typing import Any, NamedTuple

import torch
from torch._utils import ExceptionWrapper

from autotune import patches
from autotune.dataset.fetching import Fetch
from autotune.handover.buffers import Outbox
from autotune.handover.descriptors import send_descriptor
from autotune.handover.packing import copied, points_into
from autotune.handover.shared import SharedBlock
from autotune.handover.stacking import can_stack, stack
from autotune.loading import imported
from autotune.loading.assignment import Assignment
from autotune.loading.counters import Loaded, other_python_threads_cpu_seconds
from autotune.loading.native_threads import ThreadCap
from autotune.loading.refaults import read_usage, refault_seconds
from autotune.probe.thread import CoreWait
from autotune.stamps import Stamp

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_PARENT_CHECK_SECONDS = 1.0

# Besides tasks and pickled assignments, the trainer sends these.
NEXT_EPOCH, RELEASE, STOP = "next epoch", "release", "stop"


@dataclass(frozen=True)
class Task:
    """One batch that a worker is to load."""

    number: int
    ticket: bytes
    order: Any  # for the assignment
    most_buffers: int  # 0 leaves the hand-over to torch
    caps_threads: bool
    is_sampled: bool


class Released(NamedTuple):
    """A worker's reply to a release."""

    is_reusable: bool
    imported: dict[str, Stamp | None]  # the files that the script read as it was imported there


def serve(connection: Any, assignment: Assignment | bytes | None) -> None:
    """Each task gets one reply, in order. So does a release."""
    # Collecting the trainer's garbage here would run its finalizers twice, copy its pages, and take long.
    gc.freeze()
    imported.end()
    _leave_signals_to_the_trainer()
    torch.set_num_threads(1)
    line = _Line(connection)
    patches.around_default_stacking(partial(_stack, line))
    if assignment is None:
        line.send(Released(True, imported.files))
    while (assignment is None or _work(line, assignment)) and isinstance(assignment := line.orders.get(), bytes):
        pass


def _work(line: "_Line", sealed: Assignment | bytes) -> bool:
    where, failure, cap = "in a DataLoader worker process", None, ThreadCap()
    try:
        assignment: Assignment = pickle.loads(sealed) if isinstance(sealed, bytes) else sealed
        where = f"in DataLoader worker process {assignment.worker}"
        assignment.begin(line.connection.fileno())
        fetch: Fetch = assignment.start_epoch()
    except Exception:
        failure = ExceptionWrapper(where=where)
    must_copy, waste = None, _Waste(line)
    while (order := line.orders.get()) not in (RELEASE, STOP):
        if line.is_ending:
            continue
        began, cpu_began = time.perf_counter(), time.process_time()
        line.is_pooled = getattr(order, "most_buffers", 0) > 0
        try:
            if order == NEXT_EPOCH:
                if not failure:
                    fetch = assignment.start_epoch()
                continue
            if failure:
                line.send(Loaded(order.number, error=failure))
                continue
            usage = None
            if line.is_pooled:
                _keep_freed_memory()
            else:
                usage = read_usage(of_all_threads=True)
            cap.set(order.caps_threads)
            ticket, block = pickle.loads(order.ticket), None
            loaded = assignment.load(fetch, order.number, ticket, order.order, order.is_sampled)
            if loaded.error:
                raise loaded.error
            if line.is_pooled:
                like_torch = not assignment.stands_in_for_trainer
                loaded.batch, block = line.outbox.send(loaded.batch, order.most_buffers, like_torch=like_torch)
            elif assignment.stands_in_for_trainer:
                # Torch's hand-over shares a tensor's memory, which the next batch may fill again.
                if must_copy is None:
                    must_copy = points_into(loaded.batch, assignment.fetching)
                if must_copy:
                    loaded.batch = copied(loaded.batch)
            loaded.seconds, loaded.cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_began
            if usage:
                loaded.note_refaults(refault_seconds(usage, read_usage(of_all_threads=True)))
            waste.charge(loaded)
            loaded.is_capped = order.caps_threads
            line.send(loaded, block)
            del loaded, block
        except Exception:
            if order == NEXT_EPOCH:
                failure = ExceptionWrapper(where=where)
            else:
                line.send(Loaded(order.number, error=ExceptionWrapper(where=where)))
    if order == RELEASE:
        line.outbox = Outbox()  # a worker on standby holds no buffers
        cap.set(False)
        line.is_ending = False
        line.send(Released(failure is None and assignment.left_no_trace(), imported.files))
    return bool(order == RELEASE)


class _Waste:
    """Counted from batch to batch, since pools go on spinning after one."""

    def __init__(self, line: "_Line") -> None:
        self._line = line
        self._totals = self._read()

    def charge(self, loaded: Loaded) -> None:
        (seconds, collections, queued), self._totals = self._totals, self._read()
        looking = loaded.samples.cpu_seconds if loaded.samples else 0
        loaded.native_seconds = max(0, self._totals[0] - seconds - looking)
        loaded.full_collections = self._totals[1] - collections
        loaded.queued_seconds = min(self._totals[2] - queued, max(0, loaded.seconds - loaded.cpu_seconds))

    def _read(self) -> tuple[float, int, float]:
        return self._line.native_cpu_seconds(), gc.get_stats()[-1]["collections"], self._line.core_wait.seconds()


class _Line:
    """A thread for each direction, so that neither side ever waits for the other to read."""

    def __init__(self, connection: Any) -> None:
        self.orders: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.is_ending = self.is_pooled = False
        self.outbox = Outbox()
        self.connection = connection
        self.core_wait = CoreWait()
        self._reading_cpu = self._writing_cpu = 0.0
        self._replies: queue.SimpleQueue[tuple[Any, SharedBlock | None]] = queue.SimpleQueue()
        for duty in (self._read, self._write):
            threading.Thread(target=duty, daemon=True).start()

    def send(self, reply: Any, block: SharedBlock | None = None) -> None:
        self._replies.put((reply, block))

    def native_cpu_seconds(self) -> float:
        """No cap reaches Python's threads: these two, and the one with which torch hands tensors over."""
        pythons = other_python_threads_cpu_seconds() or self._reading_cpu + self._writing_cpu
        return time.process_time() - time.thread_time() - pythons

    def _read(self) -> None:
        """Also ends an orphan. Torch's own workers miss that under forkserver, or while stuck in the dataset."""
        parent, parent_pid = multiprocessing.parent_process(), os.getppid()
        with contextlib.suppress(EOFError, OSError):
            while os.getppid() == parent_pid and (parent is None or parent.is_alive()):
                if self.connection.poll(_PARENT_CHECK_SECONDS):
                    order = self.connection.recv()
                    self.is_ending |= order in (RELEASE, STOP)
                    self._reading_cpu = time.thread_time()
                    self.orders.put(order)
                    if order == STOP:
                        return
        os._exit(1)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._write_one(*self._replies.get())
                self._writing_cpu = time.thread_time()

    def _write_one(self, reply: Any, block: SharedBlock | None) -> None:
        has_descriptor = block is not None and block.descriptor is not None
        try:
            message = reduction.ForkingPickler.dumps((reply, block.handle() if block and not has_descriptor else None))
        except Exception:  # torch would print this, and leave the trainer waiting for good
            message = reduction.ForkingPickler.dumps(
                (
                    Loaded(
                        reply.number, error=ExceptionWrapper(where="in a DataLoader worker process, sending its batch")
                    ),
                    None,
                )
            )
        self.connection.send_bytes(message)
        if block is not None and block.descriptor is not None:
            send_descriptor(self.connection, block.descriptor)
            block.close_descriptor()


def _leave_signals_to_the_trainer() -> None:
    """A scheduler's notice reaches every process, and an inherited handler would save a checkpoint from each."""
    timers = {getattr(signal, name, None) for name in ("SIGALRM", "SIGVTALRM", "SIGPROF")}
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - timers:
        if callable(signal.getsignal(number)):
            is_needed = number in (signal.SIGTERM, getattr(signal, "SIGCHLD", None))
            signal.signal(number, signal.SIG_DFL if is_needed else signal.SIG_IGN)
    torch._C._set_worker_signal_handlers()


def _stack(line: _Line, torchs_way: Any, batch: Any, *, collate_fn_map: Any = None) -> Any:
    """Torch's default collate would take a new shared segment, the very cost that the buffers avoid."""
    if line.is_pooled and can_stack(batch):
        return stack(batch, line.outbox)
    return torchs_way(batch, collate_fn_map=collate_fn_map)


@functools.cache
def _keep_freed_memory() -> None:
    """glibc returns large blocks to the kernel, and faulting them in again costs more than filling them."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_MAX, 0)
            mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
