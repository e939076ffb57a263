"""The workers of a loader that has its own. What they load is the truth, and never a guess."""

import copy
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from autotune.dataset.digest import digest
from autotune.dataset.fetching import Ticket
from autotune.dataset.generators import marks
from autotune.guess.copies import Copies
from autotune.guess.own import OwnWay
from autotune.guess.own_worker import OwnWorker
from autotune.guess.report import Order
from autotune.guess.sandbox.weights import weights_in
from autotune.guess.state.baseline import MOST_COPIED_BYTES, Baseline, surroundings
from autotune.guess.state.reach import Reach
from autotune.loading.counters import Loaded
from autotune.loading.indices import END, Forecast
from autotune.loading.prefetcher import Coming, Prefetcher
from autotune.loading.processes import Workers, torchs_error
from autotune.tuning.settings import Settings


class InOwnWorkers(OwnWay):
    """For a loader with workers. They start, and read the sampler ahead, exactly as torch's do.

    Such a loader has accepted copies of its dataset and reading ahead, so a profile may change their count and depth.
    """

    _workers: Workers | None = None
    _queue: Prefetcher | None = None
    # When the workers started, and with what.
    started_ns: int
    baseline: Baseline | None = None
    surroundings: dict[str, Any]
    _marks: list[bytes]  # of the dataset's own generators
    copies: Copies
    _unasked: set[int]  # the workers that have loaded since they last said what they have written

    @property
    def persists(self) -> bool:
        return self.plan.original.persistent_workers and self.plan.real.persistent_workers

    @property
    def _is_deeper(self) -> bool:
        """Then batches are sent by a forecast, and none may be delivered before the real sampler has given it."""
        return self.plan.real.batches_ahead > self.plan.original.batches_ahead

    def start_epoch(self, find_unused: "Callable[[], InOwnWorkers | None]" = lambda: None) -> None:
        """`find_unused` gives an earlier epoch's, whose workers are as new ones would be."""
        if self._workers and self.persists:
            self._finish_what_was_read_ahead()
            if self.plan.cache and self.plan.cache.samples:  # the loop may have written to shared memory
                self.guarded(self.plan.cache.samples.begin_epoch)
            self._draw_seed_for_workers()
            self._workers.next_epoch()
        else:
            self.close()
            self._draw_seed_for_workers()
            if earlier := find_unused():
                self._inherit_workers(earlier)
            else:
                self._start_workers()
        self._start_sampler()
        self._start_sending(0)

    def _inherit_workers(self, earlier: "InOwnWorkers") -> None:
        self._workers, self._queue, self.started_ns = earlier._workers, earlier._queue, earlier.started_ns
        self.baseline, self.surroundings, self._marks = earlier.baseline, earlier.surroundings, earlier._marks
        self.copies, self._unasked = Copies(), set()

    def set_aside_unused(self) -> "InOwnWorkers | None":
        """Hand the workers to a copy, if they have run none of the user's code."""
        if self._sent or self.recipe.worker_init_fn:
            return None
        unused = copy.copy(self)
        self._workers = None
        return unused

    @property
    def is_as_at_its_start(self) -> bool:
        """Whether a worker that was forked now would get all that these did."""
        assert self.baseline is not None
        assert self._workers is not None
        if not all(one.process.is_alive() for one in self._workers.active):
            return False
        has_same_draws = marks(self.baseline.reach.generators) == self._marks
        return has_same_draws and surroundings() == self.surroundings and not self.baseline.changes()

    def take_over(self, earlier: OwnWay) -> None:
        """Go on with its epoch, from the batch that is due."""
        self.indices, self.tickets, self.number = earlier.indices, earlier.tickets, earlier.number
        self.seed, self._epochs, self._has_ended = earlier.seed, earlier._epochs, earlier._has_ended
        self._start_workers()
        self._start_sending(self.number)

    def _start_sending(self, first: int) -> None:
        self._sent = self._asks_until = first
        self._foreseen: dict[int, Ticket] = {}  # sent before the real sampler had given them
        self._forecast: Forecast | None = None
        if self._is_deeper and self.indices.is_harmless:
            self._forecast = self.indices.forecast()

    def _start_workers(self) -> None:
        count, is_forked = self.plan.real.processes, self.method == "fork"
        self.started_ns, self.copies, self._unasked = time.time_ns(), Copies(), set()
        self._queue = Prefetcher(self.state.standby)
        self._workers = Workers(self.method, in_order=self.recipe.in_order or self._is_deeper)
        self._workers.timeout_seconds = self.recipe.timeout_seconds or None
        if not is_forked and self.plan.settings.persistent_workers and not self.persists:
            self._workers.standby = self.state.standby
        if is_forked:
            self.guarded(self._take_baseline)
        with self.state.starting_workers(count):
            self._workers.add([OwnWorker(**self.assignment(worker)) for worker in range(count)])
        if not is_forked:  # pickling moves tensors
            self.guarded(self._take_baseline)

    def _take_baseline(self) -> None:
        self.surroundings = surroundings()
        if "workers" not in self.evidence.limits and self.plan.unchecked != self.plan.settings:
            reach, is_forked = Reach(self.recipe.fetching.roots, self.evidence.recording), self.method == "fork"
            self._marks = marks(reach.generators)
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
            "workers": self.plan.real.processes,
            "instrument": self.plan.instrument,
            "fetching": self.recipe.fetching,
            "user_init": self.recipe.worker_init_fn,
            "cache": self.plan.cache,
            "seed": self.seed,
            "is_forked": self.method == "fork",
            "stands_in_for_trainer": False,
            "is_unforeseen": self.plan.real.processes > self.plan.original.processes,
        }

    def worker_for(self, number: int) -> int:
        return number % self.plan.real.processes

    def order_for(self, number: int) -> Order:
        original, order = self.plan.original, Order(seed=self.seed, cache_terms=self.cache_terms)
        if self.plan.real.processes != original.processes or self.persists != original.persistent_workers:
            # `worker_init_fn` may hold the old count or a constant, so two workers may have the same states.
            return replace(order, turn=(self._epochs, number))
        if self.evidence.is_exact:
            return order
        return replace(order, turn=(self._epochs, number // original.processes))

    def relieve(self) -> int:
        """Return the first batch for stand-ins. Before it, each worker loads one more, and says what it has written."""
        self._asks_until = max(self._sent, self.number)
        if self._unasked:
            self._asks_until += self.plan.real.processes
        return self._asks_until

    def send(self, settings: Settings, last: float = float("inf")) -> None:
        """Have the workers load all that was read ahead, up to that batch."""
        assert self._queue is not None
        self._drop_wrong_forecast()
        ahead = self.plan.real.batches_ahead
        if not settings.load_between_steps:
            self._send_up_to(min(last, self.number + ahead), settings)
        elif not self._queue.coming:
            assert self._workers is not None
            self._send_up_to(min(last, max(0, self.number) + ahead - 1), settings)
            self._workers.wait_until_idle(self.state.counters.mean_load_seconds)
        if self.finisher.works_apart(settings) or settings.collation_queue_size:
            depth = max(settings.collation_queue_size, 1) + 1
            if self.plan.original.pin_memory:
                depth = len(self._queue.coming)
            self._queue.advance(depth, partial(self._finished, settings), may_load=False)

    def _send_up_to(self, last: float, settings: Settings) -> None:
        for number, ticket in self.tickets.items():
            if self._sent <= number <= last:
                self._submit(number, ticket, settings)
        while self._forecast and self._sent <= last:
            if (ticket := self._forecast.ticket(self._sent)) is END:
                self._forecast = None
            else:
                self._foreseen[self._sent] = ticket
                self._submit(self._sent, ticket, settings)

    def _submit(self, number: int, ticket: Ticket, settings: Settings) -> None:
        assert self._workers is not None
        assert self._queue is not None
        settings = replace(settings, cap_native_threads=self.plan.real.cap_native_threads)
        worker = self.worker_for(number)
        order = replace(self.order_for(number), writes=self.copies.take_owed(worker))
        self._unasked.add(worker)
        if number < self._asks_until:
            order = replace(order, asks_for_writes=True)
            self._unasked.remove(worker)
        get = self._workers.submit(number, ticket, order, settings, is_sampled=self.state.wants_samples())
        assert get is not None
        self._queue.coming.append(Coming(get))
        self._sent = number + 1

    def _drop_wrong_forecast(self) -> None:
        """The loop has changed the sampler. From here on it is read at the plain run's pace."""
        for number in sorted(self._foreseen.keys() & self.tickets.keys()):
            if digest(self._foreseen.pop(number)) != digest(self.tickets[number]):
                self._keep_only_before(number)
                return

    def _keep_only_before(self, number: int) -> None:
        assert self._queue is not None
        arrived = [self._pop() for _ in range(len(self._queue.coming))]
        self._queue.coming.extend(Coming.of(loaded) for loaded in arrived if loaded.number < number)
        self._sent, self._forecast, self._foreseen = number, None, {}

    def _finished(self, settings: Settings, loaded: Loaded) -> Loaded:
        try:
            loaded.batch = self.finisher.finish(loaded.batch, settings)
        except Exception as error:
            if self.plan.original.pin_memory or self.plan.device:
                return Loaded(loaded.number, error=error)
        return loaded

    def load(self, settings: Settings, last: float) -> Loaded:
        """Return the batch that is due, and have the workers go on up to the `last`."""
        assert self._queue is not None
        last = max(last, self._asks_until - 1)
        waits_its_turn = settings.uses_torchs_hand_over
        self.send(settings, min(last, self.number + self.plan.real.batches_ahead - waits_its_turn))
        loaded = self._pop()
        self.skip(loaded.number)
        if loaded.finding:
            raise torchs_error(loaded.finding, self.recipe.timeout_seconds)
        if waits_its_turn:
            self.send(settings, last)
        return loaded

    def _finish_what_was_read_ahead(self) -> None:
        """Torch's persistent workers do, and what they draw or write meanwhile stays."""
        assert self._queue is not None
        self._forecast = None
        self.send(replace(self.plan.real, load_between_steps=False))
        while self._queue.coming:
            self._pop()

    def _pop(self) -> Loaded:
        assert self._queue is not None
        loaded = self._queue.pop()
        if loaded.report:
            self.copies.add(self.worker_for(loaded.number), loaded.report.written)
        return loaded

    def close(self) -> None:
        workers, queue, self._workers, self.baseline = self._workers, self._queue, None, None
        if workers and queue:
            with self.state.starting_workers():
                workers.close(partial(queue.close, queue.cancel()))
