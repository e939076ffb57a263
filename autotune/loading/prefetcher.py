"""The collation queue: a thread that has batches finished before the trainer asks for them."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial

import torch

from autotune.loading import captures
from autotune.loading.counters import Loaded
from autotune.loading.pinning import training_cuda_device
from autotune.loading.processes import Standby
from autotune.loading.thread_pool import SHUTDOWN_SECONDS, ThreadKind, ThreadPool, end_threads_with_a_team

Finish = Callable[[Loaded], Loaded]


@dataclass
class Coming:
    """A batch on its way."""

    get: Callable[[], Loaded]
    loads_here: bool = False  # `get` runs the dataset, in whichever thread calls it
    job: Future[Loaded] | None = None  # a thread worker's
    future: Future[Loaded] | None = None  # the queue's

    @classmethod
    def of(cls, loaded: Loaded) -> "Coming":
        """Return one that has arrived, and needs no finishing."""
        future: Future[Loaded] = Future()
        future.set_result(loaded)
        return cls(future.result, future=future)


class Prefetcher:
    """Keeps the batches on their way in order. Those that a former setting began stay as they are."""

    def __init__(self, standby: Standby) -> None:
        self.coming: deque[Coming] = deque()
        self._standby = standby
        self._threads: dict[ThreadKind, ThreadPool] = {}
        self._last: tuple[object, Future[Loaded]] | None = None

    def advance(self, count: int, finish: Finish, *, may_load: bool) -> None:
        """Have the first `count` fetched and finished in the thread. Without `may_load`, the dataset runs here."""
        for at in range(min(count, len(self.coming))):
            if (one := self.coming[at]).future:
                continue
            if one.loads_here and not may_load:
                self.wait_until_idle()
                one.get, one.loads_here = partial(_same, one.get()), False
            # A thread that only pins or copies must not start a second team of OpenMP threads.
            torch_threads = torch.get_num_threads() if one.loads_here else 1
            kind = ThreadKind(torch_threads, training_cuda_device(), torch.get_default_device())
            if kind not in self._threads:
                waiting = self._standby.threads.pop(kind, None)
                self._threads[kind] = waiting or ThreadPool(1, "queue", torch_threads=torch_threads)
            earlier = self._last[1] if self._last and self._last[0] != kind else None
            one.future = self._threads[kind].submit(partial(_finished, earlier, one.get, finish))
            one.get, self._last = one.future.result, (kind, one.future)

    def dismiss_loading_threads(self) -> None:
        """End those that have loaded, once no batch is left with them."""
        if self._threads and any(one.future and one.loads_here for one in self.coming):
            return
        end_threads_with_a_team(self._threads)
        self._standby.dismiss_loading_threads()

    def wait_until_idle(self) -> None:
        """For the dataset to be running in no thread of ours."""
        wait([job for one in self.coming if (job := one.future if one.loads_here else one.job)])

    def pop(self) -> Loaded:
        loaded = self.coming[0].get()  # left in place if Ctrl-C comes meanwhile
        if self.coming.popleft().future is (self._last and self._last[1]):
            self._last = None
        finish, loaded.owed_finish = loaded.owed_finish, None
        if finish:
            return finish(loaded)
        return loaded

    def cancel(self) -> list[Future[Loaded]]:
        """Drop all batches. Returns those that are being worked on."""
        jobs = [job for one in reversed(self.coming) for job in (one.future, one.job) if job]
        running = [job for job in jobs if not job.cancel()]
        self.coming.clear()
        self._last = None
        return running

    def close(self, running: list[Future[Loaded]]) -> None:
        is_idle = not wait(running, SHUTDOWN_SECONDS).not_done
        while self._threads:
            kind, thread = self._threads.popitem()
            if not is_idle or self._standby.threads.setdefault(kind, thread) is not thread:
                thread.close()


def _same(loaded: Loaded) -> Loaded:
    return loaded


def _finished(earlier: Future[Loaded] | None, get: Callable[[], Loaded], finish: Finish) -> Loaded:
    if earlier is not None:
        wait([earlier])
    loaded = get()
    if loaded.error or loaded.finding:
        return loaded
    with captures.unless_capturing() as is_clear:
        if is_clear:
            return finish(loaded)
    loaded.owed_finish = finish
    return loaded
