"""`autotune run --profile`, inside the command: the profile goes onto the training loader before its first batch."""

import atexit
from typing import Any

from torch.utils.data import DataLoader

from autotune.cache.caches import patch_libraries
from autotune.dataset.summary import summarize
from autotune.findings.finding import Finding
from autotune.job import origins, stateful
from autotune.job.fixed import adopt
from autotune.job.record import Once
from autotune.job.support import why_unchangeable
from autotune.job.watching import say, watch_loaders
from autotune.profile.model import Profile, other_loaders
from autotune.profile.staleness import warn_if_other_workload
from autotune.tuning.settings import Settings


def install(profile: Profile) -> None:
    if (profile.pipeline or {}).get("cache_ram_gb"):
        patch_libraries()  # before the script can take hold of a decoder
    applier = _Applier(profile)
    watch_loaders(applier.consider)
    atexit.register(applier.report_if_unused)


class _Applier:
    """Finds the loaders that a profile was searched on, and gives each its settings."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._others = list(other_loaders(profile).values())
        self._applied = False

    def consider(self, loader: Any) -> None:
        is_known, origin = isinstance(loader, DataLoader), origins.origin_of(loader)
        if vars(loader).get("_autotune_applied"):
            return
        profile = next((one for one in self._others if origin and _is_named(origin, one.workload)), self._profile)
        if is_known and profile is self._profile and not self._is_training_loader(loader):
            return
        name = f"the loader at {origin}" if origin else "a loader"
        if is_known:
            vars(loader)["_autotune_applied"] = self._applied = True
        if stateful.is_torchdatas(loader):
            _set_stateful(loader, profile, name)
        elif finding := why_unchangeable(loader):
            Once(say, f"{name} is left as it is")(finding)
        else:
            warn_if_other_workload(profile, summarize(loader))
            say(f"{name} uses {adopt(loader, profile, name, say).describe()}")

    def _is_training_loader(self, loader: DataLoader[Any]) -> bool:
        workload, origin = self._profile.workload, origins.origin_of(loader)
        if origin and str(workload.get("loader_id")).partition(" ")[0] in origins.made:
            return _is_named(origin, workload)
        place = workload.get("loader")
        at_place = [one for made in origins.made.values() for one in made if one.is_at(str(place))]
        if len(at_place) == 1 and "loader_id" not in workload:
            return origin == at_place[0]
        return origins.looks_like_training(loader)

    def report_if_unused(self) -> None:
        if origins.made and not self._applied:
            places = ", ".join(sorted({str(made[0]) for made in origins.made.values()}))
            say(str(Finding("profile_not_applied", places=places)))


def _is_named(origin: origins.Origin, workload: dict[str, Any]) -> bool:
    key, _, position = str(workload.get("loader_id")).partition(" ")
    number, _, count = position.partition("/")
    is_sibling = number.isdigit() and count.isdigit() and origin.number % max(1, int(count)) != int(number)
    return origin.key == key and not is_sibling


def _set_stateful(loader: Any, profile: Profile, name: str) -> None:
    """It keeps its own iterator, so only torch's settings apply, and only where no saved state says otherwise."""
    own = Settings.of_loader(loader)
    settings = own.overlaid(profile.loader, None)
    if stateful.workers_to_resume(loader) not in (None, settings.num_workers) or (
        own.num_workers and not settings.num_workers
    ):
        Once(say, f"{name} is left as it is")(Finding("stateful_loader", type=type(loader).__name__))
        return
    vars(loader).update(settings.section())
    say(f"{name} uses {settings.describe()}. Its saved state needs that worker count, so resume with it too.")
