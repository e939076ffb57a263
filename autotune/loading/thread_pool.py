"""Daemon threads that run jobs in the order given."""

import contextlib
import contextvars
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import torch

from autotune.loading.pinning import training_cuda_device

# What torch allows a worker for finishing its batch.
SHUTDOWN_SECONDS = 5.0

_Job = tuple[Future[Any], Callable[[], Any], bool, list[tuple[str, torch.dtype]]]


class ThreadPool:
    """One thread calls the methods. ThreadPoolExecutor won't do: a stuck dataset would block the exit for good."""

    def __init__(self, size: int, name: str, *, torch_threads: int | None = None) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        own_threads = torch.get_num_threads()
        ready = threading.Barrier(size + 1)
        arguments = (
            self._jobs,
            ready,
            torch_threads or own_threads,
            training_cuda_device(),
            torch.get_default_device(),
        )
        self._threads = [
            threading.Thread(target=_work, args=arguments, name=f"autotune-{name}", daemon=True) for _ in range(size)
        ]
        for thread in self._threads:
            thread.start()
        ready.wait()
        if torch.get_num_threads() != own_threads or torch_threads:
            torch.set_num_threads(own_threads)  # or threads started later would inherit the pool's count

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        casts = [(kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        job = partial(contextvars.copy_context().run, job)  # NumPy keeps its handling of errors there
        self._jobs.put((result := Future[Any](), job, torch.is_grad_enabled(), casts))
        return result

    def close(self) -> None:
        """Jobs that have not been cancelled still run."""
        for _ in self._threads:
            self._jobs.put(None)
        deadline = time.monotonic() + SHUTDOWN_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():  # the garbage collector may close us from any thread
                thread.join(max(0, deadline - time.monotonic()))


class ThreadKind(NamedTuple):
    """What a thread is set up with when it starts. It serves only those who ask for the same."""

    torch_threads: int
    cuda_device: int | None
    default_device: torch.device


def end_threads_with_a_team(threads: dict[ThreadKind, ThreadPool]) -> None:
    """Once OpenMP has more threads than cores, even idle ones, the trainer's sleep after every operation."""
    for kind in list(threads):
        if kind.torch_threads > 1 and (thread := threads.pop(kind, None)):
            thread.close()


def _work(
    jobs: "queue.SimpleQueue[_Job | None]",
    ready: threading.Barrier,
    torch_threads: int,
    cuda_device: int | None,
    default_device: torch.device,
) -> None:
    # All of these are a thread's own.
    with contextlib.suppress(RuntimeError):
        if torch.get_num_threads() != torch_threads:
            torch.set_num_threads(torch_threads)
        if cuda_device is not None:
            torch.cuda.set_device(cuda_device)
    ready.wait()
    with contextlib.nullcontext() if default_device.type == "cpu" else default_device:
        while _run(jobs.get()):
            pass


def _run(job: _Job | None) -> bool:
    # A function of its own, so that an idle thread holds no batch.
    if job is None:
        return False
    result, call, grad_is_enabled, casts = job
    if result.set_running_or_notify_cancel():
        try:
            with torch.set_grad_enabled(grad_is_enabled), contextlib.ExitStack() as modes:
                if casts:  # leaving the outermost autocast would empty the cache of weights, which the loop shares
                    torch.autocast_increment_nesting()
                    modes.callback(torch.autocast_decrement_nesting)
                for kind, dtype in casts:
                    modes.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
                result.set_result(call())
        except BaseException as error:
            result.set_exception(error)
            del job, result, call  # the error's traceback holds this frame, and a cycle would keep workers alive
    return True
