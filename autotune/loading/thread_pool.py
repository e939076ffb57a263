"""Daemon threads whose results are collected in the order they were asked for."""

import contextlib
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import torch

# What torch allows a worker for finishing its batch.
_SHUTDOWN_SECONDS = 5.0
_IDLE_SECONDS = 0.05

_Job = tuple[Future[Any], Callable[[], Any]]


class Crew:
    """One thread calls the methods. ThreadPoolExecutor won't do: a stuck dataset would block the exit for good."""

    def __init__(self, size: int, name: str, *, torch_threads: int | None = None) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._results: deque[Future[Any]] = deque()
        own_threads = torch.get_num_threads()
        cuda_device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        ready = threading.Barrier(size + 1)
        arguments = (self._jobs, ready, torch_threads or own_threads, cuda_device)
        self._threads = [
            threading.Thread(target=_work, args=arguments, name=f"autotune-{name}", daemon=True) for _ in range(size)
        ]
        for thread in self._threads:
            thread.start()
        ready.wait()
        if torch.get_num_threads() != own_threads or torch_threads:
            torch.set_num_threads(own_threads)  # or threads started later would inherit the crew's count

    def __len__(self) -> int:
        return len(self._results)

    def submit(self, job: Callable[[], Any]) -> None:
        self._results.append(result := Future[Any]())
        self._jobs.put((result, job))

    def collect(self, timeout_seconds: float = 0) -> Any:
        """The oldest job's result, or its exception with the original traceback."""
        if timeout_seconds and not wait([self._results[0]], timeout_seconds).done:
            raise RuntimeError(f"DataLoader timed out after {timeout_seconds:g} seconds")
        return self._results.popleft().result()

    def is_idle(self) -> bool:
        """Whether its jobs are over, or soon will be."""
        return not wait(self._results, _IDLE_SECONDS).not_done

    def discard(self) -> None:
        """Drop all jobs, and wait for those that have begun."""
        wait([result for result in self._results if not result.cancel()])
        self._results.clear()

    def close(self) -> None:
        while self._results:
            self._results.pop().cancel()
        for _ in self._threads:
            self._jobs.put(None)
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():  # the garbage collector may close us from any thread
                thread.join(max(0, deadline - time.monotonic()))


class SpareCrew:
    """Keeps a thread from one epoch for the next: a new one spends tens of milliseconds on its heap and OpenMP team."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._kept: list[Crew] = []
        weakref.finalize(self, _dismiss, self._kept, self._pid)

    def take(self) -> Crew | None:
        return self._kept.pop() if self._kept and os.getpid() == self._pid else None

    def keep(self, crew: Crew) -> None:
        if self._kept or not crew.is_idle():
            crew.close()
        else:
            crew.discard()
            self._kept.append(crew)


def _dismiss(crews: list[Crew], pid: int) -> None:
    if crews and os.getpid() == pid:
        crews.pop().close()


def _work(
    jobs: "queue.SimpleQueue[_Job | None]", ready: threading.Barrier, torch_threads: int, cuda_device: int | None
) -> None:
    with contextlib.suppress(RuntimeError):
        if torch.get_num_threads() != torch_threads:
            torch.set_num_threads(torch_threads)
        if cuda_device is not None:
            torch.cuda.set_device(cuda_device)
    ready.wait()
    while _run(jobs.get()):
        pass


def _run(job: _Job | None) -> bool:
    # A function of its own, so that an idle thread holds no batch.
    if job is None:
        return False
    result, call = job
    if result.set_running_or_notify_cancel():
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)
            del job, result, call  # the error's traceback holds this frame, and a cycle would keep workers alive
    return True
