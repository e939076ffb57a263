"""Epochs of batches under fixed settings, with no batch checked."""

import contextlib
import math
import os
import time
from functools import partial
from typing import Any, NoReturn

from autotune.dataset.changes import Snapshot
from autotune.findings.finding import Finding
from autotune.handover.packing import copied, points_into
from autotune.loading.counters import Loaded, last_line_of, raise_error_of
from autotune.loading.finishing import Finisher
from autotune.loading.indices import END, Indices
from autotune.loading.plan import Plan
from autotune.loading.processes import torchs_error
from autotune.loading.recipe import Recipe
from autotune.loading.seeding import draw_seed, mixed
from autotune.loading.sources import Sources
from autotune.loading.state import LoaderState
from autotune.tuning.cost import Cost
from autotune.tuning.settings import Settings

# For comparing the large parts of a dataset, at the start and then as a share of the time between batches.
_SNAPSHOT_SECONDS, _SNAPSHOT_SHARE = 0.01, 0.005


class _Setback(Exception):
    """The plan's settings cannot deliver this batch."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


class Feed:
    """Loads as torch's own loader would under the plan's settings. It is for streams, and for trials of stock torch.

    A stream cannot be entered midway, so only until its first batch can this go back to the user's own settings.
    """

    def __init__(self, recipe: Recipe, plan: Plan, state: LoaderState | None = None) -> None:
        self.recipe = recipe
        self.plan = plan
        self.state = state or LoaderState()
        self.settings = plan.settings
        self.last_load = Cost()
        self._pid = os.getpid()
        self._sources = Sources(recipe, plan, self.state)
        self._finisher = Finisher(plan)
        self._base_seed: int | None = None
        self._snapshot: Snapshot | None = None
        self._are_copies_stale = False

    def start_epoch(self) -> None:
        original = self.plan.original
        self._indices = Indices(self.recipe.tickets, self.state.lines)
        # Torch's persistent workers skip this draw after the first epoch.
        if self._base_seed is None or not original.persistent_workers:
            self._base_seed = draw_seed(self.recipe.generator)
            if original.num_workers:
                self._indices = Indices(self.recipe.tickets, self.state.lines)  # with workers, torch asks twice
        else:
            self._base_seed = mixed(self._base_seed)
        if self._snapshot and self._snapshot.writes(math.inf):
            self._are_copies_stale = True
        if self._keeps_its_workers:
            self._sources.drain()
        else:
            self.close()
        self._sources.start_epoch(self._base_seed)
        self._has_ended = False
        self._left_at = time.perf_counter()

    @property
    def _keeps_its_workers(self) -> bool:
        """Whether they go on into the next epoch. Like the trainer, they then keep a stream's count of passes."""
        original = self.plan.original
        stands_in_for_trainer = not original.processes and not self._are_copies_stale
        return self.settings.persistent_workers and (original.persistent_workers or stands_in_for_trainer)

    def begin(self) -> None:
        """Start loading before the first batch is asked for."""
        began = time.perf_counter()
        try:
            self._advance(0)
        except _Setback as setback:
            self._go_back(setback.finding)
        if self.recipe.fetching.is_stream and not self.settings.processes:
            self._sources.fetch_here()
        self.state.counters.wait_seconds += time.perf_counter() - began

    def take(self) -> Any:
        began = time.perf_counter()
        try:
            return self._take(began - self._left_at)
        finally:
            self._left_at = time.perf_counter()
            self.state.counters.wait_seconds += self._left_at - began

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._sources.close()
            self._snapshot, self._are_copies_stale = None, False

    def _take(self, seconds_away: float) -> Any:
        if self._has_ended:
            raise StopIteration
        if self.settings.family != "queue":
            self._sources.queue.dismiss_loading_threads()
        self._finisher.count_step()
        if self._snapshot and (writes := self._snapshot.writes(_SNAPSHOT_SHARE * seconds_away)):
            self._are_copies_stale = True
            self.state.on_doubt(Finding("dataset_changed", path=writes[0].path))
        try:
            loaded = self._next()
        except _Setback as setback:
            self._go_back(setback.finding)
            loaded = self._next()
        self._sources.note_delivery(loaded.drew)
        self.state.count(loaded, self.settings)
        self.last_load = loaded.cost
        if loaded.error is not None:
            raise_error_of(loaded)
        if self._has_yet_to_see_a_batch:
            self._copy_if_it_points_back(loaded)
            self._advance(0)
        self._finisher.hand_to_trainer(loaded.batch, self.settings)
        return loaded.batch

    @property
    def _has_yet_to_see_a_batch(self) -> bool:
        return self.state.batches_point_back is None and self.settings.family == "queue"

    def _copy_if_it_points_back(self, loaded: Loaded) -> None:
        """The queue's next batch would overwrite it."""
        self.state.batches_point_back = False
        if points_into(loaded.batch, self.recipe.fetching):
            with contextlib.suppress(Exception):  # whatever its own pickling raises
                loaded.batch, self.state.batches_point_back = copied(loaded.batch), True

    @property
    def _may_go_back(self) -> bool:
        return self.settings != self.plan.original and not self._sources.delivered

    def _next(self) -> Loaded:
        loaded = self._pop()
        while self.recipe.fetching.is_stream and _is_the_end(loaded):
            if not self.settings.processes:
                self._end()
            loaded = self._pop()
        if self._may_go_back and (finding := self._against_first_batch(loaded)):
            raise _Setback(finding)
        if loaded.finding:
            self._has_ended = True
            self.close()
            raise torchs_error(loaded.finding, self.recipe.timeout_seconds)
        if loaded.wrote:  # it may only be a memo of what was read
            self.state.on_doubt(Finding("loading_writes", path=loaded.wrote))
        return loaded

    def _pop(self) -> Loaded:
        is_torchs_way = self.settings.uses_torchs_hand_over
        self._advance(int(not is_torchs_way))
        queue = self._sources.queue
        if not queue.coming:
            self._end()
        is_loaded_here = queue.coming[0].loads_here and not queue.coming[0].future
        loaded = queue.pop()
        if is_torchs_way and not loaded.finding:
            self._advance(0)
        if is_loaded_here and self.settings.pin_memory and loaded.error is None:
            return self._finished(self.settings, loaded)
        return loaded

    def _against_first_batch(self, loaded: Loaded) -> Finding | None:
        if loaded.wrote:
            return Finding("loading_writes", path=loaded.wrote)
        if loaded.error is not None:
            return Finding("fails_elsewhere", error=last_line_of(loaded.error))
        return loaded.finding

    def _advance(self, taking: int) -> None:
        """Have as many batches on their way as the settings allow, besides the one being taken."""
        settings, sources = self.settings, self._sources
        is_finished_apart = self._finisher.works_apart(settings)
        ahead = settings.batches_ahead + (is_finished_apart and not settings.collation_queue_size)
        if self._has_yet_to_see_a_batch:
            ahead = 0
        # Workers start before the sampler shuffles, or they would hold on to its list of indices.
        is_starting = settings.processes > 0 and not sources.processes
        if is_starting:
            self._start_workers()
        while len(sources.queue.coming) < ahead + taking and (ticket := self._indices.next()) is not END:
            if not sources.submit(settings, ticket):
                break
        has_other_count = settings.processes != self.plan.original.processes
        if is_starting and has_other_count and (finding := sources.copied_generator()):
            raise _Setback(finding)
        if settings.collation_queue_size or is_finished_apart:
            depth = max(1, settings.collation_queue_size)
            if settings.stock and settings.processes:
                depth = ahead
            finish = partial(self._finished, settings)
            sources.queue.advance(depth + taking, finish, may_load=settings.collation_queue_size > 0)

    def _start_workers(self) -> None:
        if not self.plan.original.processes:  # the user's own loader would have seen the loop's changes
            self._snapshot = Snapshot(self.recipe.fetching.roots, _SNAPSHOT_SECONDS)
        if finding := self._sources.start_workers(self.settings):
            raise _Setback(finding)

    def _finished(self, settings: Settings, loaded: Loaded) -> Loaded:
        try:
            if self.state.batches_point_back and settings.family == "queue":
                loaded.batch = copied(loaded.batch)
            loaded.batch = self._finisher.finish(loaded.batch, settings)
        except Exception as error:
            return Loaded(loaded.number, error=error)
        return loaded

    def _go_back(self, finding: Finding) -> None:
        self.close()
        self.settings = self.plan.original
        self.state.on_setback(finding)

    def _end(self) -> NoReturn:
        self._has_ended = True
        if not self._keeps_its_workers:
            self.close()
        raise StopIteration


def _is_the_end(loaded: Loaded) -> bool:
    """Whether a stream has ended in the process that was to load this batch."""
    return StopIteration in (type(loaded.error), getattr(loaded.error, "exc_type", None))
