"""`autotune.wrap`."""

import copy
import functools
import os
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from autotune.dataset.summary import summarize
from autotune.errors import AutotuneError
from autotune.findings.finding import Finding
from autotune.job import origins
from autotune.job.fixed import adopt
from autotune.job.live import job
from autotune.job.live.options import Options
from autotune.job.record import Once, attach, warn
from autotune.job.support import base_loader, holds_an_iterator, is_hosted, why_unchangeable
from autotune.loading.device import checked_device
from autotune.loading.recipe import Recipe
from autotune.profile.model import Profile
from autotune.profile.staleness import warn_if_other_machine, warn_if_other_workload

_Loader = TypeVar("_Loader", bound=DataLoader[Any])


def wrap(
    loader: _Loader,
    profile: Profile | str | os.PathLike[str] | None = None,
    *,
    device: torch.device | str | int | None = None,
) -> _Loader:
    """A copy of `loader` that runs under `profile`, or tunes itself without one.

    A loader that we don't understand comes back with a warning.
    With `device`, batches arrive on it, copied one batch ahead.
    """
    if not isinstance(loader, Iterable) or type(loader).__module__ == "builtins":
        raise AutotuneError(f"wrap() needs a torch DataLoader as its first argument, not {type(loader).__name__}.")
    if not isinstance(profile, Profile | None):
        from autotune.profile.file import load_profile

        profile = load_profile(profile)
    profile = profile and replace(profile)  # its dictionaries may have been edited since they were checked
    target = None if device is None else checked_device(device)
    finding = why_unchangeable(base_loader(loader) if isinstance(loader, DataLoader) else loader)
    if finding and not (profile or target) and is_hosted(loader) and vars(loader).get("_iterator") is None:
        finding = None
    if finding is None and holds_an_iterator(loader):
        finding = Finding("already_iterating", type=type(loader).__name__)
    if finding and target:
        raise AutotuneError(f"Cannot deliver to {target}: {finding.cause}. Call autotune.to_device on each batch.")
    if finding:
        Once(warn, "the loader is left as it is")(finding)
        return loader
    if profile is None:
        return _tuning_itself(_copied(loader), target)
    if profile.machine:
        warn_if_other_machine(profile, _this_machine())
    warn_if_other_workload(profile, summarize(base_loader(loader)))
    wrapped = _copied(loader)
    adopt(base_loader(wrapped), profile, "the loader", device=target)
    return wrapped


def _tuning_itself(loader: _Loader, device: torch.device | None) -> _Loader:
    from autotune.state import state_folder

    base = base_loader(loader)
    if "AUTOTUNE_LAUNCH" in os.environ or (device and Recipe.of_loader(base).fetching.is_stream):
        adopt(base, Profile(), "the loader", device=device)  # a search does its own tuning, and a stream gets none
        return loader
    job.install(Options(began=time.time(), state_folder=str(state_folder())), every_loader=False)
    origins.note_origin(base)
    vars(base)["_iterator"] = None
    attach(base, record=job.LiveRecord(device))
    return loader


@functools.cache
def _this_machine() -> dict[str, Any]:
    from autotune.probe.machine import probe_machine

    return probe_machine().to_dict()


def _copied(loader: _Loader) -> _Loader:
    # Not copy.copy, which accelerate's loaders answer by building a new one.
    clone = object.__new__(type(loader))
    vars(clone).update(vars(loader))
    if base_loader(loader) is not loader:
        vars(clone)["base_dataloader"] = copy.copy(base_loader(loader))
    origins.note_copy(base_loader(clone), base_loader(loader))
    return clone
