"""One epoch of a stream without workers of its own. The library's iterator reads it, exactly when it would have."""

import contextlib
import math
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import CodeType
from typing import Any

from torch.utils.data import default_collate

from autotune.cache.caches import Cache
from autotune.cache.estimate import take_left
from autotune.findings.finding import Finding
from autotune.guess.evidence import Evidence
from autotune.guess.misses import ABOUT_THE_COUNT
from autotune.guess.probation import look_at_batch
from autotune.guess.stream.discovery import Discovery, why_strays
from autotune.guess.stream.diversion import diverted
from autotune.guess.stream.fusing import fused
from autotune.guess.stream.guessing import StageEvidence, StageFeed
from autotune.guess.stream.stage import Stage, StageGroup
from autotune.handover.stacking import collate_in_this_thread
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.loading.state import LoaderState
from autotune.tuning.cost import Cost
from autotune.tuning.settings import Settings

# Of the loading time. Every worker reads the rest of the stream again.
_LEAST_SHARE = 0.3
# A stage that takes a thousand samples at once is called in few batches, and the others take no time.
_SEARCH_SECONDS, _LEAST_SEARCHED, _MOST_SEARCHED = 0.3, 3, 1000
_MOST_RULED_OUT, _MOST_STAGES = 3, 8
# A later stage's calls may depend on results that another worker has, as after a shuffle. Only trying shows that,
# so several stages must deliver so many batches within so many, before they are timed.
_BATCHES_OF_PROOF, _BATCHES_TO_PROVE = 2, 12
# No other stage would do better.
_OF_THE_SOURCE = ("stream_unforeseen", "stream_fails_ahead", "own_error")
_IN_A_STREAMS_WORDS = {"dataset_changed": "stage_state_changes", "batch_is_the_datasets": "stage_returns_state"}
_BATCHES_TO_TIME_AGAIN = 16


@dataclass
class Stages:
    """What is known of one stream's stages, from epoch to epoch."""

    recall: Callable[[], StageGroup | None] = lambda: None
    evidence: StageEvidence = field(default_factory=StageEvidence)  # on that one
    most_stages: int = _MOST_STAGES
    ruled_out: dict[CodeType, Finding] = field(default_factory=dict)
    seconds: float = 0  # of the batches that were loaded as in the plain run, but for each epoch's first
    batches: int = 0
    uncached_until: int = 0  # the loader's count of batches
    group_size: int = 0

    def choose(self, group: StageGroup) -> None:
        self.recall, self.evidence, self.group_size = group.weakly(), StageEvidence(), len(group)

    @property
    def are_ready(self) -> bool:
        if self.group_size > 1:
            return self.evidence.guessed_batches >= _BATCHES_OF_PROOF
        return bool(self.evidence.rehearsed)


