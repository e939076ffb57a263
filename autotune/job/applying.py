"""`autotune run --profile`, inside the command: the profile goes onto the training loader before its first batch."""

import atexit
from typing import Any

from torch.utils.data import DataLoader

from autotune.dataset.summary import summarize
from autotune.job import origins
from autotune.job.fixed import adopt
from autotune.job.record import Once
from autotune.job.support import why_unchangeable
from autotune.job.watching import say, watch_loaders
from autotune.model.findings import Finding
from autotune.profile.model import Profile
from autotune.profile.staleness import warn_if_other_workload


def install(profile: Profile) -> None:
    applier = _Applier(profile)
    watch_loaders(applier.consider)
    atexit.register(applier.report_if_unused)


class _Applier:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._applied = False

    def consider(self, loader: Any) -> None:
        is_known = isinstance(loader, DataLoader)
        if vars(loader).get("_autotune_applied") or (is_known and not self._is_training_loader(loader)):
            return
        name = f"the loader at {origins.origin_of(loader)}" if origins.origin_of(loader) else "a loader"
        if is_known:
            vars(loader)["_autotune_applied"] = self._applied = True
        if finding := why_unchangeable(loader):
            Once(say, f"{name} is left as it is")(finding)
            return
        warn_if_other_workload(self._profile, summarize(loader))
        say(f"{name} uses {adopt(loader, self._profile, name, say).describe()}")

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

    def report_if_unused(self) -> None:
        if origins.made and not self._applied:
            places = ", ".join(sorted({str(made[0]) for made in origins.made.values()}))
            say(str(Finding("profile_not_applied", places=places)))
