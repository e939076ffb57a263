"""Which of an epoch's batches are loaded a second time, the user's own way, and when they are compared."""

import time
from collections.abc import Callable

from autotune.dataset.fetching import Ticket
from autotune.loading.audit import Audit
from autotune.loading.counters import Loaded
from autotune.loading.sources import Sources
from autotune.model.settings import Settings


class Audited:
    def __init__(self, audit: Audit, sources: Sources, own_processes: int) -> None:
        self._audit = audit
        self._sources = sources
        self._own_processes = own_processes
        self.waiting: dict[int, Callable[[], Loaded]] = {}  # by the batch's number

    def settings_for(self, settings: Settings, number: int) -> Settings | None:
        """What to load this batch under, if it is to be compared."""
        audit, own = self._audit, self._own_processes
        is_own_count = own and settings.processes == own
        if not settings.batches_ahead or (is_own_count and not settings.cap_native_threads):
            return None
        if not self._sources.can_load_own_way:
            return None
        if settings.cap_native_threads and audit.owes_exact_check and not is_own_count:
            settings = settings.updated(cap_native_threads=False)
        is_same_worker = own and settings.processes and number % own == number % settings.processes
        way = f"{settings.family}{', same id' if is_same_worker else ''}{', capped' * settings.cap_native_threads}"
        # A generator or counter that was copied from the trainer gives the first batch right.
        return settings if audit.wants(way, at_once=1 if own else 2) else None

    def begin(self, number: int, ticket: Ticket) -> None:
        began = time.perf_counter()
        if self._audit.is_unchanged():
            self.waiting[number] = self._sources.own_way(number, ticket)
        self._audit.spend(time.perf_counter() - began)

    def pop(self, expected: int | None, after_comparing: Callable[[], None]) -> Loaded:
        """The next batch, with a finding if it differs. `expected` is its number, where batches come in order."""
        audit, sources, began = self._audit, self._sources, time.perf_counter()
        # The trainer would only wait for this batch, so it may as well load it meanwhile.
        own = self.waiting[expected]() if expected in self.waiting else None
        spent = time.perf_counter() - began
        loaded = sources.queue.pop()
        if own_way := self.waiting.pop(loaded.number, None):
            began, has_own_workers = time.perf_counter(), self._own_processes > 0
            # The user's own workers may keep a state, which a new one lacks.
            if sources.has_strayed or not (has_own_workers and (audit.wrote or loaded.wrote)):
                loaded.finding = loaded.finding or audit.compare(
                    loaded, own or own_way(), own_way, may_vary=has_own_workers
                )
            sources.dismiss_witness(loaded.number)
            after_comparing()
            audit.spend(spent + time.perf_counter() - began)
        return loaded
