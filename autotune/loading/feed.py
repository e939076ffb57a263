"""Epochs of batches: one stream of tickets, loaded under settings that can change between any two batches."""

import os
import time
from collections import deque
from functools import cached_property, partial
from typing import Any, NoReturn

from torch._utils import ExceptionWrapper
from torch.utils.data._utils.pin_memory import pin_memory as pin_as_torch_does

from autotune.dataset.changes import Snapshot
from autotune.dataset.fetching import Ticket
from autotune.loading import pinning
from autotune.loading.counters import Loaded
from autotune.loading.device import DeviceCopier
from autotune.loading.packing import copied, points_into
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.loading.seeding import draw_seed, mixed
from autotune.loading.sources import Sources
from autotune.loading.state import LoaderState
from autotune.loading.tickets import END, Tickets
from autotune.model.findings import Finding
from autotune.model.settings import Settings

# For comparing the large parts of a dataset, at the start and then as a share of the time between batches.
_SNAPSHOT_SECONDS, _SNAPSHOT_SHARE = 0.01, 0.005


class Feed:
    """Uses the sampler and the seed generator exactly as the user's own settings would, whatever the plan's are.

    A batch that is not known to be right is loaded again under those settings, which then hold until `retune`.
    """

    def __init__(self, recipe: Recipe, plan: Plan, state: LoaderState | None = None) -> None:
        self.recipe = recipe
        self.plan = plan
        self.state = state or LoaderState()
        self.settings = plan.settings
        self._pid = os.getpid()
        self._sources = Sources(recipe, plan, self.state)
        self._gate = pinning.shared_gate() if plan.pin_needs_headroom else None
        self._copier = DeviceCopier(plan.device) if plan.device else None
        self._base_seed: int | None = None
        self._snapshot: Snapshot | None = None

    def start_epoch(self) -> None:
        recipe, original = self.recipe, self.plan.original
        self._tickets = Tickets(recipe.tickets, self.state.sampler)
        # Torch's persistent workers skip this draw after the first epoch, which shifts the shuffle.
        if self._base_seed is None or not original.persistent_workers:
            self._base_seed = draw_seed(recipe.generator)
            if original.num_workers:
                self._tickets = Tickets(recipe.tickets, self.state.sampler)  # with workers, torch asks twice
        else:
            self._base_seed = mixed(self._base_seed)
        if original.persistent_workers and self.settings.persistent_workers:
            self._sources.drain()
        else:
            self.close()
        self._sources.start_epoch(self._base_seed)
        self._undelivered: dict[int, Ticket] = {}
        self._unsent: deque[int] = deque()
        self._asked = self._numbered = 0
        self._lost_at: int | None = None
        self._has_ended = False

    def retune(self, settings: Settings) -> None:
        """From the next batch on. No batch is lost, repeated or loaded twice. A stream keeps its workers."""
        # A draw in the trainer could not be taken back.
        must_stay_apart = self.plan.seeding == "exact" and self.plan.original.processes and not settings.processes
        if self.recipe.fetching.is_stream or must_stay_apart:
            settings = settings.updated(num_workers=self.settings.num_workers, worker_kind=self.settings.worker_kind)
        self.settings = settings

    def begin(self) -> None:
        """Start loading before the first batch is asked for."""
        began = time.perf_counter()
        self._advance(0)
        if self.recipe.fetching.is_stream and not self.settings.processes:
            self._sources.fetch_here()
        self.state.counters.wait_seconds += time.perf_counter() - began

    def take(self) -> Any:
        began = time.perf_counter()
        try:
            return self._take(began)
        finally:
            self._left_at = time.perf_counter()
            self.state.counters.wait_seconds += self._left_at - began

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._sources.close()
            self._snapshot = None

    def _take(self, now: float) -> Any:
        if self._has_ended:
            raise StopIteration
        self._asked += 1
        if self._gate:
            self._gate.count_step()
        snapshot = self._snapshot
        if snapshot and (writes := snapshot.writes(_SNAPSHOT_SHARE * (now - self._left_at))):
            self._go_back(Finding("dataset_changed", path=writes[0].path))
        while (loaded := self._next()) is None:
            pass
        if self._snapshot is not snapshot and self._snapshot:
            # The loop has stood still since this snapshot, so only loading can have written.
            self.state.loading_writes.update(write.path for write in self._snapshot.writes(_SNAPSHOT_SECONDS))
        self._sources.note_delivery(loaded.drew)
        self.state.counters.count(loaded)
        if loaded.error is not None:
            _raise(loaded)
        if self.state.batches_point_back is None and self.settings.family == "queue":
            self.state.batches_point_back = points_into(loaded.batch, self.recipe.fetching)
            loaded.batch = copied(loaded.batch) if self.state.batches_point_back else loaded.batch
            self._advance(0)
        if self._copier:
            self._copier.hand_to_trainer(loaded.batch)
        return loaded.batch

    def _next(self) -> Loaded | None:
        """None if it must be asked again."""
        self._advance(1)
        queue, is_stream = self._sources.queue, self.recipe.fetching.is_stream
        if not queue.coming:
            self._end()
        was_here = queue.coming[0].loads_here and not queue.coming[0].future
        loaded = queue.pop()
        if was_here and self.settings.pin_memory:
            loaded = self._finish(self.settings, loaded) if loaded.error is None else loaded
        if self._is_exact_no_longer(loaded):
            self.state.draws.seen |= loaded.drew
            loaded.finding = Finding("draws_under_exact", generator=min(loaded.drew))
        if loaded.finding:
            self._recover(loaded.number, loaded.finding)
            return None
        if is_stream and StopIteration in (type(loaded.error), getattr(loaded.error, "exc_type", None)):
            del self._undelivered[loaded.number]
            if not self.settings.processes:
                self._end()
            return None
        if loaded.error is not None and not was_here and self._may_reload():
            return self._reload(loaded)
        del self._undelivered[loaded.number]
        return loaded

    def _advance(self, taking: int) -> None:
        """Have as many batches on their way as the settings allow, besides the one being taken."""
        settings, original, sources = self._feasible(), self.plan.original, self._sources
        # Workers start before the sampler shuffles, or they would hold on to its list of indices.
        is_starting = settings.processes > 0 and not sources.processes
        is_finished_apart = self._copier is not None or (self._pins(settings) and settings != _INLINE_PINNED)
        ahead = settings.batches_ahead + (is_finished_apart and not settings.collation_queue_size)
        if self.state.batches_point_back is None and settings.family == "queue":
            ahead = 0
        if not (settings.batches_ahead or ahead or sources.queue.coming):
            self._snapshot = None
        elif self._snapshot is None and self._sees_changes_at_once:
            ignored = self.state.loading_writes
            self._snapshot = Snapshot(self.recipe.fetching.roots, _SNAPSHOT_SECONDS, ignored=ignored)
        if finding := sources.prepare(settings):
            self._go_back(finding)
            return self._advance(taking)
        self._tickets.catch_up(self._asked + original.batches_ahead)
        while len(sources.queue.coming) < ahead + taking and (number := self._next_number()) is not None:
            if not sources.submit(settings, number, self._undelivered[number]):
                break
        if is_starting and self._may_share_draws(settings) and (finding := sources.copied_generator()):
            self._go_back(finding)
            return self._advance(taking)
        if settings.collation_queue_size or is_finished_apart:
            depth = ahead if settings.stock and settings.processes else max(1, settings.collation_queue_size)
            may_load = settings.collation_queue_size > 0
            sources.queue.advance(depth + taking, partial(self._finish, settings), may_load=may_load)
        return None

    def _feasible(self) -> Settings:
        settings = self.settings
        if settings.batches_ahead and not settings.processes and not self._sources.may_load_in_threads():
            return settings.updated(num_workers=0, collation_queue_size=0)
        return settings

    def _next_number(self) -> int | None:
        if self._unsent:
            return self._unsent.popleft()
        if (ticket := self._tickets.next()) is END:
            if self.state.sampler.objection:
                self.state.on_setback(self.state.sampler.objection)
            return None
        self._undelivered[self._numbered] = ticket
        self._numbered += 1
        return self._numbered - 1

    @cached_property
    def _sees_changes_at_once(self) -> bool:
        """Whether the user's own loader would deliver a change that the loop makes in the middle of an epoch."""
        return not (self.plan.original.batches_ahead or self.recipe.fetching.is_stream)

    def _may_share_draws(self, settings: Settings) -> bool:
        return self.recipe.fetching.is_stream and settings.processes != self.plan.original.processes

    def _is_exact_no_longer(self, loaded: Loaded) -> bool:
        """The first batch that draws must come from the user's own workers, as they were at their start."""
        return self.plan.seeding == "exact" and bool(loaded.drew) and self._sources.has_strayed

    def _pins(self, settings: Settings) -> bool:
        return settings.pin_memory and self._can_pin

    @cached_property
    def _can_pin(self) -> bool:
        return pinning.can_pin()

    def _finish(self, settings: Settings, loaded: Loaded) -> Loaded:
        try:
            if self.state.batches_point_back and settings.family == "queue":
                loaded.batch = copied(loaded.batch)
            if self._pins(settings):
                pin = self._gate.pin if self._gate else pin_as_torch_does if settings.stock else pinning.pin
                loaded.batch = pin(loaded.batch)
            if self._copier:
                loaded.batch = self._copier.copy(loaded.batch)
        except Exception as error:
            if settings == self.plan.original or not self._may_reload(for_any_error=False):
                return Loaded(loaded.number, error=error)
            return Loaded(
                loaded.number, finding=Finding("batch_not_finished", error=f"{type(error).__name__}: {error}")
            )
        return loaded

    def _may_reload(self, *, for_any_error: bool = True) -> bool:
        """Whether the user's own settings might fare better, and would draw the same as without this detour."""
        original = self.plan.original
        if self.recipe.fetching.is_stream or (self.settings == original and original.batches_ahead):
            return False
        return not for_any_error or not original.batches_ahead or self.plan.seeding != "worker"

    def _reload(self, failed: Loaded) -> Loaded | None:
        """The dataset's own errors must arrive as they would have. Any other is of our making."""
        error = failed.error
        kind = getattr(error, "exc_type", type(error)).__name__
        text = str(getattr(error, "exc_msg", None) or f"{kind}: {error}").strip().splitlines()[-1]
        if not self.plan.original.batches_ahead:
            self._sources.queue.wait_until_idle()
            loaded = self._sources.load_here(failed.number, self._undelivered[failed.number])
            if loaded.error is not None:
                del self._undelivered[failed.number]
                return loaded
        self._go_back(Finding("fails_elsewhere", error=text))
        return None

    def _recover(self, number: int, finding: Finding) -> None:
        """Where the user's own workers could have met the same end, the error is torch's."""
        original, seeding = self.plan.original, self.plan.seeding
        is_repeatable = seeding == "batch" or (seeding == "exact" and not self._sources.has_drawn)
        is_curable = not original.batches_ahead or is_repeatable or finding.kind == "batch_not_finished"
        has_timed_out = finding.kind == "worker_hung" and self.recipe.timeout_seconds
        is_again = self._lost_at == number or (has_timed_out and self.settings == original)
        if is_curable and not is_again and not (self.recipe.fetching.is_stream and self._sources.delivered):
            self._lost_at = number
            self._go_back(finding)
            return
        self._restart()
        self._has_ended = self.recipe.fetching.is_stream
        if has_timed_out:
            raise RuntimeError(f"DataLoader timed out after {self.recipe.timeout_seconds:g} seconds")
        if finding.kind == "worker_lost":
            raise RuntimeError(f"DataLoader worker (pid(s) {finding.detail('pid')}) exited unexpectedly")
        raise RuntimeError(f"DataLoader worker failed: {finding.cause}")

    def _go_back(self, finding: Finding) -> None:
        self._restart()
        self.settings = self.plan.original
        self.state.on_setback(finding)

    def _restart(self) -> None:
        self.close()
        self._unsent = deque(sorted(self._undelivered))

    def _end(self) -> NoReturn:
        self._has_ended = True
        if not (self.plan.original.persistent_workers and self.settings.persistent_workers):
            self.close()
        raise StopIteration


_INLINE_PINNED = Settings(pin_memory=True)


def _raise(loaded: Loaded) -> NoReturn:
    try:
        if isinstance(loaded.error, ExceptionWrapper):
            loaded.error.reraise()
        raise loaded.error
    finally:
        loaded.error = None  # its traceback holds `loaded`, and a cycle would keep workers alive
