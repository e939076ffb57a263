"""Where one feed's tickets are loaded: in the trainer, in the queue's thread or in processes."""

import multiprocessing
from collections.abc import Callable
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
from autotune.loading.processes import Workers
from autotune.loading.recipe import Recipe
from autotune.loading.seeding import EpochSeed, mixed
from autotune.loading.state import LoaderState
from autotune.tuning.settings import Settings


class Sources:
    """The workers and the queue of one unchecked feed."""

    def __init__(self, recipe: Recipe, plan: Plan, state: LoaderState) -> None:
        self.queue = Prefetcher(state.standby)
        self._recipe = recipe
        self._is_stream = recipe.fetching.is_stream
        self._plan = plan
        self._state = state
        self._method = recipe.start_method(plan.start_method)
        self._workers: Workers | None = None
        self._fetch: Fetch | None = None
        self._moved_on: set[str] = set()

    @cached_property
    def _private(self) -> list[Generator]:
        return private_generators(self._recipe.fetching)

    @property
    def processes(self) -> int:
        if not self._workers:
            return 0
        return len(self._workers.active)

    def start_epoch(self, base_seed: int) -> None:
        self._base_seed, self._fetch = base_seed, None
        self._moved_on.clear()
        self.delivered = self._submitted = 0
        if self._workers:
            self._workers.next_epoch()

    def start_workers(self, settings: Settings) -> Finding | None:
        """Return why they cannot start."""
        original, is_forked = self._plan.original, self._method == "fork"
        if not (original.processes or is_forked) and (script := unguarded_script()):
            return Finding("script_would_run_again", script=script, method=self._method)
        self._workers = Workers(self._method, in_order=self._recipe.in_order)
        self._workers.timeout_seconds = self._recipe.timeout_seconds or None
        # Persistence that we add means warm processes, never an old copy of the dataset.
        if settings.persistent_workers and not (original.persistent_workers or is_forked):
            self._workers.standby = self._state.standby
        try:
            with self._state.starting_workers(settings.processes):
                first = self._first_assignment(settings)
                self._workers.add([replace(first, worker=worker) for worker in range(settings.processes)])
        except Exception as error:
            if settings == original or getattr(multiprocessing.current_process(), "_inheriting", False):
                raise
            return Finding("workers_cannot_start", error=f"{type(error).__name__}: {error}")
        return None

    def _first_assignment(self, settings: Settings) -> Assignment:
        original, recipe = self._plan.original, self._recipe
        restarts_anew = original.persistent_workers and not settings.persistent_workers
        assignment = Assignment(
            worker=0,
            workers=settings.processes,
            fetching=recipe.fetching,
            user_init=recipe.worker_init_fn,
            instrument=self._plan.instrument,
            cache=self._plan.cache,
            seed=self._seed(),
            is_forked=self._method == "fork",
            stands_in_for_trainer=not original.processes,
            is_unforeseen=settings.processes != original.processes or restarts_anew,
            persists=settings.persistent_workers,
        )
        if assignment.is_forked and assignment.stands_in_for_trainer:
            assignment.foreign_pipes = foreign_pipes(recipe.fetching)
        return assignment

    def _seed(self) -> EpochSeed:
        """The trainer would have gone on from its generators' states. Ranks may split one shuffle by equal ones."""
        if self._plan.original.processes:
            return EpochSeed(self._base_seed)
        return EpochSeed(self._base_seed, {one.name: mixed(one.mark()) for one in global_generators()})

    def submit(self, settings: Settings, ticket: Ticket) -> bool:
        """Return False once a stream has ended in every worker."""
        number, self._submitted = self._submitted, self._submitted + 1
        if self._workers:
            get = self._workers.submit(
                number, ticket, None, settings, is_stream=self._is_stream, is_sampled=self._state.wants_samples()
            )
            if get is None:
                return False
            coming = Coming(get)
        elif settings.collation_queue_size:
            coming = Coming(self._loading(load, number, ticket), loads_here=True)
        else:
            coming = Coming(partial(self._load_here, number, ticket), loads_here=True)
        self.queue.coming.append(coming)
        return True

    def _loading(self, way: Callable[..., Loaded], number: int, ticket: Ticket) -> Callable[[], Loaded]:
        return partial(way, self.fetch_here(), number, ticket, self._state.wants_samples())

    def fetch_here(self) -> Fetch:
        if self._fetch is None:
            self._fetch = self._plan.instrument(through_cache(self._recipe.fetching, self._plan.cache))
        return self._fetch

    def _load_here(self, number: int, ticket: Ticket) -> Loaded:
        return self._loading(partial(load_alone, self._state.counters), number, ticket)()

    def note_delivery(self, drew: frozenset[str]) -> None:
        """Without workers these generators would have moved. One draw an epoch keeps the next from repeating it."""
        self.delivered += 1
        if self._plan.original.processes or drew <= self._moved_on:
            return
        for one in global_generators() + self._private:
            is_moved_by_torch = one is TORCHS and self._recipe.generator is None
            if one.name in drew - self._moved_on and not is_moved_by_torch:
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
        if name:
            return Finding("stream_shares_generator", generator=name)
        return None

    def drain(self) -> None:
        """Let workers that persist finish what they were given, as torch does: their draws depend on it."""
        while self._workers and self.queue.coming:
            self.queue.pop()
        self.queue.close(self.queue.cancel())

    def close(self) -> None:
        running, self._fetch, self._submitted = self.queue.cancel(), None, 0
        workers, self._workers = self._workers, None
        if workers:
            with self._state.starting_workers():
                workers.close(partial(self.queue.close, running))
        else:
            self.queue.close(running)
