"""The job in this process: a tuner for each of its loaders, under one budget."""

import contextlib
import functools
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from autotune.cache.caches import patch_libraries
from autotune.dataset.contents import Opaque
from autotune.dataset.summary import summarize
from autotune.errors import AutotuneError
from autotune.findings.finding import Finding
from autotune.guess.feed import CheckedFeed
from autotune.guess.hosted import HostedFeed
from autotune.guess.spawning import SpawningFeed
from autotune.guess.stream.feed import StreamFeed
from autotune.job import origins, record
from autotune.job.fixed import FixedRecord
from autotune.job.live import interception, remembered
from autotune.job.live.caching import Caches
from autotune.job.live.footprint import Footprint, ranks_here
from autotune.job.live.iterator import TunedIterator
from autotune.job.live.options import Options
from autotune.job.live.profile_out import write_profile
from autotune.job.live.summary import summary
from autotune.job.live.timeline import Timeline
from autotune.job.live.tuner import LiveTuner
from autotune.job.support import can_host, is_hosted, why_unchangeable
from autotune.job.watching import is_inside_loading, say, watch_loaders
from autotune.loading.indices import is_torchs_own
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.tuning.settings import Settings

_MOST_TUNERS = 200
# One line may make the loaders of training, validation and a few tests. Beyond that, it makes one that changes.
_MOST_LENGTHS = 8
# Workers deliver what they owe before they go.
_SHEDDING_SECONDS = 0.5
_options: Options | None = None


