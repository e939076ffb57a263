"""The trainer's side of its worker processes."""

import contextlib
import math
import multiprocessing
import os
import pickle
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from autotune.dataset.fetching import Ticket
from autotune.findings.finding import Finding
from autotune.handover.buffers import Inbox, Parcel
from autotune.handover.descriptors import receive_descriptor
from autotune.loading import worker
from autotune.loading.assignment import Assignment
from autotune.loading.counters import Loaded
from autotune.loading.deadlocks import sleeping_for_good
from autotune.loading.imported import NotingName
from autotune.loading.thread_pool import SHUTDOWN_SECONDS, ThreadKind, ThreadPool, end_threads_with_a_team
from autotune.probe.share import usable_cores
from autotune.stamps import Stamp, stamp_of
from autotune.tuning.settings import Settings

# Batches that the caller may hold, as under gradient accumulation, before a worker stops adding buffers.
_SPARE_BUFFERS = 8
_DEADLOCK_LOOK_SECONDS = 0.05
_IDLE_PATIENCE_RATIO = 3


class _Sealed:
    """Pickled while the process starts, which locks and shared values insist on; unpickled where errors are caught."""

    def __init__(self, pickle_it: Callable[[], bytes]) -> None:
        self._pickle_it = pickle_it

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self._pickle_it(),)


class Worker:
    """One thread sends, and one at a time receives."""

    def __init__(
        self, method: str, assignment: Assignment | None, copies: dict[int, Any], name: str | None = None
    ) -> None:
        """Without an assignment, it does its imports and is then as if released."""
        context: Any = multiprocessing.get_context(method)
        self.minds_deadlocks = False
        self._imported: dict[str, Stamp | None] = {}
        self.started_under = surroundings(method)
        self.connection, theirs = context.Pipe()
        sealed: Assignment | _Sealed | None
        if method == "fork" or assignment is None:
            sealed = assignment
        else:
            sealed = _Sealed(partial(assignment.pickled, copies))
        self.process = context.Process(target=worker.serve, args=(theirs, sealed), daemon=True, name=name)
        if name is None and method != "fork":
            self.process.name = NotingName(self.process.name)
        with theirs:
            self.process.start()
        self._begin()

    def _begin(self) -> None:
        self.owed: deque[int] = deque()
        self.is_exhausted = self.is_lost = False
        self.is_reusable: bool | None = None
        self._inbox = Inbox()
        self._arrived: deque[Loaded] = deque()

    @property
    def has_spoken(self) -> bool:
        return self.is_reusable is not None or bool(wait([self.connection, self.process.sentinel], 0))

    def send(self, order: Any) -> None:
        with contextlib.suppress(OSError):  # a dead worker shows when its batch is due
            if self.process.is_alive():
                self.connection.send(order)

    def reassign(self, assignment: Assignment, copies: dict[int, Any]) -> bool:
        """For a worker that has been released. False if it must be replaced."""
        pickled = assignment.pickled(copies)
        while self.is_reusable is None and not self.is_lost:
            self.owed.append(-1)
            self.receive(SHUTDOWN_SECONDS)
        if not (self.is_reusable and self.process.is_alive()):
            return False
        if assignment.needs_fresh_imports and any(stamp_of(path) != stamp for path, stamp in self._imported.items()):
            return False
        self._begin()
        self.send(pickled)
        return True

    def peek(self, timeout_seconds: float | None) -> Loaded:
        if not self._arrived:
            self._arrived.append(self._read(timeout_seconds))
        return self._arrived[0]

    def collect(self, deadline: float) -> None:
        """Take in the replies that it owes, as far as they come by then."""
        while len(self._arrived) < len(self.owed) and not self.is_lost:
            if not wait([self.connection, self.process.sentinel], max(0, deadline - time.monotonic())):
                return
            self._arrived.append(self._read(0))

    def receive(self, timeout_seconds: float | None) -> Loaded:
        loaded = self.peek(timeout_seconds)
        self._arrived.popleft()
        self.owed.popleft()
        return loaded

    def _read(self, timeout_seconds: float | None) -> Loaded:
        number, pid = self.owed[len(self._arrived)], self.process.pid
        if self.is_lost or self.is_reusable is not None:
            return Loaded(number, finding=Finding("worker_lost", pid=pid))
        if self.minds_deadlocks and timeout_seconds and self._is_deadlocked_within(timeout_seconds):
            self.is_lost = True
            return Loaded(number, finding=Finding("fork_deadlocks"))
        ready = wait(
            [self.connection, self.process.sentinel], 0 if self.minds_deadlocks and timeout_seconds else timeout_seconds
        )
        self.is_lost = True  # until the whole reply has been read
        if not ready:
            return Loaded(number, finding=Finding("worker_hung", pid=pid, seconds=timeout_seconds))
        try:
            if self.connection not in ready and not self.connection.poll():
                raise EOFError
            loaded, handle = self.connection.recv()
            if isinstance(loaded, worker.Released):
                self.is_reusable, self._imported, self.is_lost = loaded.is_reusable, loaded.imported, False
                return Loaded(number, finding=Finding("worker_lost", pid=pid))
            if type(parcel := loaded.batch) is Parcel:
                if parcel.new_bytes and handle is None:
                    handle = receive_descriptor(self.connection)
                loaded.size_bytes = len(parcel.skeleton) + sum(end - start for start, end in parcel.spans)
                loaded.batch = self._inbox.open(parcel, handle)
        except (EOFError, ConnectionError, FileNotFoundError):
            return Loaded(number, finding=Finding("worker_lost", pid=pid, exit_code=self._exit_code()))
        except Exception as error:  # out of descriptors, or a batch that does not unpickle
            return Loaded(number, finding=Finding("batch_not_received", error=f"{type(error).__name__}: {error}"))
        self.is_lost = False
        self.is_exhausted |= getattr(loaded.error, "exc_type", None) is StopIteration
        return loaded  # type: ignore[no-any-return]

    def _exit_code(self) -> int | None:
        """`join` would wait for good for a worker that has only closed its end of the pipes."""
        deadline = time.monotonic() + _DEADLOCK_LOOK_SECONDS
        while (code := self.process.exitcode) is None and time.monotonic() < deadline:
            time.sleep(0.002)
        return code  # type: ignore[no-any-return]

    def _is_deadlocked_within(self, seconds: float) -> bool:
        """Wait that long for a reply, unless the worker is seen twice to wait for a thread that it does not have."""
        deadline, earlier = time.monotonic() + seconds, None
        while (
            not wait([self.connection, self.process.sentinel], _DEADLOCK_LOOK_SECONDS) and time.monotonic() < deadline
        ):
            now = sleeping_for_good(self.process.pid)
            if now and now == earlier:
                return True
            earlier = now
        return False


