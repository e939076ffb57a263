"""Applying a profile to a DataLoader."""

import copy
import functools
import os
import warnings
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from autotune.errors import AutotuneError
from autotune.job.adopt import adopt, base_loader, why_unchangeable
from autotune.loading.device import checked_device
from autotune.loading.summary import summarize
from autotune.profile.model import Profile
from autotune.profile.staleness import warn_if_other_machine, warn_if_other_workload

_Loader = TypeVar("_Loader", bound=DataLoader[Any])


def wrap(
    loader: _Loader, profile: Profile | str | os.PathLike[str], *, device: torch.device | str | int | None = None
) -> _Loader:
    """A copy of `loader` that runs under `profile` and yields the same samples in the same order.

    With `device`, batches arrive on it, copied one batch ahead.
    """
    if not isinstance(loader, DataLoader):
        raise AutotuneError(f"wrap() needs a torch DataLoader as its first argument, not {type(loader).__name__}.")
    if not isinstance(profile, Profile):
        from autotune.profile.file import load_profile

        profile = load_profile(profile)
    profile = replace(profile)  # its dictionaries may have been edited since they were checked
    if reason := why_unchangeable(base_loader(loader)):
        raise AutotuneError(f"Cannot wrap this loader: {reason}")
    if any(isinstance(held, torch.utils.data.dataloader._BaseDataLoaderIter) for held in _own_attributes(loader)):
        raise AutotuneError(
            f"Cannot wrap this loader: {type(loader).__name__} has already started an iterator of its own. "
            "Pass `**profile.loader` to its constructor, or use `autotune run`."
        )
    if profile.machine:
        warn_if_other_machine(profile, _this_machine())
    warn_if_other_workload(profile, summarize(base_loader(loader)))

    wrapped = _copied(loader)
    for caveat in adopt(base_loader(wrapped), profile, None if device is None else checked_device(device)):
        warnings.warn(caveat, stacklevel=2)
    return wrapped


@functools.cache
def _this_machine() -> dict[str, Any]:
    from autotune.probe.machine import probe_machine

    return probe_machine().to_dict()


def _own_attributes(loader: DataLoader[Any]) -> list[Any]:
    return [value for name, value in vars(loader).items() if name != "_iterator"]


def _copied(loader: _Loader) -> _Loader:
    # Not copy.copy, which accelerate's loaders answer by building a new one.
    clone = object.__new__(type(loader))
    vars(clone).update(vars(loader))
    if base_loader(loader) is not loader:
        vars(clone)["base_dataloader"] = copy.copy(base_loader(loader))
    return clone
