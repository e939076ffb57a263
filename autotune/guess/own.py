"""Loading as the user set it up. It is the truth, and never a guess."""

import contextlib
import pickle
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from autotune.cache.caches import Cache, through_cache
from autotune.dataset.fetching import Fetch, Ticket
from autotune.dataset.generators import global_generators
from autotune.guess.draws import TrainerDraws
from autotune.guess.evidence import Evidence
from autotune.guess.indices import Indices
from autotune.guess.probation import Observation
from autotune.guess.report import Order
from autotune.guess.sandbox.weights import weights_in
from autotune.guess.state.baseline import MOST_COPIED_BYTES, Baseline, surroundings
from autotune.guess.state.reach import Reach
from autotune.guess.worker import OwnWorker
from autotune.loading.counters import Loaded, load, load_alone, load_untimed
from autotune.loading.finishing import Finisher
from autotune.loading.plan import Plan
from autotune.loading.prefetcher import Coming, Prefetcher
from autotune.loading.processes import SPARE_BUFFERS, Workers
from autotune.loading.recipe import Recipe
from autotune.loading.seeding import EpochSeed, draw_seed
from autotune.loading.state import LoaderState
from autotune.loading.tickets import END
from autotune.tuning.settings import Settings

# Reading every thread's clock takes some microseconds, which would show against faster batches.
_LEAST_SECONDS_FOR_ALL_CLOCKS = 0.002


class OwnWay:
    """What the two ways have in common. `guarded` calls what must not raise, and ends the tuning if it does."""

    indices: Indices

    def __init__(
        self, recipe: Recipe, plan: Plan, state: LoaderState, evidence: Evidence, guarded: Callable[..., Any]
    ) -> None:
        self.recipe = recipe
        self.plan = plan
        self.state = state
        self.evidence = evidence
        self.guarded = guarded
        self.finisher = Finisher(plan)
        self.method = recipe.start_method(None)
        self.number = -1  # of the batch that is due

    def wants_samples(self) -> bool:
        return self.state.lines is not None and self.state.lines.loading.wants_samples()

    @contextlib.contextmanager
    def starting_workers(self, count: int = 0) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.state.counters.worker_starts += count
        self.state.counters.start_seconds += time.perf_counter() - began


class InTrainer(OwnWay):
    """For a loader without workers: each batch is loaded when it is asked for, by the thread that asks."""

    def start_epoch(self) -> None:
        self.indices = Indices(self.recipe.tickets, self.state.lines)
        draw_seed(self.recipe.generator)
        cache = self.plan.cache if isinstance(self.plan.cache, Cache) else None  # a survey would patch libraries
        self.fetch: Fetch = through_cache(self.recipe.fetching, cache).start()
        self.number = -1
        self.draws = TrainerDraws(global_generators())
        self._reach: Reach | None = None
        self.last_observation: Observation | None = None

    def advance(self) -> Ticket:
        """Return the ticket of the next batch, or END."""
        if (ticket := self.indices.next()) is not END:
            self.number += 1
            if self.number == 0 and (self.evidence.has_own_generators or self.evidence.is_on_probation):
                self.guarded(self._find_generators)
            self.seeds = self.draws.begin(self.number, self._seeded_generators())
        return ticket

    def _find_generators(self) -> None:
        reach = Reach(self.recipe.fetching.roots, self.evidence.recording)
        self.evidence.has_own_generators |= bool(reach.generators)
        self.draws.generators = global_generators() + reach.generators
        self._reach = reach if self.evidence.batches == self.number == 0 else None  # spares the first batches a walk

    def _seeded_generators(self) -> set[str]:
        if self.evidence.is_exact:
            return set()
        if self.evidence.is_on_probation:
            return {one.name for one in self.draws.generators}
        return self.state.drawn_from

    def order_for(self, number: int) -> Order:
        return Order(seeds=self.draws.expected(number))

    def load(self, ticket: Ticket, *, is_observed: bool = False, is_recorded: bool = True) -> Loaded:
        if is_observed and (observation := self.guarded(self._observe, ticket, is_recorded)):
            return self._load_observed(ticket, observation)
        counters = self.state.counters
        way = load_alone if counters.load_seconds >= _LEAST_SECONDS_FOR_ALL_CLOCKS * counters.batches else load
        return self.draws.load(partial(way, self.fetch, self.number, ticket, self.wants_samples()))

    def _observe(self, ticket: Ticket, is_recorded: bool) -> Observation:
        evidence = self.evidence
        reach, self._reach = self._reach or Reach(self.recipe.fetching.roots, evidence.recording), None
        is_recorded &= not (evidence.is_on_probation and evidence.is_slow_to_record)
        return Observation(reach, evidence, ticket, is_recorded)

    def _load_observed(self, ticket: Ticket, observation: Observation) -> Loaded:
        loaded = self.draws.load(partial(load, partial(observation.of, self.fetch), self.number, ticket))
        self.guarded(observation.conclude, loaded)
        if self.evidence.is_on_probation:
            self.guarded(self._find_generators)
        self.last_observation = observation
        return loaded

    def load_next_untimed(self) -> Loaded | None:
        """The short way, where every microsecond is pure cost. None at the end."""
        if (ticket := self.indices.next_untimed()) is END:
            return None
        self.number += 1
        self.draws.begin(self.number, self._seeded_generators())
        return self.draws.load(partial(load_untimed, self.fetch, self.number, ticket))

    def finish(self, loaded: Loaded, settings: Settings) -> None:
        """Pinning that we add pays only ahead of the step."""
        is_pinned = settings.pin_memory and self.plan.original.pin_memory
        loaded.batch = self.finisher.finish(loaded.batch, Settings(pin_memory=is_pinned))

    def close(self) -> None:
        pass


