"""Making a loader follow a profile's fixed settings."""

import inspect
import multiprocessing
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from autotune.cache.caches import Cache, open_cache
from autotune.cache.place import OFF_VARIABLE
from autotune.findings.finding import Finding
from autotune.job.iterator import CheckedIterator, StreamLender, UncheckedIterator
from autotune.job.profile_tuner import ProfileTuner
from autotune.job.record import Once, Record, attach, record_of, warn
from autotune.loading import pinning
from autotune.loading.feed import Feed
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.loading.state import LoaderState
from autotune.profile.model import Profile
from autotune.tuning.settings import LOADER_KEYS, Settings

# The first shows whether samples can be kept whole.
_BATCHES_TO_CACHE_SOMETHING = 2


class FixedRecord(Record):
    """A loader's profile, and the tuner that follows it."""

    def __init__(self, plan: Plan, name: str, say: Callable[[str], None] = warn) -> None:
        self.plan = plan
        self.name = name
        self._tell = Once(say, name)
        self.tuner = ProfileTuner(name, plan, say)
        self._lender = StreamLender()
        self._stream_state = LoaderState(Once(say, f"{name} goes on as you set it up"), Once(say, f"{name}: warning"))

    def __reduce__(self) -> tuple[Any, ...]:
        return FixedRecord, (self.plan, self.name)

    def keeps_its_iterator(self, loader: DataLoader[Any]) -> bool:
        is_torchs_iterator = Recipe.of_loader(loader).fetching.is_datapipe
        return self.plan.original.persistent_workers and (not is_torchs_iterator or super().keeps_its_iterator(loader))

    def new_iterator(self, loader: DataLoader[Any]) -> Any:
        plan, recipe = self.plan, Recipe.of_loader(loader)
        # Any DataLoader lets its `num_workers` and the like be assigned. Those values are then the user's own.
        assigned = {key: value for key in LOADER_KEYS if (value := getattr(loader, key)) != getattr(plan.settings, key)}
        if assigned:
            plan = replace(plan, settings=plan.settings.updated(**assigned), original=plan.original.updated(**assigned))
        torch_does_it_alone = plan.settings == plan.original and not (plan.device or plan.pin_needs_headroom)
        if torch_does_it_alone or (recipe.fetching.is_datapipe and not plan.device):
            return None
        if isinstance(plan.cache, Cache):
            self._mind_the_cache(plan.cache, loader.dataset)
        if recipe.fetching.is_datapipe:
            plan = replace(plan, original=plan.settings)
        if recipe.fetching.is_stream and plan.settings.persistent_workers and not plan.original.processes:
            return self._lender.iterator(loader, Feed(recipe, plan, self._stream_state))
        if recipe.fetching.is_stream or recipe.fetching.is_datapipe:
            return UncheckedIterator(loader, Feed(recipe, plan, self._stream_state))
        return CheckedIterator(loader, self.tuner.feed(recipe, plan), self.tuner)

    def _mind_the_cache(self, cache: Cache, dataset: Any) -> None:
        batches = self.tuner.known.state.counters.batches + self._stream_state.counters.batches
        if batches >= _BATCHES_TO_CACHE_SOMETHING and not cache.held_bytes:
            self._tell(cache.why_empty(dataset), "not caching")


def _cache_for(dataset: Any, ram_gb: float) -> Cache | None:
    if not ram_gb or os.environ.get(OFF_VARIABLE):
        return None
    return open_cache(dataset, ram_gb, keeps_functions=True)


def adopt(
    loader: DataLoader[Any],
    profile: Profile,
    name: str,
    say: Callable[[str], None] = warn,
    device: torch.device | None = None,
) -> Settings:
    """Change `loader` in place. Each part of the profile that has to be left out gets a line."""
    earlier = record_of(loader)
    if isinstance(earlier, FixedRecord):
        original = earlier.plan.original
    else:
        original = Settings.of_loader(loader)
    tell = Once(say, name)
    settings = _feasible(loader, original, profile, tell)
    start_method = profile.options.get("start_method")
    if start_method and start_method not in multiprocessing.get_all_start_methods():
        tell(Finding("no_such_start_method", method=start_method, platform=sys.platform))
        start_method = None
    is_gated = settings.pin_memory and pinning.vram_can_spill() and profile.options.get("pin_memory") != "allow"
    plan = Plan(
        settings,
        original,
        start_method=start_method,
        device=device,
        pin_needs_headroom=is_gated and pinning.can_pin(),
        pins_like_torch=original.pin_memory,
        cache=_cache_for(loader.dataset, settings.cache_ram_gb),
    )
    # Set directly, because torch locks `persistent_workers`. Frameworks read these to rebuild the loader.
    vars(loader).update({key: getattr(settings, key) for key in LOADER_KEYS}, _iterator=None)
    if not settings.num_workers:
        loader.multiprocessing_context = None
        loader.timeout = 0
    elif start_method:
        loader.multiprocessing_context = start_method
    attach(loader, record=FixedRecord(plan, name, say))
    _update_lightnings_notes(loader)
    return settings


def _feasible(loader: DataLoader[Any], original: Settings, profile: Profile, tell: Once) -> Settings:
    fetching = Recipe.of_loader(loader).fetching
    settings = original.overlaid(profile.loader, None if fetching.is_datapipe else profile.pipeline)
    if settings.threads and fetching.is_stream:
        tell(Finding("threads_on_a_stream"))
        return original
    needs_its_count = settings.processes != original.processes and (fetching.is_stream or not settings.processes)
    is_searched = profile.workload.get("dataset") == type(loader.dataset).__name__
    if loader.worker_init_fn and original.processes and needs_its_count and not is_searched:
        tell(Finding("init_has_other_count", own=original.processes, new=settings.processes))
        settings = settings.updated(num_workers=original.processes, worker_kind="process")
    if fetching.is_stream and max(1, settings.processes) != max(1, original.processes):
        tell(Finding("stream_count_changed", own=original.processes, new=settings.processes))
    if profile.options.get("pin_memory") == "never":
        return settings.updated(pin_memory=False)
    return settings


def _update_lightnings_notes(loader: DataLoader[Any]) -> None:
    """Lightning rebuilds a loader from the arguments that it saw the constructor get, not from its attributes."""
    notes = vars(loader)
    if "__pl_saved_kwargs" not in notes:
        return
    parameters = inspect.signature(type(loader).__init__).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    names = [*LOADER_KEYS, "timeout", "multiprocessing_context"]
    if takes_any or all(name in parameters for name in names):
        new = {name: getattr(loader, name) for name in names}
        positional = zip(notes["__pl_saved_arg_names"], notes["__pl_saved_args"], strict=False)
        first = tuple(new.pop(name, value) for name, value in positional)
        notes["__pl_saved_args"] = first + tuple(notes["__pl_saved_args"][len(first) :])
        notes["__pl_saved_kwargs"] = {**notes["__pl_saved_kwargs"], **new}