def torchs_error(finding: Finding, timeout_seconds: float) -> RuntimeError:
    """Return what torch's loader raises when that happens to one of its workers."""
    if finding.kind == "worker_hung":
        return RuntimeError(f"DataLoader timed out after {timeout_seconds:g} seconds")
    if finding.kind == "worker_lost":
        return RuntimeError(f"DataLoader worker (pid(s) {finding.detail('pid')}) exited unexpectedly")
    return RuntimeError(f"DataLoader worker failed: {finding.cause}")


def surroundings(method: str) -> tuple[object, ...]:
    """What a process that started now would inherit, other than through its assignment."""
    if method == "fork":
        return ()
    return (method, os.getcwd(), dict(os.environ), list(sys.path))


def end(workers: list[Worker], after_stopping: Callable[[], None] = lambda: None) -> None:
    """Let each finish the batch that it is at, as torch does: a dataset may be writing a file."""
    for one in workers:
        if one.is_lost:
            one.process.kill()
        else:
            one.send(worker.STOP)
    deadline = time.monotonic() + SHUTDOWN_SECONDS
    for one in workers:
        one.process.join(max(0, deadline - time.monotonic()))
        one.process.kill()
        one.process.join(SHUTDOWN_SECONDS)
    after_stopping()
    for one in workers:
        one.connection.close()
    workers.clear()


class Standby:
    """What waits between epochs for any loader of this process, for as long as one of them lives.

    A new thread spends tens of milliseconds on its heap and OpenMP team, and a spawned process seconds on imports.
    """

    _current: "weakref.ref[Standby] | None" = None
    process_name: str | None = None

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.workers: list[Worker] = []
        self.threads: dict[ThreadKind, ThreadPool] = {}
        weakref.finalize(self, _dismiss, self.workers, self.threads, self.pid)

    def warm_up(self, method: str, count: int) -> bool:
        """Whether that many are ready, or one has failed. The missing start, a core's worth at a time."""
        if not all(one.process.is_alive() for one in self.workers):
            return True
        importing = sum(not one.has_spoken for one in self.workers)
        for _ in range(min(count - len(self.workers), math.ceil(usable_cores()) - importing)):
            self.workers.insert(0, Worker(method, None, {}, self.process_name))
        return len(self.workers) >= count and all(one.has_spoken for one in self.workers)

    def dismiss_loading_threads(self) -> None:
        end_threads_with_a_team(self.threads)

    @classmethod
    def shared(cls) -> "Standby":
        if (standby := cls._current() if cls._current else None) is None or standby.pid != os.getpid():
            standby = cls()
            cls._current = weakref.ref(standby)
        return standby


def _dismiss(workers: list[Worker], threads: dict[ThreadKind, ThreadPool], pid: int) -> None:
    if os.getpid() == pid:
        for one in workers:
            one.is_lost |= not one.has_spoken  # it is still at its imports
        end(workers)
        while threads:
            threads.popitem()[1].close()


