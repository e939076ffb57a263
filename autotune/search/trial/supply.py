"""The training loader's batches during a search, with the user's real epochs and a clock that skips validation."""

import contextlib
import time
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from autotune.loading.cache import open_cache
from autotune.loading.cache_store import CacheStore
from autotune.loading.feed import Feed
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.loading.summary import batches_per_epoch
from autotune.model.measure import BatchShape
from autotune.model.settings import Settings
from autotune.search.checks.handles import read_offsets, restore_offsets
from autotune.search.mailbox import Briefing
from autotune.search.trial import survey
from autotune.search.trial.hot_tickets import HotTickets
from autotune.search.trial.pristine import Pristine
from autotune.search.trial.stopwatch import Stopwatch

END = object()


class PausableClock:
    def __init__(self) -> None:
        self._skipped_seconds = 0.0
        self._paused_at: float | None = None

    def now(self) -> float:
        return time.perf_counter() - self._skipped_seconds

    def pause(self) -> None:
        if self._paused_at is None:
            survey.synchronize()
            self._paused_at = time.perf_counter()

    def resume(self) -> None:
        if self._paused_at is not None:
            self._skipped_seconds += time.perf_counter() - self._paused_at
            self._paused_at = None


class Supply:
    def __init__(self, loader: DataLoader[Any], briefing: Briefing) -> None:
        self.own = Settings.of_loader(loader)
        self.start_method = briefing.start_method
        self.clock = PausableClock()
        self.shape = BatchShape()
        self.epoch_batches = batches_per_epoch(loader)
        self.epoch_was_seen = False
        self.epochs = self.position = self.delivered = self.progress = 0
        self.wait_seconds = self.wait_cpu_seconds = 0.0
        self.is_loading = self.is_measuring = False
        self._restarted_at = 0
        self._batches_read_before = briefing.batches_read_before
        self._offsets: dict[int, tuple[str, int]] = {}
        self._cache: tuple[float, CacheStore] | None = None
        self.feed = Feed(Recipe.of_loader(loader), Plan(self.own, self.own))
        self.pristine = Pristine(self.feed.recipe.fetching)
        self.switch(briefing.warm_up_with or self.own)

    @property
    def settings(self) -> Settings:
        return self.feed.plan.settings

    def start_epoch(self, loader: DataLoader[Any]) -> None:
        self.clock.resume()
        # A loop may end its epochs early; a stream that was restarted on the way has run longer.
        if self.is_measuring and self.position > 1 and self._restarted_at == 0:
            self.epoch_batches, self.epoch_was_seen = self.position, True
        recipe = self.feed.recipe
        if loader.dataset is not recipe.fetching.dataset or loader._index_sampler is not recipe.tickets:
            self._follow(loader)
        self.feed.start_epoch(first=self.epochs == 0)
        if self.epochs == 0 and not self.feed.recipe.fetching.is_stream:
            self.feed.postpone(self._batches_read_before % (self.epoch_batches or self._batches_read_before + 1))
        self.epochs += 1
        self.position = self._restarted_at = 0
        self._is_starting = True

    def _follow(self, loader: DataLoader[Any]) -> None:
        """Go on with a loader that the script has made anew."""
        if self.feed.recipe.fetching.is_stream and loader.dataset is self.feed.recipe.fetching.dataset:
            return  # a stream's placeholder sampler is new every time
        self.feed.close()
        is_other_data = loader.dataset is not self.feed.recipe.fetching.dataset
        self.feed = Feed(Recipe.of_loader(loader), self.feed.plan)
        if is_other_data:
            self.pristine, self._cache = Pristine(self.feed.recipe.fetching), None
            self.feed.switch(replace(self.feed.plan, cache=None))

    def switch(self, settings: Settings, cache_hit_share: float = 0) -> None:
        self.rest()
        self.stopwatch = Stopwatch(settings.num_workers)
        plan = Plan(settings, self.own, start_method=self.start_method, instrument=self.stopwatch)
        if settings.cache_ram_gb:
            if self._cache is None or self._cache[0] != settings.cache_ram_gb:
                self._cache = (
                    settings.cache_ram_gb,
                    open_cache(self.feed.recipe.fetching.dataset, settings.cache_ram_gb),
                )
            plan = replace(plan, cache=self._cache[1])
            if cache_hit_share:
                with self.pristine.restored():
                    plan = replace(plan, instrument=HotTickets(self.feed.recipe, plan, cache_hit_share))
            else:  # a first epoch: nothing is in it yet
                plan = replace(plan, cache=open_cache(self.feed.recipe.fetching.dataset, settings.cache_ram_gb))
        self.feed.switch(plan)
        self._offsets = read_offsets() if settings.processes else {}
        self._is_starting = True
        if self.feed.recipe.fetching.is_stream:
            self._restarted_at = self.position

    def rest(self) -> None:
        self.feed.close()
        restore_offsets(self._offsets)  # forked workers move the files that they share with us
        self._offsets = {}

    def take(self) -> Any:
        """The next batch, or END."""
        began, cpu_began = time.perf_counter(), time.thread_time()
        self.is_loading = True
        try:
            if self._restarted_at and self.position >= (self.epoch_batches or float("inf")):
                return END
            if self._is_starting:
                self._is_starting = False
                with self.pristine.restored() if self.settings.processes else contextlib.nullcontext():
                    self.feed.begin()
            batch = self.feed.take()
        except StopIteration:
            return END
        finally:
            self.is_loading = False
            self.wait_seconds += time.perf_counter() - began
            self.wait_cpu_seconds += time.thread_time() - cpu_began
        self._count()
        return batch

    def skip(self) -> bool:
        """Pass over a batch that is being replayed. False at the epoch's end."""
        if self.feed.recipe.fetching.is_stream:
            self._restarted_at = self._restarted_at or 1
            if self.position >= (self.epoch_batches or float("inf")):
                return False
        try:
            self.feed.skip()
        except StopIteration:
            return False
        self._count()
        return True

    def _count(self) -> None:
        self.position += 1
        self.delivered += 1
        self.progress += 1