class InOwnWorkers(OwnWay):
    """For a loader with workers. They start, and read the sampler ahead, exactly as torch's do."""

    _workers: Workers | None = None
    _queue: Prefetcher | None = None
    _epochs = 0  # that these workers have lived through
    baseline: Baseline | None = None  # the state that the workers started with

    def start_epoch(self) -> None:
        recipe = self.recipe
        if self._workers and self.plan.original.persistent_workers:
            self._finish_what_was_read_ahead()
            self.indices, self._epochs = Indices(recipe.tickets, self.state.lines), self._epochs + 1
            self._workers.next_epoch()
        else:
            self.close()
            iter(recipe.tickets)  # torch asks twice
            self.seed, self._epochs = EpochSeed(draw_seed(recipe.generator)), 0
            self._start_workers()
            self.indices = Indices(recipe.tickets, self.state.lines)
        self.number, self._read, self._sent, self._has_ended = -1, 0, 0, False
        self.tickets: dict[int, Ticket] = {}  # those that torch would have sent out by now
        self._read_ahead(self.plan.original.batches_ahead)

    def _start_workers(self) -> None:
        original, is_forked = self.plan.original, self.method == "fork"
        self.started_ns = time.time_ns()
        self._queue = Prefetcher(self.state.standby)
        self._workers = Workers(self.method, in_order=self.recipe.in_order)
        self._workers.timeout_seconds = self.recipe.timeout_seconds or None
        if not is_forked and self.plan.settings.persistent_workers and not original.persistent_workers:
            self._workers.standby = self.state.standby
        if is_forked:
            self.guarded(self._take_baseline)
        with self.starting_workers(original.processes):
            self._workers.add([OwnWorker(**self.assignment(worker)) for worker in range(original.processes)])
        if not is_forked:  # pickling moves tensors
            self.guarded(self._take_baseline)

    def _take_baseline(self) -> None:
        self.surroundings = surroundings()
        if "workers" not in self.evidence.limits:
            reach, is_forked = Reach(self.recipe.fetching.roots), self.method == "fork"
            self.baseline = Baseline(reach, MOST_COPIED_BYTES, is_for_forks=is_forked, ignored=weights_in(reach))

    def changed_since_start(self) -> str | None:
        """Return what a worker that started now would get otherwise than these did."""
        assert self.baseline is not None
        now = surroundings()
        if differing := [key for key in now if now[key] != self.surroundings[key] and key != "the warning filters"]:
            return differing[0]
        self.baseline.accept(set(self.baseline.shared))
        return next((change.path for change in self.baseline.changes()), None)

    def assignment(self, worker: int) -> dict[str, Any]:
        return {
            "worker": worker,
            "workers": self.plan.original.processes,
            "fetching": self.recipe.fetching,
            "user_init": self.recipe.worker_init_fn,
            "cache": self.plan.cache,
            "seed": self.seed,
            "is_forked": self.method == "fork",
            "stands_in_for_trainer": False,
        }

    def _read_ahead(self, count: int) -> None:
        while self._read < count and not self._has_ended:
            if (ticket := self.indices.next()) is END:
                self._has_ended = True
            else:
                self.tickets[self._read] = _copied(ticket)
                self._read += 1

    def advance(self) -> Ticket:
        """Return the ticket of the next batch, or END."""
        self._read_ahead(self.number + 2 + self.plan.original.batches_ahead)
        if not self.tickets:
            return END
        self.number += 1
        return self.tickets.get(self.number)

    def order_for(self, number: int) -> Order:
        return Order(turn=None if self.evidence.is_exact else (self._epochs, number // self.plan.original.processes))

    @property
    def first_unsent(self) -> int:
        return max(self._sent, self.number)

    def send(self, settings: Settings, last: float = float("inf")) -> None:
        """Have the workers load all that was read ahead, up to that batch."""
        assert self._workers is not None
        assert self._queue is not None
        buffers = 0 if settings.stock else (settings.prefetch_factor or 0) + SPARE_BUFFERS
        for number, ticket in self.tickets.items():
            if self._sent <= number <= last:
                order, self._sent = self.order_for(number), number + 1
                get = self._workers.submit(
                    number, ticket, order, buffers, is_stream=False, is_sampled=self.wants_samples()
                )
                assert get is not None
                self._queue.coming.append(Coming(get))
        if self.finisher.works_apart(settings) or settings.collation_queue_size:
            depth = max(settings.collation_queue_size, 1) + 1
            depth = len(self._queue.coming) if self.plan.original.pin_memory else depth
            self._queue.advance(depth, partial(self._finished, settings), may_load=False)

    def _finished(self, settings: Settings, loaded: Loaded) -> Loaded:
        try:
            loaded.batch = self.finisher.finish(loaded.batch, settings)
        except Exception as error:
            if self.plan.original.pin_memory or self.plan.device:
                return Loaded(loaded.number, error=error)
        return loaded

    def receive(self) -> Loaded:
        assert self._queue is not None
        loaded = self._queue.pop()
        self.skip(loaded.number)
        if (finding := loaded.finding) is None:
            return loaded
        if finding.kind == "worker_hung":
            raise RuntimeError(f"DataLoader timed out after {self.recipe.timeout_seconds:g} seconds")
        if finding.kind == "worker_lost":
            raise RuntimeError(f"DataLoader worker (pid(s) {finding.detail('pid')}) exited unexpectedly")
        raise RuntimeError(f"DataLoader worker failed: {finding.cause}")

    def skip(self, number: int) -> None:
        """That batch has been delivered."""
        del self.tickets[number]

    def _finish_what_was_read_ahead(self) -> None:
        """Torch's persistent workers do, and what they draw or write meanwhile stays."""
        assert self._queue is not None
        self.send(self.plan.original)
        while self._queue.coming:
            self._queue.pop()

    def close(self) -> None:
        workers, queue, self._workers, self.baseline = self._workers, self._queue, None, None
        if workers and queue:
            with self.starting_workers():
                workers.close(partial(queue.close, queue.cancel()))


def _copied(ticket: Ticket) -> Ticket:
    """A sampler may fill the same list again."""
    with contextlib.suppress(Exception):  # the error comes when the batch is due
        return pickle.loads(pickle.dumps(ticket))
    return ticket
