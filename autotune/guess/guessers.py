"""The workers or threads that guess, from their start until a guess is wrong or the epoch ends."""

import functools
import math
import os
import time
import weakref
from dataclasses import replace
from functools import partial
from typing import Any

from autotune import seccomp
from autotune.dataset.fetching import Ticket
from autotune.findings.finding import Finding
from autotune.guess.misses import LEAST_USEFUL_BATCHES, Miss
from autotune.guess.own import InTrainer
from autotune.guess.own_workers import InOwnWorkers
from autotune.guess.report import Order
from autotune.guess.sandbox import importing, isolation
from autotune.guess.sandbox.monitor import Address, Monitor
from autotune.guess.state.baseline import Baseline
from autotune.guess.thread import ThreadGuesser
from autotune.guess.worker import Guesser
from autotune.loading.counters import Loaded
from autotune.loading.indices import END, Forecast
from autotune.loading.prefetcher import Coming, Prefetcher
from autotune.loading.processes import Standby, Workers
from autotune.loading.seeding import EpochSeed
from autotune.loading.thread_pool import ThreadPool
from autotune.probe.share import usable_cores
from autotune.tuning.limits import MOST_WORKERS_ON_FEW_CORES
from autotune.tuning.settings import Settings

# A monitor answers some 15,000 calls a second.
_WORKERS_A_MONITOR = 8
_LEAST_COMPUTING_SHARE = 0.25
# Two show what one cannot: that a batch needs what another worker has written.
_CAUTIOUS_WORKERS = 2
# A worker that we added is hung after this long, or after so many times the slowest batch so far.
_LEAST_PATIENCE_SECONDS, _PATIENCE_RATIO, _IMPORT_PATIENCE_SECONDS = 5.0, 20, 90.0


class GuessersStandby(Standby):
    """Apart from the others, since a process that has guessed can never write to a file again."""

    _current: "weakref.ref[Standby] | None" = None
    process_name = importing.GuardedName("autotune")


def start_method_for_guessers(own: InTrainer | InOwnWorkers) -> str:
    """A fork server that we started would import the script where nothing guards it."""
    if own.method != "forkserver":
        return own.method
    from multiprocessing import forkserver

    return own.method if forkserver._forkserver._forkserver_pid else "spawn"  # type: ignore[attr-defined]


