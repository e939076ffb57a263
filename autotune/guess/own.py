"""Loading as the user set it up. It is the truth, and never a guess."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from autotune.cache.caches import CachedFetch, through_cache
from autotune.cache.parts import Terms
from autotune.dataset.fetching import Fetch, Ticket
from autotune.dataset.gathering import Gatherer
from autotune.dataset.generators import global_generators
from autotune.guess.draws import TrainerDraws
from autotune.guess.evidence import Evidence
from autotune.guess.probation import Observation
from autotune.guess.report import Order
from autotune.guess.state.code import seedings_in
from autotune.guess.state.reach import Reach
from autotune.loading.counters import Loaded, load, load_alone, load_untimed
from autotune.loading.finishing import Finisher
from autotune.loading.indices import END, Indices, copy_of
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.loading.seeding import EpochSeed, draw_seed
from autotune.loading.state import LoaderState
from autotune.tuning.settings import Settings


class OwnWay:
    """What the two ways have in common: they use the sampler and the seed generator exactly as the plain run does.

    `guarded` calls what must not raise, and ends the tuning if it does.
    """

    indices: Indices
    seed: EpochSeed

    def __init__(
        self, recipe: Recipe, plan: Plan, state: LoaderState, evidence: Evidence, guarded: Callable[..., Any]
    ) -> None:
        self.recipe = recipe
        self.plan = plan
        self.state = state
        self.evidence = evidence
        self.guarded = guarded
        self.finisher = Finisher(plan)
        self.method = recipe.start_method(plan.start_method)
        self.number = -1  # of the batch that is due
        self.tickets: dict[int, Ticket] = {}  # those that torch would have sent to workers by now
        self._epochs = -1  # that the user's workers would have lived through

    @property
    def cache_terms(self) -> Terms | None:
        cache = self.plan.cache
        if cache is None or cache.terms.is_asked_for:
            return None
        return cache.terms

    def _draw_seed_for_workers(self) -> None:
        """Torch's persistent workers skip this after the first epoch, which shifts the shuffle."""
        if self._epochs >= 0 and self.plan.original.persistent_workers:
            self._epochs += 1
            return
        iter(self.recipe.tickets)  # torch asks twice
        self.seed, self._epochs = EpochSeed(draw_seed(self.recipe.generator)), 0

    def _start_sampler(self) -> None:
        self.indices = Indices(self.recipe.tickets, self.state.lines)
        self.number, self.tickets, self._has_ended = -1, {}, False
        self._read_ahead(self.plan.original.batches_ahead)

    def _read_ahead(self, count: int) -> None:
        while self.indices.position < count and not self._has_ended:
            if (ticket := self.indices.next()) is END:
                self._has_ended = True
            else:
                self.tickets[self.indices.position - 1] = copy_of(ticket)

    def advance(self) -> Ticket:
        """Return the ticket of the next batch, or END."""
        self._read_ahead(self.number + 2 + self.plan.original.batches_ahead)
        if not self.tickets:
            return END
        self.number += 1
        return self.tickets.get(self.number)

    def skip(self, number: int) -> None:
        """That batch has been delivered."""
        self.tickets.pop(number, None)

    def close(self) -> None:
        pass


class InTrainer(OwnWay):
    """For a loader without workers: each batch is loaded when it is asked for, by the thread that asks."""

    def start_epoch(self) -> None:
        if self.plan.original.processes:  # a profile has taken them away
            self._draw_seed_for_workers()
            self._start_sampler()
        else:
            self._start_sampler()
            draw_seed(self.recipe.generator)
        self.fetch: Fetch = self.plan.instrument(through_cache(self.recipe.fetching, self.plan.cache))
        self._gatherer = Gatherer(self.fetch.plain if isinstance(self.fetch, CachedFetch) else self.fetch)
        self.draws = TrainerDraws(global_generators())
        self._reach: Reach | None = None
        self.last_observation: Observation | None = None

    @property
    def _quick_fetch(self) -> Fetch:
        """Not for loads that are observed, or guessed in a thread."""
        if (cache := self.plan.cache) and (cache.terms.store or cache.terms.is_timed):
            return self.fetch
        return self._gatherer.fetch

    def advance(self) -> Ticket:
        # Seeding the global generators from another thread would disturb the one that trains.
        self.evidence.is_exact |= threading.current_thread() is not threading.main_thread()
        if self.plan.original.processes:
            ticket = super().advance()
        elif (ticket := self.indices.next()) is not END:
            self.number += 1
        if ticket is END:
            return END
        if self.number == 0 and (self.evidence.has_own_generators or self.evidence.is_on_probation):
            self.guarded(self._find_generators)
        self.seeds = self.guarded(self.draws.begin, self.number, self._seeded_generators()) or {}
        return ticket

    def _find_generators(self) -> None:
        reach = Reach(self.recipe.fetching.roots, self.evidence.recording)
        self.evidence.has_own_generators |= bool(reach.generators)
        self.evidence.can_seed |= any(map(seedings_in, reach.codes.values()))
        self.draws.generators = global_generators() + reach.generators
        self._reach = reach if self.evidence.batches == self.number == 0 else None  # spares the first batches a walk

    def _seeded_generators(self) -> set[str]:
        if self.evidence.is_exact or (self.evidence.is_on_probation and self.evidence.can_seed):
            return set()
        if self.evidence.is_on_probation:
            return {one.name for one in self.draws.generators}
        return self.state.drawn_from

    def order_for(self, number: int) -> Order:
        return Order(seeds=self.draws.expected(number), cache_terms=self.cache_terms)

    def load(self, ticket: Ticket, *, is_observed: bool = False, is_recorded: bool = True) -> Loaded:
        if is_observed and (observation := self.guarded(self._observe, is_recorded)):
            return self._load_observed(ticket, observation)
        is_sampled = self.state.wants_samples()
        plain = partial(load_alone, self.state.counters, self._quick_fetch, self.number, ticket, is_sampled)
        return self._seeded(plain)

    def _seeded(self, plain: Callable[[], Loaded]) -> Loaded:
        """Load once, whether or not the seeding before and after it fails."""
        done: list[Loaded] = []

        def load_once() -> Loaded:
            if not done:
                done.append(plain())
            return done[0]

        self.guarded(self.draws.load, load_once)
        load_once()
        return done.pop()  # an error's traceback holds this list, and a cycle would keep workers alive

    def _observe(self, is_recorded: bool) -> Observation:
        evidence = self.evidence
        reach, self._reach = self._reach or Reach(self.recipe.fetching.roots, evidence.recording), None
        is_recorded &= not (evidence.is_on_probation and evidence.is_slow_to_record)
        return Observation(reach, evidence, is_recorded)

    def _load_observed(self, ticket: Ticket, observation: Observation) -> Loaded:
        loaded = self._seeded(partial(load, partial(observation.of, self.fetch), self.number, ticket))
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
        if (batch := self._gatherer.gathered(ticket)) is not None:
            return Loaded(self.number, batch)
        self.guarded(self.draws.begin, self.number, self._seeded_generators())
        return self._seeded(partial(load_untimed, self._quick_fetch, self.number, ticket))

    def finish(self, loaded: Loaded, settings: Settings) -> None:
        """Pinning that we add pays only ahead of the step."""
        is_pinned = settings.pin_memory and self.plan.real.pin_memory
        loaded.batch = self.finisher.finish(loaded.batch, Settings(pin_memory=is_pinned, stock=self.plan.real.stock))
