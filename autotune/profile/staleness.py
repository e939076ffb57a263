"""Noticing that a profile was made on other hardware or for another workload."""

import textwrap
import warnings
from collections.abc import Mapping
from typing import Any

from autotune.profile.model import Profile
from autotune.profile.unvalidated import positive

# The search's worker counts are about this far apart, so a smaller difference would not change its answer.
_MATERIAL_RATIO = 1.25


def warn_if_other_machine(profile: Profile, here: dict[str, Any]) -> None:
    """Compare with `here`, a `Machine.to_dict()`. What either side does not state, or states oddly, is left out."""
    then = profile.machine
    differences = []
    if (old := _system(then)) and (new := _system(here)) and old != new:
        differences.append(f"{old} then, {new} now")
    for key, label in (("cores", "cores"), ("ram_gb", "GB of RAM")):
        differences += _amount_difference(then, here, key, label)
    differences += _gpu_difference(then.get("gpus"), here.get("gpus"))
    if differences:
        message = (
            f"This profile was made for another machine ({'; '.join(differences)}). Its settings may be slow or too"
            " large here. Run `autotune search` on this machine."
        )
        warnings.warn(textwrap.fill(message, 70), stacklevel=2)


def warn_if_other_workload(profile: Profile, here: Mapping[str, Any]) -> None:
    """Compare with `here`, which summarises the live loader."""
    then = profile.workload
    differences = [
        f"{label} {then[key]} then, {here[key]} now"
        for key, label in (("dataset", "dataset"), ("batch_size", "batch size"))
        if then.get(key) and here.get(key) and then[key] != here[key]
    ]
    old, new = positive(then.get("samples")), positive(here.get("samples"))
    if old and new and _far_apart(old, new):
        differences.append(f"{old:.0f} samples then, {new:.0f} now")
    if differences:
        message = (
            f"This profile was made for another workload ({'; '.join(differences)}). Its settings were neither timed"
            " nor checked on this one. Run `autotune search` again."
        )
        warnings.warn(textwrap.fill(message, 70), stacklevel=3)


def _system(machine: Mapping[str, Any]) -> str | None:
    name = machine.get("os")
    if not isinstance(name, str):
        return None
    if machine.get("wsl") is True:
        return "WSL"
    return name


def _amount_difference(then: Mapping[str, Any], here: Mapping[str, Any], key: str, label: str) -> list[str]:
    old, new = positive(then.get(key)), positive(here.get(key))
    if not old or not new:
        return []
    # Workers are counted per rank, so one rank's share is what must match.
    old_ranks, new_ranks = (max(1, positive(machine.get("ranks")) or 1) for machine in (then, here))
    old, new = old / old_ranks, new / new_ranks
    if not _far_apart(old, new):
        return []
    if max(old_ranks, new_ranks) > 1:
        label += " a rank"
    return [f"{old:.4g} {label} then, {new:.4g} now"]


def _gpu_difference(then: Any, here: Any) -> list[str]:
    if not all(isinstance(gpus, list) and all(isinstance(gpu, Mapping) for gpu in gpus) for gpus in (then, here)):
        return []
    # Each rank drives one GPU, so their number does not matter.
    old, new = _names(then), _names(here)
    if old and new and not old & new:
        return [f"{', '.join(sorted(old))} then, {', '.join(sorted(new))} now"]
    old_gb, new_gb = (max((positive(gpu.get("vram_gb")) or 0 for gpu in gpus), default=0) for gpus in (then, here))
    if old_gb and new_gb and _far_apart(old_gb, new_gb):
        return [f"{old_gb:.4g} GB of VRAM then, {new_gb:.4g} now"]
    return []


def _names(gpus: list[Mapping[str, Any]]) -> set[str]:
    if not gpus:
        return {"no GPU"}
    return {gpu["name"] for gpu in gpus if isinstance(gpu.get("name"), str)}


def _far_apart(old: float, new: float) -> bool:
    return max(old, new) > _MATERIAL_RATIO * min(old, new)
