"""`autotune run`, inside the command: the profile goes onto the training loader before its first batch."""

import atexit
import functools
import json
import os
import sys
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from autotune.errors import AutotuneError
from autotune.hook.foreign import watch_foreign_iterators
from autotune.hook_environment import PROFILE_VARIABLE
from autotune.job import origins
from autotune.job.adopt import adopt, planned_iterator, why_unchangeable
from autotune.loading.plan import plan_of
from autotune.loading.summary import summarize
from autotune.model.settings import Settings
from autotune.profile.model import Profile
from autotune.profile.staleness import warn_if_other_workload


def install() -> None:
    applier = _Applier(Profile(**json.loads(os.environ[PROFILE_VARIABLE])))
    origins.record_origins()
    iterate = DataLoader.__iter__

    # Both: __iter__ reads `persistent_workers` before asking for an iterator, and some subclasses bypass it.
    @functools.wraps(iterate)
    def apply_and_iterate(loader: DataLoader[Any]) -> Any:
        applier.consider(loader)
        return iterate(loader)

    def apply_and_get_iterator(loader: DataLoader[Any]) -> Any:
        applier.consider(loader)
        return planned_iterator(loader)

    DataLoader.__iter__ = apply_and_iterate  # type: ignore[method-assign]
    DataLoader._get_iterator = apply_and_get_iterator  # type: ignore[method-assign,assignment]
    watch_foreign_iterators(lambda _iterator, loader: applier.consider(loader))
    atexit.register(applier.report_if_unused)


class _Applier:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._said: set[str] = set()
        self._applied = False

    def consider(self, loader: DataLoader[Any]) -> None:
        if getattr(loader, "is_autotunes_own", False) or vars(loader).get("_autotune_applied") or get_worker_info():
            return
        if not self._is_training_loader(loader):
            return
        vars(loader)["_autotune_applied"] = self._applied = True
        place = origins.origin_of(loader) or "an unknown place"
        if reason := why_unchangeable(loader):
            self._say(f"the training loader is left as it is: {reason}")
            return
        warn_if_other_workload(self._profile, summarize(loader))
        try:
            for caveat in adopt(loader, self._profile):
                self._say(caveat)
        except AutotuneError as error:
            self._say(f"the loader at {place} is left as it is: {error}")
            return
        live = plan.settings if (plan := plan_of(loader)) else Settings.of_loader(loader)
        self._say(f"the loader at {place} uses {live.describe()}")

    def _is_training_loader(self, loader: DataLoader[Any]) -> bool:
        workload, origin = self._profile.workload, origins.origin_of(loader)
        key, _, position = str(workload.get("loader_id")).partition(" ")
        if origin and key in origins.made:
            number, _, count = position.partition("/")
            is_sibling = number.isdigit() and count.isdigit() and origin.number % max(1, int(count)) != int(number)
            return origin.key == key and not is_sibling
        place = workload.get("loader")
        at_place = [one for made in origins.made.values() for one in made if one.is_at(str(place))]
        if len(at_place) == 1 and "loader_id" not in workload:
            return origin == at_place[0]
        return origins.looks_like_training(loader)

    def _say(self, text: str) -> None:
        is_first_rank = not (torch.distributed.is_available() and torch.distributed.is_initialized()) or (
            torch.distributed.get_rank() == 0
        )
        if is_first_rank and text not in self._said:
            self._said.add(text)
            print(f"autotune: {text}", file=sys.stderr, flush=True)

    def report_if_unused(self) -> None:
        if self._applied or not origins.made:
            return
        places = ", ".join(sorted({str(made[0]) for made in origins.made.values()}))
        remedy = f"Name the training loader in the profile, as `workload: {{loader: FILE:LINE}}`. Seen: {places}."
        self._say(f"the profile was not applied. {remedy}")
