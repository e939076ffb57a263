"""A profile's answer, in the values that one trainer can take."""

import math
from dataclasses import dataclass
from typing import Any

from autotune.errors import AutotuneError
from autotune.export.description import Trainer
from autotune.profile import unvalidated
from autotune.profile.model import Profile
from autotune.tuning.settings import TORCH_DEFAULT_PREFETCH

# SAM-RFI's advice. The rest is for the model, the workers and the system.
_CACHE_SHARE_OF_RAM = 0.75


@dataclass(frozen=True)
class Answer:
    """The values to export, with what had to be corrected in them."""

    values: dict[str, Any]  # by setting; a hand-written profile may leave some out
    notes: tuple[str, ...] = ()


def number_in(section: Any, key: str) -> float:
    """Return a positive number from a part of a file that nothing validates, or 0."""
    return unvalidated.positive(unvalidated.mapping(section).get(key)) or 0


def cache_budget_gb(profile: Profile) -> float:
    return number_in(profile.pipeline, "cache_ram_gb") or number_in(profile.evidence, "advice_cache_ram_gb")


def loader_answer(profile: Profile, trainer: Trainer, *, least_workers: int, current_workers: Any = None) -> Answer:
    """Return the profile's `loader`, completed and corrected so that torch accepts the combination."""
    values = dict(profile.loader)
    if not values and not (trainer.can_cache and cache_budget_gb(profile)):
        raise AutotuneError(
            "the profile has no `loader` settings to export. Add them, or use its `pipeline` through `autotune run`."
        )
    notes: tuple[str, ...] = ()
    if values.get("num_workers") == 0 and least_workers:
        values["num_workers"] = least_workers
        notes = (f"The profile asks for no workers, but {trainer.name} needs at least {least_workers} here.",)
    workers = values.get("num_workers", current_workers)
    if workers == 0:
        if values.get("prefetch_factor") or values.get("persistent_workers"):
            notes = ("Prefetch and persistence need workers, and neither the profile nor the config has any.",)
        values.update(prefetch_factor=None, persistent_workers=False)
    elif workers and values.get("prefetch_factor", 0) is None:
        values["prefetch_factor"] = TORCH_DEFAULT_PREFETCH
    return Answer(values, notes)


def cache_answer(profile: Profile, validation_gb: float) -> Answer:
    """Return the cache budget, less what a validation cache takes of the same share of RAM."""
    budget = cache_budget_gb(profile)
    if not budget:
        return Answer({})
    known = [ram for key in ("ram_gb", "ram_available_gb") if (ram := number_in(profile.machine, key))]
    share, whose = budget, ""
    if known:
        share = _CACHE_SHARE_OF_RAM * min(known) / (number_in(profile.machine, "ranks") or 1)
        whose = f", {_CACHE_SHARE_OF_RAM:.0%} of the RAM of a process"
    fitted = math.floor(round(min(budget, share - validation_gb) * 1000, 3)) / 1000
    reason = f"all caches together get {share:g} GB{whose}"
    if validation_gb:
        reason += f", and validation's takes {validation_gb:g} GB"
    if fitted <= 0:  # a budget of 0 would also switch off the trainer's own small cache
        return Answer({}, (f"The cache budget was not written: {reason}. Lower that, then export again.",))
    values = {"cache_ram_gb": int(fitted) if fitted.is_integer() else fitted}
    if budget - fitted < 0.001:
        return Answer(values)
    return Answer(values, (f"The cache budget is {fitted:g} GB, not the profile's {budget:g}: {reason}.",))