class StreamFeed:
    """Has CheckedFeed's interface. Where workers are wanted, they guess what the stream's stages will return."""

    last_surveying = 0.0

    def __init__(
        self, host: Any, recipe: Recipe, plan: Plan, state: LoaderState, evidence: Evidence, guarded: Any
    ) -> None:
        self.state = state
        self.settings = self._wanted = plan.settings
        self.last_load = Cost()
        self._host, self._next_data = weakref.ref(host), type(host)._next_data
        self._plan, self._evidence, self._guarded = plan, evidence, guarded
        self._batch_size = recipe.batch_size or 1
        self._feed: StageFeed | None = None
        self._stages: Stages = evidence.stages or Stages()
        evidence.stages, evidence.against_stock = self._stages, Finding("is_a_stream")
        evidence.hold(None, ["threads", "pinning", "capping"])
        # Elsewhere, a fork shares its position in each file with the trainer.
        if (method := recipe.start_method(None)) != "fork" or sys.platform != "linux":
            evidence.hold(Finding("stream_needs_a_fork", method=method), ["workers"])

    def start_epoch(self) -> None:
        self._number = self._searched = 0
        self._search_seconds = 0.0
        self._why_none: Finding | None = None

    def is_ready_for(self, settings: Settings) -> bool:
        """If not, the next batch helps to find the stages and to rehearse them."""
        self._wanted = settings
        return not settings.processes or self._stages.are_ready

    def retune(self, settings: Settings) -> None:
        self.settings = settings

    @property
    def may_go_unmeasured(self) -> bool:
        return not (self.settings.processes or self._wanted.processes)

    def take_unmeasured(self) -> Any:
        self._evidence.batches += 1
        return self._plain()

    def take(self) -> Any:
        began, cpu_began = time.perf_counter(), time.thread_time()
        settings, self._wanted = self._wanted, self.settings
        try:
            batch = self._take(settings)
        except BaseException:
            self.close()
            raise
        seconds, cpu_seconds = time.perf_counter() - began, time.thread_time() - cpu_began
        self._guarded(self._count, batch, seconds, cpu_seconds)
        return batch

    def close(self) -> None:
        feed, self._feed = self._feed, None
        if feed:
            feed.close()
            if not feed.calls:  # the stream has turned to another function
                self._stages.recall = lambda: None

    @property
    def _fetcher(self) -> Any:
        """Loading a saved state replaces it."""
        return vars(self._host())["_dataset_fetcher"]

    def _plain(self) -> Any:
        with fused(), self._cached():
            return self._next_data(self._host())

    def _cached(self) -> contextlib.AbstractContextManager[None]:
        """A stage's workers never read the cache, so filling it beside them is all cost.

        It stays off for a while after them, or the user's settings would be timed with that cost.
        """
        cache, is_off = self._plan.cache, self._evidence.batches < self._stages.uncached_until
        if not isinstance(cache, Cache) or (is_off and not cache.terms.is_asked_for):
            return contextlib.nullcontext()
        return cache.serving(self._batch_size)

    def _take(self, settings: Settings) -> Any:
        """An epoch's first batch opens files, fills buffers and seeds shuffles, which no copy could foresee."""
        self._number += 1
        is_wanted = settings.processes > 0 and "workers" not in self._evidence.limits
        if self._feed:
            self._guarded(self._feed.retune, settings if is_wanted else Settings())
        if not is_wanted:
            return self._timed(self._plain)
        self._stages.uncached_until = self._evidence.batches + _BATCHES_TO_TIME_AGAIN
        if self._feed is None and (group := self._stages.recall()):
            self._guarded(self._adopt, group, settings)
        if self._number == 1:
            batch = self._plain()
        elif self._feed is None:
            return self._search(settings)
        else:
            with contextlib.ExitStack() as diversion:
                self._guarded(self._begin_batch, self._feed, diversion)
                batch = self._plain()
        if self._feed:
            self._guarded(self._end_batch, self._feed, settings)
        return batch

    def _timed(self, load: Callable[[], Any]) -> Any:
        began = time.perf_counter()
        batch = self.state.lines.loading.call(load) if self.state.lines else load()
        if self._number > 1:
            self._stages.seconds += time.perf_counter() - began
            self._stages.batches += 1
        return batch

    def _search(self, settings: Settings) -> Any:
        discovery, began = Discovery(self._stages.ruled_out), time.perf_counter()
        fetcher = self._fetcher
        fetcher.fetch = partial(discovery.of, fetcher.fetch)
        try:
            batch = self._plain()
            self._guarded(self._choose, discovery, settings, time.perf_counter() - began)
        finally:
            del fetcher.fetch
            discovery.forget()
        return batch

    def _choose(self, discovery: Discovery, settings: Settings, seconds: float) -> None:
        stages = self._stages
        self._searched += 1
        self._search_seconds += seconds
        least_seconds = _LEAST_SHARE * max(seconds, stages.seconds / max(1, stages.batches))
        if group := discovery.best(least_seconds, stages.most_stages):
            stages.choose(group)
            self._adopt(group, settings)
            return
        self._why_none = discovery.why_none(least_seconds) or self._why_none
        if self._searched >= _MOST_SEARCHED or (
            self._searched >= _LEAST_SEARCHED and self._search_seconds > _SEARCH_SECONDS
        ):
            self._give_up()

    def _adopt(self, group: StageGroup, settings: Settings) -> None:
        self._setbacks: list[Finding | None] = []
        state = LoaderState(on_setback=self._setbacks.append)
        self._feed = StageFeed(group, self._fetcher, self._batch_size, state, self._stages.evidence, self._guarded)
        self._feed.retune(settings)
        self._searched, self._search_seconds = 0, 0.0

    def _begin_batch(self, feed: StageFeed, diversion: contextlib.ExitStack) -> None:
        feed.begin_batch()
        diversion.enter_context(diverted(feed.group, feed.answer))
        if (fetcher := self._fetcher).collate_fn is default_collate:
            fetcher.collate_fn = collate_in_this_thread
            diversion.callback(setattr, fetcher, "collate_fn", default_collate)

    def _end_batch(self, feed: StageFeed, settings: Settings) -> None:
        feed.end_batch()
        counters = feed.state.counters
        self.state.counters.worker_starts += counters.worker_starts
        self.state.counters.start_seconds += counters.start_seconds
        counters.worker_starts, counters.start_seconds = 0, 0.0
        if len(feed.group) > 1:
            self._mind_the_group(feed, settings)
        else:
            self._mind_the_stage(feed, settings)

    def _mind_the_group(self, feed: StageFeed, settings: Settings) -> None:
        """Whatever stands against several stages, the costlier half may be free of it."""
        stages, evidence = self._stages, self._stages.evidence
        is_overdue = not stages.are_ready and evidence.streams_batches >= _BATCHES_TO_PROVE
        is_hindered = evidence.drawn_from or self._setbacks or "workers" in evidence.limits
        if not (is_overdue or is_hindered or feed.has_missed_twice_within(_BATCHES_TO_PROVE)):
            return
        if self._setbacks and (finding := self._setbacks[-1]) and finding.kind in ABOUT_THE_COUNT:
            self._go_back(self._setbacks.pop())
            return
        self.close()
        stages.most_stages = math.ceil(len(feed.group) / 2)
        stages.choose(group := feed.group.only_costliest(stages.most_stages))
        self._adopt(group, settings)
        self.settings = self._plan.original  # until they are ready again

    def _mind_the_stage(self, feed: StageFeed, settings: Settings) -> None:
        evidence, outer, stage = self._stages.evidence, self._evidence, feed.group.stages[0]
        outer.last_miss = evidence.last_miss
        if evidence.drawn_from:
            outer.hold(Finding("stage_draws", stage=stage.name, generator=min(evidence.drawn_from)), ["several"])
        if "workers" in evidence.limits:
            self._rule_out(stage, evidence.limits["workers"] or Finding("stream_unforeseen"))
        elif feed.group.strays > 1 and not feed.calls:
            self._rule_out(stage, why_strays(stage))
        elif self._setbacks:
            finding = self._setbacks.pop()
            if not (finding and finding.kind in ABOUT_THE_COUNT):
                outer.hold(finding, ["several"], for_good=False)
            self._go_back(finding)
        elif evidence.drawn_from and settings.processes > 1:  # or the trial would be taken for one of that many
            self._go_back(None)

    def _rule_out(self, stage: Stage, finding: Finding) -> None:
        """A function within it may be free of what stands against it."""
        stages = self._stages
        if kind := _IN_A_STREAMS_WORDS.get(finding.kind):
            finding = Finding(kind, stage=stage.name, path=finding.detail("path"))
        stages.ruled_out[stage.code] = finding
        self.close()
        stages.recall, stages.evidence = lambda: None, StageEvidence()
        if finding.kind in _OF_THE_SOURCE:
            self._give_up(finding)
        elif len(stages.ruled_out) >= _MOST_RULED_OUT:
            self._give_up()

    def _give_up(self, finding: Finding | None = None) -> None:
        finding = finding or next(iter(self._stages.ruled_out.values()), self._why_none)
        finding = finding or Finding("stream_has_no_stage")
        self._stages.ruled_out.clear()
        self._searched, self._search_seconds = 0, 0.0
        self._evidence.hold(finding, ["workers"], for_good=False)
        self._go_back(finding)

    def _go_back(self, finding: Finding | None) -> None:
        self.settings = self._wanted = self._plan.original
        self.state.on_setback(finding)

    def _count(self, batch: Any, seconds: float, cpu_seconds: float) -> None:
        evidence, feed = self._evidence, self._feed
        if evidence.is_on_probation:
            look_at_batch(batch, evidence, None)
        evidence.batches += 1
        self.last_surveying = 0.0
        if survey := take_left():
            self.state.count_survey(survey)
            self.last_surveying = survey.own_seconds
        self.last_load = Cost(seconds, cpu_seconds)
        if feed and feed.guessed.seconds:
            self.last_load = feed.guessed
            feed.guessed = Cost()