class Workers:
    """One epoch's workers, or several epochs' where the user's own persist."""

    def __init__(self, method: str, *, in_order: bool, minds_deadlocks: bool = False) -> None:
        self.standby: Standby | None = None  # where warm processes come from, and go
        self.active: list[Worker] = []
        self.timeout_seconds: float | None = None
        self.waits_for_storage = False  # as the latest batch did
        self._leaving: list[Worker] = []
        self._dismissed: list[Worker] = []
        self._method = method
        self._in_order = in_order
        self._minds_deadlocks = minds_deadlocks
        self._copies: dict[int, Any] = {}  # they must live until the workers have mapped them
        self._turn = 0

    def add(self, assignments: list[Assignment]) -> None:
        name = self.standby.process_name if self.standby else None
        for assignment in assignments:
            one = self._warm(assignment, self._copies) or Worker(self._method, assignment, self._copies, name)
            one.minds_deadlocks = self._minds_deadlocks and self._method == "fork"
            self.active.append(one)

    def _warm(self, assignment: Assignment, copies: dict[int, Any]) -> Worker | None:
        while self.standby and self.standby.workers:
            candidate = self.standby.workers.pop()
            try:
                is_fit = candidate.started_under == surroundings(self._method)
                if is_fit and candidate.reassign(assignment, copies):
                    return candidate
            except RuntimeError:  # a lock or a shared value can be pickled only for a process that is starting
                self.standby.workers.append(candidate)
                return None
            end([candidate])
        return None

    def keep_only(self, count: int) -> None:
        """The others go once they have delivered."""
        self._leaving += self.active[count:]
        del self.active[count:]

    def tidy(self) -> None:
        for one in [one for one in self._leaving if not one.owed]:
            self._leaving.remove(one)
            self._dismissed.append(one)
            one.send(worker.STOP)
        for one in [one for one in self._dismissed if not one.process.is_alive()]:
            self._dismissed.remove(one)
            one.connection.close()

    def next_epoch(self) -> None:
        self._turn = 0
        for one in self.active:
            one.is_exhausted = False
            one.send(worker.NEXT_EPOCH)

    def submit(
        self,
        number: int,
        ticket: Ticket,
        order: Any,
        settings: Settings,
        *,
        is_stream: bool = False,
        is_sampled: bool = False,
    ) -> Callable[[], Loaded] | None:
        """What to call for the result, in the order of submitting. None once a stream has ended in every worker."""
        open_ones = [one for one in self.active if not (is_stream and one.is_exhausted)]
        if not open_ones:
            return None
        if not self._in_order:
            chosen = min(open_ones, key=lambda one: len(one.owed))
        elif is_stream:
            while (chosen := self.active[self._turn % len(self.active)]) not in open_ones:
                self._turn += 1
            self._turn += 1
        else:
            chosen = open_ones[number % len(open_ones)]
        buffers = 0
        if not settings.stock:
            buffers = (settings.prefetch_factor or 0) + settings.collation_queue_size + _SPARE_BUFFERS
        try:
            task = worker.Task(number, pickle.dumps(ticket), order, buffers, settings.cap_native_threads, is_sampled)
        except Exception as error:  # whatever its own pickling raises
            return partial(Loaded, number, error=error)
        chosen.owed.append(number)
        chosen.send(task)
        if self._in_order:
            return partial(self._receive, chosen)
        return self._receive_any

    def wait_until_idle(self, load_seconds: float) -> None:
        """Not for long, if a batch usually takes `load_seconds`: a later one may be waiting for the loop itself."""
        if not self._in_order:
            return
        most_owed = max(len(one.owed) for one in self.active)
        deadline = time.monotonic() + _IDLE_PATIENCE_RATIO * most_owed * load_seconds
        for one in self.active:
            one.collect(deadline)

    def _receive(self, sender: Worker) -> Loaded:
        return sender.receive(self.timeout_seconds)

    def _receive_any(self) -> Loaded:
        owing = [one for one in (*self.active, *self._leaving) if one.owed]
        wait([end for one in owing for end in (one.connection, one.process.sentinel)], self.timeout_seconds)
        ready = (one for one in owing if one.connection.poll() or not one.process.is_alive())
        return next(ready, owing[0]).receive(0)

    def close(self, after_stopping: Callable[[], None], *, kills: bool = False) -> None:
        """`after_stopping` waits for any thread that is still receiving. With `kills`, no batch is finished."""
        ending = [*self._leaving, *self._dismissed]
        for one in self.active:
            if self.standby and not one.is_lost:
                one.send(worker.RELEASE)
                self.standby.workers.append(one)
            else:
                ending.append(one)
        for one in ending:
            one.is_lost |= kills
        self.active, self._leaving, self._dismissed = [], [], []
        end(ending, after_stopping)
