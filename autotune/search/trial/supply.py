"""The training loader's batches during a search, under the settings being timed."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from autotune.cache.caches import Cache, open_cache
from autotune.dataset.handles import Offsets, read_offsets, restore_offsets
from autotune.findings.finding import Finding
from autotune.guess.batch_edits import BatchEdits
from autotune.guess.feed import CheckedFeed
from autotune.guess.guessers import GuessersStandby
from autotune.job.live.step_watch import StepWatch
from autotune.loading import accelerator
from autotune.loading.feed import Feed
from autotune.loading.plan import Plan
from autotune.loading.processes import Standby
from autotune.loading.state import trusting_state
from autotune.profiler.line_profile import LineProfile
from autotune.search.checks.engine import Engine
from autotune.search.mailbox import Briefing
from autotune.search.trial import survey
from autotune.search.trial.cache_hits import CacheHits
from autotune.search.trial.epochs import Epochs
from autotune.search.trial.habits import Habits
from autotune.search.trial.pristine import Pristine
from autotune.search.trial.stopwatch import Stopwatch
from autotune.tuning.measure import BatchShape
from autotune.tuning.settings import Settings

END = object()
_WATCHED_STEPS = 3  # watching slows a step, so only those before the first window


class PausableClock:
    """It skips validation."""

    def __init__(self) -> None:
        self._skipped_seconds = 0.0
        self._paused_at: float | None = None

    def now(self) -> float:
        return time.perf_counter() - self._skipped_seconds

    def pause(self) -> None:
        if self._paused_at is None:
            accelerator.synchronize()
            self._paused_at = time.perf_counter()

    def resume(self) -> None:
        if self._paused_at is not None:
            self._skipped_seconds += time.perf_counter() - self._paused_at
            self._paused_at = None


class Pulse:
    """What the supervisor is told, to tell a hang from work."""

    beats = 0
    is_loading = False

    def beat(self) -> None:
        self.beats += 1

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        self.is_loading = True
        try:
            yield
        finally:
            self.is_loading = False


class Supply:
    """Feeds the loop under the settings of each trial, in the way that the answer will be used.

    A stock setting loads as torch would. What a job would guess and check is guessed and checked here too.
    """

    def __init__(self, loader: DataLoader[Any], briefing: Briefing) -> None:
        self.epochs = Epochs(loader, briefing.batches_read_before)
        self.clock = PausableClock()
        self.pulse = Pulse()
        self.pristine = Pristine(self.epochs.recipe.fetching)
        self.shape = BatchShape()
        self.waited = {"wait": 0.0, "wait_cpu": 0.0, "other_wait": 0.0}
        self._own = Settings.of_loader(loader)
        self.habits = Habits(self.epochs.recipe.fetching, self._own)
        self._start_method = briefing.start_method
        self.lines, self.step_watch = LineProfile(), StepWatch()
        self._state = replace(trusting_state(), lines=self.lines)
        self.counters = self._state.counters
        self._edits = BatchEdits()
        self._offsets: Offsets = {}
        self._warm_cache: tuple[float, Cache] | None = None
        self._feed: Feed | CheckedFeed | None = None
        self._engine = Engine(self._own, self._start_method, self.lines)
        self._is_kept_clean = bool(briefing.warm_up_with and briefing.warm_up_with.processes)
        self.plan: Plan
        self.switch(briefing.warm_up_with or self._own)

    def start_epoch(self, loader: DataLoader[Any], *, is_measuring: bool) -> None:
        self.clock.resume()
        before = self.epochs.recipe.fetching
        self.epochs.start(loader, is_measuring=is_measuring)
        if loader.dataset is not before.dataset:  # the script has made its loader anew, over other data
            self.pristine, self._warm_cache = Pristine(self.epochs.recipe.fetching), None
            self.plan = replace(self.plan, cache=None)
            self.habits = Habits(self.epochs.recipe.fetching, self._own)
            self.rest()
        elif self.epochs.number > 1:
            self.habits.look_between_epochs()
        self._is_starting = True

    def switch(self, settings: Settings, cache_hit_share: float = 0) -> None:
        self.rest()
        recipe, gigabytes = self.epochs.recipe, settings.cache_ram_gb
        self._is_checked = self._would_be_checked(settings)
        if self._is_checked:
            self._rehearse(settings)
        self.stopwatch = Stopwatch(settings, is_checked=self._is_checked)
        self.extremes = {"longest_step": 0.0}
        self._left_at: float | None = None
        self.plan = Plan(settings, settings, start_method=self._start_method, instrument=self.stopwatch)
        if gigabytes and cache_hit_share:
            if self._warm_cache is None or self._warm_cache[0] != gigabytes:
                self._warm_cache = gigabytes, open_cache(recipe.fetching.dataset, gigabytes, is_watched=False)
            self.plan = replace(self.plan, cache=self._warm_cache[1])
            with self.pristine.restored():
                self.plan = replace(self.plan, instrument=CacheHits(recipe, self.plan, cache_hit_share))
        elif gigabytes:  # a first epoch: nothing is in it yet
            self.plan = replace(self.plan, cache=open_cache(recipe.fetching.dataset, gigabytes, is_watched=False))
        self._offsets = read_offsets() if settings.processes else {}

    def _would_be_checked(self, settings: Settings) -> bool:
        if settings.stock or not settings.batches_ahead or self.epochs.recipe.fetching.is_stream:
            return False
        # A cache's trial swaps indices, which a guesser's rehearsal would take for wrong data.
        return not (settings.processes and (self._own.processes or settings.cache_ram_gb))

    def _rehearse(self, settings: Settings) -> None:
        with self.pulse.loading():
            self._engine.rehearse(replace(self.epochs.recipe, tickets=self.epochs.loan()), settings, self.pulse.beat)
        self.epochs.feed_was_closed()

    def adds_workers(self, settings: Settings) -> bool:
        """Return whether the engine judges them: workers for a map-style loader that has none."""
        return bool(settings.processes and not (self._own.processes or self.epochs.recipe.fetching.is_stream))

    def why_wrong_on_stock(self, settings: Settings) -> Finding | None:
        """Return what the engine finds against torch's workers, as it would for `run --out`."""
        if not (settings.stock and self.adds_workers(settings)) or self._is_kept_clean:
            return None
        self._rehearse(settings.updated(stock=False, persistent_workers=False))
        return next((one for one in self._engine.findings() if one.scope == "stock_workers"), None)

    def rest(self) -> None:
        feed, self._feed, self._is_starting = self._feed, None, True
        if feed:
            feed.close()
            self.epochs.feed_was_closed()
        for standby in (Standby.shared(), GuessersStandby.shared()):  # or later trials would time another step
            standby.dismiss_loading_threads()
        restore_offsets(self._offsets)  # forked workers move the files that they share with us
        self._offsets = {}

    def take(self) -> Any:
        """The next batch, or END."""
        self.step_watch.end()
        self._edits.look()
        self.note_step()
        began, cpu_began, is_first = time.perf_counter(), time.thread_time(), self._is_starting
        if self.epochs.position == self.epochs.batches:
            self.habits.look_within_epoch()
        try:
            with self.pulse.loading():
                batch = self.habits.take(self._next, self.plan.settings, is_first=is_first)
        except StopIteration:
            batch = END
        self._left_at, wait = self.clock.now(), time.perf_counter() - began
        if is_first:
            self.extremes.setdefault("first_wait", wait)
        self.waited["wait"] += wait
        self.waited["wait_cpu"] += time.thread_time() - cpu_began
        if batch is not END:
            self.epochs.count()
            self.pulse.beat()
            if self.epochs.delivered <= _WATCHED_STEPS:
                self._edits.note(batch)
                self.step_watch.begin()
        return batch

    def _next(self) -> Any:
        if self.epochs.is_over:
            raise StopIteration
        feed, tuner = self._started_feed(), self._engine.tuner
        if isinstance(feed, CheckedFeed) and (allowed := tuner.settings_for(tuner.known)) != feed.settings:
            feed.retune(allowed)
        return feed.take()

    def note_step(self) -> None:
        now = self.clock.now()
        if self._left_at is not None:
            self.extremes["longest_step"] = max(self.extremes["longest_step"], now - self._left_at)
        self._left_at = now

    @property
    def findings(self) -> tuple[Finding, ...]:
        found = list(self.habits.findings)
        if (objection := self.epochs.against_reading_ahead) and not self._own.batches_ahead:
            found.append(objection.scoped("ahead"))
        if self._edits.were_seen and not self._own.pin_memory:
            found.append(Finding("pinning_shows_edits"))
        return (*found, *self._engine.findings())

    def note_shape(self, batch: Any) -> None:
        self.shape = survey.widened(self.shape, batch)

    def _started_feed(self) -> Feed | CheckedFeed:
        if self._feed and not self._is_starting:
            return self._feed
        self._is_starting = False
        if self._is_checked:
            return self._start_checked_feed()
        self._feed = self._feed or Feed(replace(self.epochs.recipe, tickets=self.epochs), self.plan, self._state)
        assert isinstance(self._feed, Feed)
        with self.pristine.restored() if self.plan.settings.processes else contextlib.nullcontext():
            self._feed.start_epoch()
            self._feed.begin()
        return self._feed

    def _start_checked_feed(self) -> CheckedFeed:
        if self._feed:
            self._feed.close()
        recipe = replace(self.epochs.recipe, tickets=self.epochs.loan())
        self._feed = feed = self._engine.tuner.feed(recipe, replace(self.plan, original=self._own))
        feed.state.counters = self.counters
        feed.start_epoch()
        return feed