class LiveRecord(record.Record):
    """A loader's way to the job. It holds nothing else, so copies and pickles of the loader stay light."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device

    def new_iterator(self, loader: DataLoader[Any]) -> Any:
        job = current()
        tuner = job.tuner_of(loader)
        if tuner is None or tuner.only_timed or is_hosted(loader):
            return None
        return job.iterator(loader, tuner, self.device)


def install(options: Options, *, every_loader: bool) -> None:
    """The first call decides."""
    global _options
    if _options is not None:
        return
    _options = options
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_restart_clock)
    if options.cache:
        patch_libraries()  # before the script can take hold of a decoder
    if every_loader:
        record.Record.default = LiveRecord()
        watch_loaders(lambda loader: None)
    interception.install(current)


def _restart_clock() -> None:
    """A forked trial of a sweep has a start-up of its own."""
    global _options
    assert _options is not None
    _options = replace(_options, began=time.time())


def current() -> "Job":
    return _job_of(os.getpid())  # a rank may be a fork of its launcher


@functools.cache
def _job_of(_pid: int) -> "Job":
    assert _options is not None
    return Job(_options)


class Job(Opaque):
    """The tuners of this process, and the limits that they share."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.timeline = Timeline()
        self.starting = threading.local()
        self.caches = Caches(options)
        self._footprint = Footprint(options.ram_budget_bytes, added_workers=self._added_workers)
        self._tuners: dict[tuple[object, ...], LiveTuner] = {}
        self._kinds: dict[tuple[object, ...], list[LiveTuner]] = {}
        # Unlike atexit, this also runs in a rank that multiprocessing has started.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=0)

    def tuner_of(self, loader: Any) -> LiveTuner | None:
        """None for a loader that is none of our business."""
        if (starting := getattr(self.starting, "tuner", None)) and starting[0] is loader:
            return starting[1]  # type: ignore[no-any-return]
        is_ours = record.Record.default is not None or isinstance(record.record_of(loader), LiveRecord)
        if not is_ours or is_inside_loading() or threading.get_ident() in self.timeline.threads_inside:
            return None
        try:
            return self._find_tuner(loader)
        except Exception as error:
            say(f"a loader is left as it is: {Finding('own_error', error=f'{type(error).__name__}: {error}')}")
            return None

    def _find_tuner(self, loader: Any) -> LiveTuner | None:
        origin, why = origins.origin_of(loader), self._why_only_timed(loader)
        is_known = isinstance(loader, DataLoader)
        own = Settings.of_loader(loader) if is_known else Settings()
        about: dict[str, Any] = {
            "dataset": type(loader.dataset).__name__,
            "batch_size": getattr(loader, "batch_size", None),
        }
        # Any other `__len__` may read the whole dataset, or draw random numbers.
        if is_known and not isinstance(loader.dataset, IterableDataset) and is_torchs_own(loader._index_sampler):
            about = summarize(loader)
        identity = (origin and origin.key, *about.values(), own.key, why and why.kind)
        kind = (*identity[:1], about["dataset"], about["batch_size"], *identity[-2:])  # whatever its length
        kind += (is_known and origins.shuffles(loader),)
        identity = self._apart_from_twins(identity, loader)
        if (tuner := self._tuners.get(identity) or self._tuner_at_another_length(kind, loader)) is None:
            if len(self._tuners) >= _MOST_TUNERS:
                say(f"the job has over {_MOST_TUNERS} different loaders, and further ones are left as they are")
                return None
            script = os.path.abspath(getattr(sys.modules["__main__"], "__file__", None) or ".")
            key = (*identity, "cached") if self.options.cache else identity
            file = remembered.file_for(self.options.state_folder, script, key, self.options.exact, ranks_here())
            if origin and origin.places:
                name = f"the loader at {origin}"
            else:
                name = f"the loader of {about['dataset']}"
            if namesakes := sum(one.name.partition(" (no. ")[0] == name for one in self._tuners.values()):
                name += f" (no. {namesakes + 1})"
            tuner = self._tuners[identity] = LiveTuner(name, own, self.options, self.timeline, self._footprint, file)
            tuner.only_timed, tuner.write_profile = why, self._write_profile
            tuner.described = dict(about)
            if origin:
                tuner.described |= {"loader": str(origin), "loader_id": origins.id_of(origin)}
            tuner.trains = is_known and origins.looks_like_training(loader)
            self._kinds.setdefault(kind, []).append(tuner)
        tuner.described |= about
        tuner.length = about.get("batches_per_epoch")
        with contextlib.suppress(TypeError):
            tuner.source = weakref.ref(loader.dataset)
        return tuner

    def _apart_from_twins(self, identity: tuple[object, ...], loader: Any) -> tuple[object, ...]:
        """One line may make several loaders that look alike. Those that are read side by side get a number."""
        identities = [identity, *((*identity, number) for number in range(2, _MOST_LENGTHS + 1))]
        for one in identities:
            if one in self._tuners and self._tuners[one].loader() is loader:
                return one
        for one in identities:
            if one not in self._tuners or not self._tuners[one].is_taken(loader):
                return one
        return identity

    def _tuner_at_another_length(self, kind: tuple[object, ...], loader: Any) -> LiveTuner | None:
        """A dataset that grows is still the same one, also where the loop builds it anew each time."""
        tuners = self._kinds.get(kind, [])
        same = next((one for one in tuners if _follows(one, loader)), None)
        if same or len(tuners) < _MOST_LENGTHS:
            return same
        return tuners[-1]

    def _why_only_timed(self, loader: Any) -> Finding | None:
        if self.options.watch:
            return Finding("only_watching")
        if isinstance(record.record_of(loader), FixedRecord):
            return Finding("has_a_profile")
        if is_hosted(loader):
            return None
        if finding := why_unchangeable(loader):
            return finding
        fetching = Recipe.of_loader(loader).fetching
        if fetching.is_stream:
            return Finding("is_a_stream")
        if fetching.is_datapipe:
            return Finding("is_a_datapipe")
        return None

    def iterator(self, loader: DataLoader[Any], tuner: LiveTuner, device: torch.device | None) -> TunedIterator | None:
        is_needed = device is not None or self.caches.is_wanted_for(tuner)
        if tuner.guarded(tuner.may_leave_to_torch, loader.dataset, is_needed):
            return None
        prepared = tuner.guarded(self._prepare, loader, tuner, device)
        return prepared and TunedIterator(loader, prepared, tuner, self._mind_limits)

    def move_into(self, host: Any, loader: DataLoader[Any], tuner: LiveTuner) -> None:
        """Supply the batches of an iterator that the loader has made itself."""
        if not can_host(host, loader):
            tuner.only_timed = Finding("own_iterator", type=type(loader).__name__)
            return
        feed_type = StreamFeed if isinstance(loader.dataset, IterableDataset) else HostedFeed
        feed = self._prepare(loader, tuner, None, functools.partial(feed_type, host))
        tuner.known.evidence.hold(None, ["threads"])
        vars(host)[interception.GUEST] = TunedIterator(loader, feed, tuner, self._mind_limits).__next__

    def _prepare(
        self, loader: DataLoader[Any], tuner: LiveTuner, device: torch.device | None, feed_type: Any = SpawningFeed
    ) -> CheckedFeed:
        recipe = Recipe.of_loader(loader)
        known = tuner.learn(loader.dataset)
        tuner.starts.method = recipe.start_method("spawn" if known.evidence.fork_failure else None)
        cache = self.caches.for_an_epoch(tuner, loader.dataset)
        plan = Plan(
            tuner.settings_for(known),
            tuner.own,
            device=device,
            pins_like_torch=tuner.own.pin_memory,
            cache=cache,
            start_method=tuner.starts.method,
        )
        feed: SpawningFeed = feed_type(recipe, plan, known.state, known.evidence, tuner.guarded)
        feed.on_start_method = functools.partial(setattr, tuner, "start_method")
        if not feed.is_ready_for(plan.settings):
            feed.retune(tuner.held_at or tuner.own)
        return feed

    def _added_workers(self) -> int:
        """Return those that run, and those that will when their loader is next read."""
        return sum(one.added_workers for one in self._tuners.values())

    def _mind_limits(self, now: float) -> None:
        self.caches.mind()
        if now < self._footprint.due:
            return
        if not any(one.has_added for one in self._tuners.values()):  # nothing to shed
            self._footprint.postpone(now)
            return
        try:
            if shortage := self._footprint.poll():
                for tuner in self._tuners.values():
                    tuner.shed(shortage)
                self._footprint.due += _SHEDDING_SECONDS
        except Exception as error:  # with no eye on the limits, nothing may be added
            self._footprint.due = float("inf")
            for tuner in self._tuners.values():
                tuner.give_up(error)

    def _write_profile(self) -> None:
        tuners = [one for one in self._tuners.values() if one.controller.first and one.is_on_first_rank]
        if self.options.out and tuners:
            tuner = max(tuners, key=lambda one: (one.trains, one.stopwatch.loop_seconds))
            try:
                write_profile(self.options, tuner, self.caches.bytes_for(tuner))
            except AutotuneError as error:
                say(str(error))

    def _finish(self) -> None:
        tuners = [one for one in self._tuners.values() if one.stopwatch.batches and one.is_on_first_rank]
        if not tuners:
            return
        with contextlib.suppress(Exception):  # the job's exit code and its last words are its own
            for tuner in tuners:
                tuner.judge_last_trial()
                tuner.save()
                if tuner.known.is_seeded:
                    tuner.news.of_seeding()
            self._write_profile()
            say("\n".join([summary(self.options, time.time(), self.timeline, tuners), *self.caches.lines(tuners)]))
            if self.options.out and any(one.controller.first for one in tuners):
                say(f"wrote {self.options.out}")
            elif self.options.out:
                say("the job was too short to measure: no profile")


def _follows(tuner: LiveTuner, loader: Any) -> bool:
    """Whether it has that tuner's dataset, or takes the place of its loader with another subset of that."""
    if tuner.source() is loader.dataset:
        return True
    return (
        tuner.loader() is None and tuner.knows(loader.dataset) and tuner.trains == origins.looks_like_training(loader)
    )
