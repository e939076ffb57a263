"""Epochs of batches: one stream of indices, loaded by stages that can change between batches."""

import os
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import torch

from autotune.dataset.contents import state_signature
from autotune.loading.pinning import HeadroomGate
from autotune.loading.plan import Plan
from autotune.loading.processes import draw_seed
from autotune.loading.recipe import Recipe, Ticket
from autotune.loading.source import Source
from autotune.loading.stages import build_source
from autotune.loading.thread_pool import SpareCrew


class Feed:
    """Uses the sampler and the seed generator exactly as the user's own settings would, whatever the plan's are."""

    def __init__(
        self, recipe: Recipe, plan: Plan, gate: HeadroomGate | None = None, spare: SpareCrew | None = None
    ) -> None:
        self.recipe = recipe
        self.plan = plan
        self._gate = gate
        self._spare = spare or SpareCrew()
        self._pid = os.getpid()
        self._source: Source | None = None
        self._begun = False
        self._ended = False
        self._sampled: Iterator[Ticket] = iter(())
        self._undelivered: deque[Ticket] = deque()
        self._unclaimed: deque[Ticket] = deque()
        self._seeder = torch.Generator()
        self._reseed = True
        self._dataset_state: object = None

    def start_epoch(self, *, first: bool) -> None:
        self._sampled = iter(self.recipe.tickets)
        # Torch's persistent workers skip this draw after the first epoch, which shifts the shuffle.
        self._reseed = first or not self.plan.original.persistent_workers
        if self._reseed:
            self._seeder = (self.recipe.generator or torch.default_generator).clone_state()
            draw_seed(self.recipe.generator)
            if self.plan.original.num_workers:
                self._sampled = iter(self.recipe.tickets)  # with workers, torch asks twice
        else:
            draw_seed(self._seeder)  # workers that restart must not repeat the last epoch's augmentation
        self._undelivered.clear()
        self._begun = self._ended = False
        if not self.plan.settings.persistent_workers:
            self.close()

    def switch(self, plan: Plan) -> None:
        """Go on under other settings. Undelivered batches are loaded again; a stream starts over."""
        self.close()
        self.plan, self._spare = plan, SpareCrew()

    def begin(self) -> Source:
        """Start loading, if that has not begun."""
        if self._begun and self._source is not None:
            return self._source
        if self._workers_are_stale():
            self.close()
        fresh = self._source is None
        source = self._source = self._source or build_source(self.recipe, self.plan, self._gate, self._spare)
        self._unclaimed = deque(self._undelivered)
        self._top_up(source)
        source.begin(self._unclaimed, self._seeder if fresh or self._reseed else None)
        self._begun = True
        return source

    def take(self) -> Any:
        if self._ended:
            raise StopIteration
        source = self.begin()
        self._top_up(source)
        if self._gate:
            self._gate.count_step()
        try:
            return source.take()
        except StopIteration:
            self._ended = True
            if not self.plan.settings.persistent_workers:
                self.close()
            raise
        finally:
            if self._undelivered:
                self._undelivered.popleft()

    def postpone(self, batches: int) -> None:
        """Move the epoch's next batches to its end."""
        later = list(islice(self._sampled, batches))
        self._sampled = chain(self._sampled, later)

    def skip(self) -> None:
        """Pass over one batch without loading it."""
        self.close()
        if self._undelivered:
            self._undelivered.popleft()
        else:
            next(self._sampled)

    def close(self) -> None:
        source, self._source = self._source, None
        if source is not None and os.getpid() == self._pid:
            source.close()

    def _top_up(self, source: Source) -> None:
        for ticket in islice(self._sampled, max(0, source.lookahead + 1 - len(self._undelivered))):
            self._undelivered.append(ticket)
            self._unclaimed.append(ticket)

    def _workers_are_stale(self) -> bool:
        """Whether the dataset changed in a way that the user's own settings would have delivered."""
        settings = self.plan.settings
        if not (settings.processes and settings.persistent_workers) or self.plan.original.persistent_workers:
            return False
        before, self._dataset_state = self._dataset_state, state_signature(self.recipe.fetching)
        return before != self._dataset_state
