"""Handing an epoch's batches to the loop, each when the user's own loader would have it due."""

import os
import time
from collections.abc import Callable
from typing import Any, NoReturn

from autotune.dataset.fetching import Ticket
from autotune.guess.evidence import Evidence
from autotune.guess.own import InTrainer
from autotune.guess.own_workers import InOwnWorkers
from autotune.loading.counters import Loaded, raise_error_of
from autotune.loading.indices import END
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.loading.state import LoaderState
from autotune.tuning.cost import Cost
from autotune.tuning.settings import Settings


class Delivery:
    """Advances the sampler, and finishes and counts each batch. A subclass says where it is loaded."""

    def __init__(
        self, recipe: Recipe, plan: Plan, state: LoaderState, evidence: Evidence, guarded: Callable[..., Any]
    ) -> None:
        self.recipe = recipe
        self.plan = plan
        self.state = state
        self.settings = plan.settings
        self.last_load = Cost()
        self.last_surveying = 0.0  # of those seconds
        self._evidence = evidence
        way = InOwnWorkers if plan.real.processes else InTrainer
        self._own: InTrainer | InOwnWorkers = way(recipe, plan, state, evidence, guarded)
        self._has_ended = False
        self._pid = os.getpid()

    def _load(self, ticket: Ticket) -> Loaded:
        raise NotImplementedError

    def _stop_working_ahead(self) -> None:
        raise NotImplementedError

    def take(self) -> Any:
        began = time.perf_counter()
        try:
            return self._take()
        finally:
            self.state.counters.wait_seconds += time.perf_counter() - began

    @property
    def may_go_unmeasured(self) -> bool:
        return self.settings == self.plan.original == Settings() and not (self.plan.device or self._has_ended)

    def take_unmeasured(self) -> Any:
        """Return the batch that `take` would, but leave it out of the counters."""
        assert isinstance(self._own, InTrainer)
        if self._has_ended or (loaded := self._own.load_next_untimed()) is None:
            self._end()
        self._evidence.batches += 1
        self.state.drawn_from |= loaded.drew
        if loaded.error is not None:
            raise_error_of(loaded)
        return loaded.batch

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._stop_working_ahead()
            self._own.close()

    def _take(self) -> Any:
        if self._has_ended or (ticket := self._own.advance()) is END:
            self._end()
        self._own.finisher.count_step()
        loaded = self._load(ticket)
        if loaded.error is None and loaded.report is None and isinstance(self._own, InTrainer):
            self._own.finish(loaded, self.settings)
        self._own.skip(loaded.number)
        self._count(loaded)
        if loaded.error is not None:
            raise_error_of(loaded)
        self._own.finisher.hand_to_trainer(loaded.batch, self.settings)
        return loaded.batch

    def _count(self, loaded: Loaded) -> None:
        self._evidence.batches += 1
        self._evidence.slowest_load_seconds = max(self._evidence.slowest_load_seconds, loaded.seconds)
        self.state.count(loaded, self.settings)
        self.last_load = loaded.cost
        self.last_surveying = loaded.survey.own_seconds if loaded.survey else 0

    def _end(self) -> NoReturn:
        self._has_ended = True
        self._stop_working_ahead()
        if not (isinstance(self._own, InOwnWorkers) and self._own.persists):
            self.close()
        raise StopIteration
