"""Where one feed's tickets are loaded: in the trainer, in threads or in processes."""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, TimeoutError
from dataclasses import replace
from functools import cached_property, partial

from autotune.cache.caches import through_cache
from autotune.dataset.fetching import Fetch, Ticket
from autotune.dataset.generators import TORCHS, Generator, global_generators, private_generators
from autotune.dataset.handles import foreign_pipes
from autotune.findings.finding import Finding
from autotune.loading.assignment import Assignment
from autotune.loading.counters import Loaded, load, load_alone
from autotune.loading.main_guard import unguarded_script
from autotune.loading.plan import Plan
from autotune.loading.prefetcher import Coming, Prefetcher
from autotune.loading.processes import SPARE_BUFFERS, Workers
from autotune.loading.recipe import Recipe
from autotune.loading.seeding import EpochSeed, has_ranks, mixed, rank, seed_for_the_trainer
from autotune.loading.state import LoaderState
from autotune.loading.thread_pool import ThreadPool
from autotune.tuning.settings import Settings

# Reading every thread's clock takes some microseconds, which would show against faster batches.
_LEAST_SECONDS_FOR_ALL_CLOCKS = 0.002


class Sources:
    def __init__(self, recipe: Recipe, plan: Plan, state: LoaderState) -> None:
        self.queue = Prefetcher(state.standby)
        self._recipe = recipe
        self._is_stream = recipe.fetching.is_stream
        self._plan = plan
        self._state = state
        self._method = recipe.start_method(plan.start_method)
        self._workers: Workers | None = None
        self._threads: tuple[int, ThreadPool] | None = None
        self._fetch: Fetch | None = None
        self._seed: EpochSeed | None = None
        self.has_strayed = False  # from the user's own workers
        self._moved_on: set[str] = set()

    @cached_property
    def _private(self) -> list[Generator]:
        return private_generators(self._recipe.fetching)

    @cached_property
    def _generators(self) -> list[Generator]:
        return global_generators() + self._private

    @property
    def processes(self) -> int:
        return len(self._workers.active) if self._workers else 0

    @property
    def has_workers(self) -> bool:
        """Also those that are on their way out."""
        return self._workers is not None and not self._workers.are_gone

    def start_epoch(self, base_seed: int) -> None:
        self._base_seed, self._seed, self._fetch = base_seed, None, None
        self._moved_on.clear()
        self.delivered = 0
        if self._workers:
            self._workers.next_epoch()

    @property
    def seed(self) -> EpochSeed:
        if self._seed is None:
            if self._plan.original.processes:
                self._seed = EpochSeed(self._base_seed, rank())
            else:
                self._seed = seed_for_the_trainer(self._base_seed, global_generators(), self._private)
        return self._seed

    def prepare(self, settings: Settings) -> Finding | None:
        """Start and retire workers to match. Those that retire deliver first."""
        if self._workers:
            self._workers.tidy()
        self.has_strayed |= settings.processes != self._plan.original.processes
        if settings.processes and self._workers is None:
            self._workers = Workers(self._method, in_order=self._recipe.in_order)
        if self._workers and settings.processes:
            # Persistence that we add means warm processes, never an old copy of the dataset.
            is_added = settings.persistent_workers and not self._plan.original.persistent_workers
            self._workers.standby = self._state.standby if is_added and self._method != "fork" else None
        if self._workers is None or settings.processes == self.processes:
            return None
        with self._starting():
            # Under torch's seeding, a worker's place among the others is part of what it was given.
            self._workers.keep_only(0)
            return self._add_workers(self._workers, settings) if settings.processes > self.processes else None

    def _add_workers(self, workers: Workers, settings: Settings) -> Finding | None:
        original, recipe = self._plan.original, self._recipe
        if not original.processes and self._method != "fork" and (script := unguarded_script()):
            return Finding("script_would_run_again", script=script, method=self._method)
        self.queue.wait_until_idle()  # a fork would copy whatever lock the dataset holds
        count = settings.processes - self.processes
        try:
            pipes = foreign_pipes(recipe.fetching) if self._method == "fork" and not original.processes else []
            numbers = range(self.processes, settings.processes)
            workers.add([replace(self._assignment(settings, one), foreign_pipes=pipes) for one in numbers])
        except Exception as error:
            if settings == original or getattr(multiprocessing.current_process(), "_inheriting", False):
                raise
            return Finding("workers_cannot_start", error=f"{type(error).__name__}: {error}")
        self._state.counters.worker_starts += count
        return None

    def _assignment(self, settings: Settings, worker: int) -> Assignment:
        original, recipe = self._plan.original, self._recipe
        is_unforeseen = settings.processes != original.processes or (
            original.persistent_workers and not settings.persistent_workers
        )
        seed = self.seed
        if self.delivered:
            seed, is_unforeseen = replace(seed, base=mixed(seed.base, self.delivered)), True
        elif recipe.fetching.is_stream and not original.processes and has_ranks():
            # Ranks may split one shuffle between them, so equal states must stay equal.
            seed = EpochSeed(0, 0, {one.name: mixed(one.mark()) for one in global_generators()})
        return Assignment(
            worker=worker,
            workers=settings.processes,
            fetching=recipe.fetching,
            user_init=recipe.worker_init_fn,
            instrument=self._plan.instrument,
            cache=self._plan.cache,
            seed=seed,
            is_forked=self._method == "fork",
            stands_in_for_trainer=not original.processes,
            is_unforeseen=is_unforeseen,
        )

    def submit(self, settings: Settings, number: int, ticket: Ticket) -> bool:
        """False once a stream has ended in every worker."""
        if settings.processes and self._workers:
            self._workers.timeout_seconds = self._recipe.timeout_seconds or None
            buffers = (settings.prefetch_factor or 0) + settings.collation_queue_size + SPARE_BUFFERS
            get = self._workers.submit(
                number,
                ticket,
                None,
                0 if settings.stock else buffers,
                is_stream=self._is_stream,
                caps_threads=settings.cap_native_threads,
                is_sampled=self._wants_samples(),
            )
            if get is None:
                return False
            coming = Coming(get)
        elif settings.threads:
            job = self._thread_pool(settings.threads).submit(self._loading(load, number, ticket))
            coming = Coming(partial(_result, job, number, self._recipe.timeout_seconds), job=job)
        elif settings.collation_queue_size:
            coming = Coming(self._loading(load, number, ticket), loads_here=True)
        else:
            coming = Coming(partial(self.load_here, number, ticket), loads_here=True)
        self.queue.coming.append(coming)
        return True

    def _wants_samples(self) -> bool:
        return self._state.lines is not None and self._state.lines.loading.wants_samples()

    def _loading(self, way: Callable[..., Loaded], number: int, ticket: Ticket) -> Callable[[], Loaded]:
        return partial(way, self.fetch_here(), number, ticket, self._wants_samples())

    def _thread_pool(self, size: int) -> ThreadPool:
        if self._threads is None or self._threads[0] != size:
            if self._threads:
                self._threads[1].close()
            self._threads = size, ThreadPool(size, "worker", torch_threads=1)
        return self._threads[1]

    def fetch_here(self) -> Fetch:
        if self._fetch is None:
            self._fetch = self._plan.instrument(through_cache(self._recipe.fetching, self._plan.cache))
        return self._fetch

    def load_here(self, number: int, ticket: Ticket) -> Loaded:
        """In the thread that trains."""
        counters = self._state.counters
        is_slow = counters.load_seconds >= _LEAST_SECONDS_FOR_ALL_CLOCKS * counters.batches
        return self._loading(load_alone if is_slow else load, number, ticket)()

    def note_delivery(self, drew: frozenset[str]) -> None:
        """Without workers these generators would have moved. One draw an epoch keeps the next from repeating it."""
        self.delivered += 1
        if not drew:
            return
        self._state.drawn_from |= drew
        if not self._plan.original.processes and not drew <= self._moved_on:
            for one in self._generators:
                is_moved_by_torch = one is TORCHS and self._recipe.generator is None
                if one.name in drew - self._moved_on - self._state.sampler.draws and not is_moved_by_torch:
                    one.draw()
            self._moved_on |= drew

    def copied_generator(self) -> Finding | None:
        """Of a stream's new workers. They cannot be seeded apart: they may be splitting one shuffle between them."""
        assert self._workers is not None
        firsts = [one.peek(self._workers.timeout_seconds) for one in self._workers.active if one.owed]
        states = [state for first in firsts for state in (first.first_states or {}).items()]
        if not self._plan.original.processes:
            states += [(one.name, mixed(one.mark())) for one in self._private]
        name = next((state[0] for state in states if states.count(state) > 1), None)
        return Finding("stream_shares_generator", generator=name) if name else None

    def drain(self) -> None:
        """Let workers that persist finish what they were given, as torch does: their draws depend on it."""
        while self._workers and self.queue.coming:
            self.queue.pop()
        self.queue.close(self.queue.cancel())

    def close(self) -> None:
        running, self.has_strayed, self._fetch = self.queue.cancel(), False, None
        workers, threads, self._workers, self._threads = self._workers, self._threads, None, None
        if workers:
            with self._starting():
                workers.close(partial(self.queue.close, running))
        else:
            self.queue.close(running)
        if threads:
            threads[1].close()

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._state.counters.start_seconds += time.perf_counter() - began


def _result(job: Future[Loaded], number: int, timeout_seconds: float) -> Loaded:
    try:
        return job.result(timeout_seconds or None)
    except TimeoutError:
        return Loaded(number, finding=Finding("worker_hung", pid=None, seconds=timeout_seconds))
