"""Epochs of batches under the fixed settings of a profile or a trial."""

import contextlib
import os
import time
from collections import deque
from functools import cached_property, partial
from typing import Any, NoReturn

from autotune.dataset.changes import Snapshot
from autotune.dataset.fetching import Ticket
from autotune.findings.finding import Finding
from autotune.handover.packing import copied, points_into
from autotune.loading.counters import Loaded, raise_error_of
from autotune.loading.finishing import Finisher
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.loading.recovery import Recovery
from autotune.loading.seeding import draw_seed, mixed
from autotune.loading.sources import Sources
from autotune.loading.state import LoaderState
from autotune.loading.tickets import END, Tickets
from autotune.tuning.settings import Settings

# For comparing the large parts of a dataset, at the start and then as a share of the time between batches.
_SNAPSHOT_SECONDS, _SNAPSHOT_SHARE = 0.01, 0.005


class Feed:
    """Uses the sampler and the seed generator exactly as the user's own settings would, whatever the plan's are.

    A batch that is not known to be right is loaded again under those settings, which then hold.
    """

    def __init__(self, recipe: Recipe, plan: Plan, state: LoaderState | None = None) -> None:
        self.recipe = recipe
        self.plan = plan
        self.state = state or LoaderState()
        self.settings = plan.original if plan.settings == plan.original else plan.settings
        self._pid = os.getpid()
        self._sources = Sources(recipe, plan, self.state)
        self._finisher = Finisher(plan)
        self._base_seed: int | None = None
        self._snapshot: Snapshot | None = None
        self.last_load = 0.0, 0.0, 0.0  # the seconds, those on a core, and those of a worker's native threads

    def start_epoch(self) -> None:
        recipe, original, state = self.recipe, self.plan.original, self.state
        self._tickets = Tickets(recipe.tickets, state.sampler, state.lines)
        # Torch's persistent workers skip this draw after the first epoch, which shifts the shuffle.
        if self._base_seed is None or not original.persistent_workers:
            self._base_seed = draw_seed(recipe.generator)
            if original.num_workers:
                self._tickets = Tickets(recipe.tickets, state.sampler, state.lines)  # with workers, torch asks twice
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
        self._recovery = Recovery(recipe, self.plan, state, self._sources)
        self._has_ended = self._is_passing_on = False
        self._left_at = time.perf_counter()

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
        settings = self.settings
        if settings.num_workers or not settings.collation_queue_size:
            self._sources.queue.dismiss_loading_threads()
        if settings is self.plan.original and self._is_left_alone:
            return self._take_plainly()
        self._is_passing_on = False
        try:
            loaded = self._next_checked(now)
        except Exception as error:
            if self._is_passing_on or settings is self.plan.original or self._recovery.is_midway_in_a_stream:
                raise
            self._go_back(Finding("own_error", error=f"{type(error).__name__}: {error}"))
            loaded = self._next_checked(now)
        self._deliver(loaded)
        if self.state.batches_point_back is None and self.settings.family == "queue":
            self.state.batches_point_back = False
            if points_into(loaded.batch, self.recipe.fetching):
                with contextlib.suppress(Exception):  # whatever its own pickling raises
                    loaded.batch, self.state.batches_point_back = copied(loaded.batch), True
            self._advance(0)
        self._finisher.hand_to_trainer(loaded.batch)
        return loaded.batch

    def _next_checked(self, now: float) -> Loaded:
        self._finisher.count_step()
        if not (self._tickets.is_settled or self.plan.original.batches_ahead):
            self._catch_up()  # it may write to the dataset, which workers must then see
        snapshot = self._snapshot
        if snapshot and (writes := snapshot.writes(_SNAPSHOT_SHARE * (now - self._left_at))):
            is_curable = not self.recipe.fetching.is_stream
            (self._go_back if is_curable else self.state.on_doubt)(Finding("dataset_changed", path=writes[0].path))
        while (loaded := self._next()) is None:
            pass
        if self._snapshot is not snapshot and self._snapshot:
            # The loop has stood still since this snapshot, so only loading can have written.
            self.state.loading_writes.update(write.path for write in self._snapshot.writes(_SNAPSHOT_SECONDS))
        return loaded

    @cached_property
    def _is_plain(self) -> bool:
        return self.plan.original == Settings() and not (self.plan.device or self.recipe.fetching.is_stream)

    @property
    def _is_left_alone(self) -> bool:
        return self._is_plain and not (self._undelivered or self._sources.has_workers)

    def _take_plainly(self) -> Any:
        """The short way for a loader that is left alone, where every microsecond is pure cost."""
        self._snapshot = None
        self._tickets.catch_up(self._asked)
        if (ticket := self._tickets.next()) is END:
            self._end()
        self._numbered += 1
        self._deliver(loaded := self._sources.load_here(self._numbered - 1, ticket))
        return loaded.batch

    def _deliver(self, loaded: Loaded) -> None:
        self._sources.note_delivery(loaded.drew)
        self.state.counters.count(loaded)
        if loaded.survey:
            self.state.survey.add(loaded.survey)
        if lines := self.state.lines:
            lines.loading.count(loaded.fetch_seconds, loaded.samples, self.settings.num_workers or 1)
        self.last_load = loaded.seconds, loaded.cpu_seconds, loaded.native_seconds
        if loaded.error is not None:
            raise_error_of(loaded)

    def _next(self) -> Loaded | None:
        """None if it must be asked again."""
        self._advance(1)
        queue, is_stream = self._sources.queue, self.recipe.fetching.is_stream
        if not queue.coming:
            self._end()
        was_here = queue.coming[0].loads_here and not queue.coming[0].future
        loaded = queue.pop()
        if loaded.wrote:
            self._notice_write(loaded, loaded.wrote)
        if was_here and self.settings.pin_memory:
            loaded = self._finish(self.settings, loaded) if loaded.error is None else loaded
        if loaded.finding:
            self._recover(loaded.number, loaded.finding)
            return None
        if is_stream and StopIteration in (type(loaded.error), getattr(loaded.error, "exc_type", None)):
            del self._undelivered[loaded.number]
            if not self.settings.processes:
                self._end()
            return None
        is_own_way = was_here and not self.plan.original.batches_ahead
        if loaded.error is not None and not is_own_way and self._recovery.may_reload(self.settings):
            return self._reload(loaded)
        del self._undelivered[loaded.number]
        return loaded

    def _notice_write(self, loaded: Loaded, path: str) -> None:
        finding = Finding("loading_writes", path=path)
        if self._sources.has_strayed and self.recipe.fetching.is_stream and not self._sources.delivered:
            loaded.finding = finding
        else:  # the user chose workers, and it may only be a memo of what was read
            self.state.on_doubt(finding)

    def _advance(self, taking: int) -> None:
        """Have as many batches on their way as the settings allow, besides the one being taken."""
        settings, sources = self.settings, self._sources
        # Workers start before the sampler shuffles, or they would hold on to its list of indices.
        is_starting = settings.processes > 0 and not sources.processes
        is_finished_apart = self._finisher.works_apart(settings)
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
        self._catch_up()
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

    def _catch_up(self) -> None:
        self._is_passing_on = True  # the sampler's errors are the user's
        self._tickets.catch_up(self._asked + self.plan.original.batches_ahead)
        self._is_passing_on = False

    def _next_number(self) -> int | None:
        if self._unsent:
            return self._unsent.popleft()
        if (ticket := self._tickets.next(self._snapshot)) is END:
            if self.state.sampler.objection:
                self.state.on_setback(self.state.sampler.objection)
            return None
        self._undelivered[self._numbered] = ticket
        self._numbered += 1
        return self._numbered - 1

    @cached_property
    def _sees_changes_at_once(self) -> bool:
        """Whether the user's own loader would deliver a change that the loop makes in the middle of an epoch."""
        is_loop_alone = not self.recipe.fetching.is_stream or self.settings.processes > 0
        return is_loop_alone and not self.plan.original.batches_ahead

    def _may_share_draws(self, settings: Settings) -> bool:
        return self.recipe.fetching.is_stream and settings.processes != self.plan.original.processes

    def _finish(self, settings: Settings, loaded: Loaded) -> Loaded:
        try:
            if self.state.batches_point_back and settings.family == "queue":
                loaded.batch = copied(loaded.batch)
            loaded.batch = self._finisher.finish(loaded.batch, settings)
        except Exception as error:
            if settings == self.plan.original or not self._recovery.may_reload(self.settings, for_any_error=False):
                return Loaded(loaded.number, error=error)
            return Loaded(
                loaded.number, finding=Finding("batch_not_finished", error=f"{type(error).__name__}: {error}")
            )
        return loaded

    def _reload(self, failed: Loaded) -> Loaded | None:
        """The dataset's own errors must arrive as they would have. Any other is of our making."""
        error = failed.error
        kind = getattr(error, "exc_type", type(error)).__name__
        text = str(getattr(error, "exc_msg", None) or f"{kind}: {error}").strip().splitlines()[-1]
        if not (self.plan.original.batches_ahead or self.recipe.fetching.is_stream):
            self._sources.queue.wait_until_idle()
            loaded = self._sources.load_here(failed.number, self._undelivered[failed.number])
            if loaded.error is not None:
                del self._undelivered[failed.number]
                return loaded
        self._go_back(Finding("fails_elsewhere", error=text))
        return None

    def _recover(self, number: int, finding: Finding) -> None:
        if (words := self._recovery.words_for_loss(self.settings, number, finding)) is None:
            self._go_back(finding)
            return
        self._restart()
        self._has_ended, self._is_passing_on = self.recipe.fetching.is_stream, True
        raise RuntimeError(words)

    def _go_back(self, finding: Finding) -> None:
        self._restart()
        self.settings = self.plan.original
        self.state.on_setback(finding)

    def _restart(self) -> None:
        self.close()
        self._unsent = deque(sorted(self._undelivered))

    def _end(self) -> NoReturn:
        self._has_ended = self._is_passing_on = True
        if not (self.plan.original.persistent_workers and self.settings.persistent_workers):
            self.close()
        raise StopIteration