class Guessers:
    """Keeps guesses on their way, in the order of their batches."""

    def __init__(self, own: InTrainer | InOwnWorkers, baseline: Baseline, first: int, standby: Standby) -> None:
        self.baseline = baseline
        self.first = self._next = first
        self.most_workers = 0
        self._own = own
        self._standby = standby
        self._queue = Prefetcher(standby)
        self._forecast = own.indices.forecast()
        self._workers: Workers | None = None
        self._threads: tuple[int, ThreadPool] | None = None
        self._has_ended = self._is_rehearsal = False
        self._most_ahead = math.inf
        self._busy_until = 0.0  # about when the workers will have loaded all that they were asked for
        _all_guessers.add(self)

    def top_up(self, settings: Settings, ticket: Ticket) -> None:
        """`ticket` is that of the batch which is due."""
        own = self._own
        settings = self._cautious(settings)
        self._start_workers(settings.processes)
        if not settings.load_between_steps:
            self._submit_up_to(own.number + min(settings.batches_ahead, self._most_ahead), settings, ticket)
        elif self._next <= own.number:
            assert self._workers is not None
            self._submit_up_to(own.number + settings.round_batches - 1, settings, ticket)
            self._workers.wait_until_idle(own.state.counters.mean_load_seconds)
        if own.finisher.works_apart(settings) or settings.collation_queue_size:
            depth = max(1, settings.collation_queue_size) + 1
            self._queue.advance(depth, partial(self._finished, settings), may_load=True)

    def _submit_up_to(self, last: float, settings: Settings, due: Ticket) -> None:
        while self._next <= last and not self._has_ended:
            self._submit(settings, self._next, due)
            self._next += 1

    def _cautious(self, settings: Settings) -> Settings:
        """After a start that ended early, the next has few workers until it has lasted longer."""
        own = self._own
        is_in_doubt = own.evidence.strikes > 0 and own.number - self.first < LEAST_USEFUL_BATCHES
        few = own.plan.real.processes or _CAUTIOUS_WORKERS
        if is_in_doubt and settings.processes > few >= self.most_workers:
            return settings.updated(num_workers=few)
        return settings

    def rehearse(self, settings: Settings, ticket: Ticket, *, is_recorded: bool) -> None:
        """Have one worker load the first batch, the same again, and once more if it has written anything."""
        self._is_rehearsal = True
        own_count = max(1, self._own.plan.real.processes)
        self._start_workers(1, first_id=self.first % own_count)
        order = self._own.order_for(self.first)
        self._send(settings, self.first, ticket, replace(order, is_recorded=is_recorded))
        self._send(settings, self.first, ticket, replace(order, is_repeat=True))
        self._send(settings, self.first, ticket, replace(order, undoes_writes=True))

    def pop(self) -> Loaded:
        """Return the next guess. Past what the forecast knew, it has no report."""
        if not self._queue.coming:
            return Loaded(self._own.number)
        loaded = self._queue.pop()
        if workers := self._workers:
            workers.waits_for_storage = loaded.cpu_seconds < _LEAST_COMPUTING_SHARE * loaded.seconds
            self._busy_until = time.perf_counter() + loaded.seconds * len(self._queue.coming) / len(workers.active)
            self._most_ahead += 1
            if workers.waits_for_storage or self._most_ahead >= len(workers.active):
                self._most_ahead = math.inf
        return loaded

    def _submit(self, settings: Settings, number: int, due: Ticket) -> None:
        own = self._own
        order, ticket = own.order_for(number), None
        if number in own.tickets:
            ticket = own.tickets[number]
        elif number == own.number:
            ticket = due
        elif own.indices.is_harmless:
            ticket = self._forecast.ticket(number)
        else:
            order = replace(order, has_ticket=False)
        if ticket is END:
            self._has_ended = True
        elif settings.processes:
            self._send(settings, number, ticket, order)
        else:
            self._submit_to_a_thread(settings, number, ticket)

    def _send(self, settings: Settings, number: int, ticket: Ticket, order: Order) -> None:
        assert self._workers is not None
        self._workers.timeout_seconds = self._patience_seconds()
        is_sampled = number > self.first and self._own.state.wants_samples()  # its thread would hide a deadlock
        get = self._workers.submit(number, ticket, order, replace(settings, stock=False), is_sampled=is_sampled)
        assert get is not None
        self._queue.coming.append(Coming(get))

    def _patience_seconds(self) -> float:
        seconds = max(_LEAST_PATIENCE_SECONDS, _PATIENCE_RATIO * self._own.evidence.slowest_load_seconds)
        if self._own.method == "fork":
            return seconds
        return seconds + _IMPORT_PATIENCE_SECONDS

    def _submit_to_a_thread(self, settings: Settings, number: int, ticket: Ticket) -> None:
        guess = partial(self._in_thread.load, number, ticket, self._own.state.wants_samples(), settings.pin_memory)
        if not settings.threads:
            self._queue.coming.append(Coming(guess, loads_here=True))
            return
        if self._threads is None or self._threads[0] != settings.threads:
            if self._threads:
                self._threads[1].close()
            self._threads = settings.threads, ThreadPool(settings.threads, "worker", torch_threads=1)
        job = self._threads[1].submit(guess)
        self._queue.coming.append(Coming(job.result, job=job))

    @functools.cached_property
    def _in_thread(self) -> ThreadGuesser:
        own = self._own
        assert isinstance(own, InTrainer)
        return ThreadGuesser(own.fetch, self.baseline, own.evidence.harmless, own.evidence.rules, _monitor_for(0))

    def _finished(self, settings: Settings, loaded: Loaded) -> Loaded:
        if loaded.report is None or loaded.report.ticket is None:
            return loaded
        if not (loaded.report.may_be_pinned or self._own.plan.original.pin_memory):
            settings = settings.updated(pin_memory=False)
        try:
            loaded.batch = self._own.finisher.finish(loaded.batch, settings)
        except Exception as error:
            loaded.finding = Finding("batch_not_finished", error=f"{type(error).__name__}: {error}")
        return loaded

    def _start_workers(self, count: int, first_id: int = 0) -> None:
        """Or retire some, which deliver first."""
        if count and self._workers is None:
            method = start_method_for_guessers(self._own)
            self._workers = Workers(method, in_order=True, minds_deadlocks=True)
            self._workers.standby = None if method == "fork" else self._standby
        if (workers := self._workers) is None:
            return
        workers.tidy()
        if (present := len(workers.active)) == count:
            return
        if count > present:
            self._mind_the_jobs_limit(count)
        self.most_workers = max(self.most_workers, count)
        with self._own.state.starting_workers(max(0, count - present)):
            workers.keep_only(count)
            monitors = {lane: _monitor_for(lane) for lane in range(present, count)}
            for lane, monitor in monitors.items():
                self._add(workers, self._assignment(first_id + lane, monitor))

    def _mind_the_jobs_limit(self, count: int) -> None:
        """A tuner counts its workers once, but may have many iterators open."""
        others = sum(len(one._workers.active) for one in _all_guessers if one._workers and one is not self)
        if others and others + count > max(MOST_WORKERS_ON_FEW_CORES, 2 * usable_cores()):
            raise Miss(Finding("no_room_for_workers"), is_final=True)

    def _add(self, workers: Workers, assignment: Guesser) -> None:
        try:
            workers.add([assignment])
        except Exception as error:  # whatever the dataset's own pickling raises
            raise Miss(Finding("workers_cannot_start", error=f"{type(error).__name__}: {error}")) from None

    def _assignment(self, lane: int, monitor: Address | None) -> Guesser:
        own, evidence = self._own, self._own.evidence
        is_forked = own.method == "fork"
        forecast: Forecast | None = None if own.indices.is_harmless else own.indices.forecast(is_forked=is_forked)
        return Guesser(
            **self._identity(lane),
            rules=evidence.rules,
            monitor=monitor,
            forecast=forecast,
            local=evidence.local | set(evidence.first_uses),
            assigned=evidence.assigned,
            needs_a_new_thread=evidence.needs_a_new_thread,
            is_exact=evidence.is_exact,
            may_use_weights=evidence.uses_weights,
            baseline=self.baseline,
            first_uses=evidence.first_uses,
            recording=evidence.recording,
            is_rehearsal=self._is_rehearsal,
            rehearsed_places=evidence.rehearsed_places,
            inherited=isolation.open_descriptors() if is_forked else {},
        )

    def _identity(self, lane: int) -> dict[str, Any]:
        own = self._own
        if isinstance(own, InOwnWorkers):
            return own.assignment(lane % own.plan.real.processes) | {"own_started_ns": own.started_ns}
        return {
            "worker": lane,
            "workers": 0,
            "fetching": own.recipe.fetching,
            "user_init": None,
            "instrument": own.plan.instrument,
            "cache": own.plan.cache,
            "seed": EpochSeed(0),
            "is_forked": own.method == "fork",
            "stands_in_for_trainer": True,
        }

    def take_over(self, earlier: "Guessers") -> None:
        """Go on with an earlier epoch's workers. If all began at once, they would take the first batch's core."""
        workers, earlier._workers = earlier._workers, None
        assert workers is not None
        earlier.close()
        if len(workers.active) > usable_cores() and not workers.waits_for_storage:
            self._most_ahead = math.ceil(usable_cores()) - 1
        self._workers, self.most_workers = workers, len(workers.active)
        workers.next_epoch()

    @property
    def may_stay(self) -> bool:
        """Whether there are workers for a later epoch. A lone one must have seen every batch."""
        return self._workers is not None and (len(self._workers.active) > 1 or self.most_workers == 1)

    def drop_leftovers(self) -> bool:
        """Discard the guesses that a `break` left undelivered. Return whether the workers are as fit as new ones."""
        assert self._workers is not None
        workers, counters = self._workers.active, self._own.state.counters
        restart_seconds = len(workers) * counters.start_seconds / max(1, counters.worker_starts)
        if self._busy_until - time.perf_counter() > restart_seconds:
            return False
        while self._queue.coming:
            guess = self._queue.pop()
            if guess.finding or guess.error or guess.report.has_changed_the_worker:
                return False
        return all(one.process.is_alive() for one in workers)

    def close(self) -> None:
        running = self._queue.cancel()
        if self._workers:
            with self._own.state.starting_workers():
                # A monitor removes the temporary files of a worker that is killed.
                self._workers.close(partial(self._queue.close, running), kills=_can_monitor())
        else:
            self._queue.close(running)
        if self._threads:
            self._threads[1].close()


_all_guessers: "weakref.WeakSet[Guessers]" = weakref.WeakSet()
_can_monitor = functools.cache(seccomp.is_available)
_monitors: dict[tuple[int, int], Monitor] = {}  # by the process that started each


def _monitor_for(lane: int) -> Address | None:
    if not _can_monitor():
        return None
    key = os.getpid(), lane // _WORKERS_A_MONITOR
    if key not in _monitors or not _monitors[key].is_alive:
        _monitors[key] = Monitor()
    return _monitors[key].address
