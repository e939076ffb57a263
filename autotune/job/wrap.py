"""`autotune.wrap`."""

import copy
import functools
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from autotune.dataset.summary import summarize
from autotune.errors import AutotuneError
from autotune.job.fixed import adopt
from autotune.job.record import Once, warn
from autotune.job.support import base_loader, holds_an_iterator, why_unchangeable
from autotune.loading.device import checked_device
from autotune.model.findings import Finding
from autotune.profile.model import Profile
from autotune.profile.staleness import warn_if_other_machine, warn_if_other_workload

_Loader = TypeVar("_Loader", bound=DataLoader[Any])


def wrap(
    loader: _Loader, profile: Profile | str | os.PathLike[str], *, device: torch.device | str | int | None = None
) -> _Loader:
    """A copy of `loader` that runs under `profile`. A loader that we don't understand comes back with a warning.

    With `device`, batches arrive on it, copied one batch ahead.
    """
    if not isinstance(loader, Iterable) or type(loader).__module__ == "builtins":
        raise AutotuneError(f"wrap() needs a torch DataLoader as its first argument, not {type(loader).__name__}.")
    if not isinstance(profile, Profile):
        from autotune.profile.file import load_profile

        profile = load_profile(profile)
    profile = replace(profile)  # its dictionaries may have been edited since they were checked
    target = None if device is None else checked_device(device)
    finding = why_unchangeable(base_loader(loader) if isinstance(loader, DataLoader) else loader)
    if finding is None and holds_an_iterator(loader):
        finding = Finding("already_iterating", type=type(loader).__name__)
    if finding and target:
        raise AutotuneError(f"Cannot deliver to {target}: {finding.cause}. Call autotune.to_device on each batch.")
    if finding:
        Once(warn, "the loader is left as it is")(finding)
        return loader
    if profile.machine:
        warn_if_other_machine(profile, _this_machine())
    warn_if_other_workload(profile, summarize(base_loader(loader)))
    wrapped = _copied(loader)
    adopt(base_loader(wrapped), profile, "the loader", device=target)
    return wrapped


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
    return clone
