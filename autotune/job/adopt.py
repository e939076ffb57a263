"""Making a loader object iterate by a plan, whatever its class."""

import inspect
import multiprocessing
import sys
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from autotune.errors import AutotuneError
from autotune.job.iterator import FeedIterator
from autotune.loading.cache import open_cache, why_uncacheable
from autotune.loading.pinning import can_pin, vram_can_spill
from autotune.loading.plan import Plan, attach_tag, plan_of, tagged_origin
from autotune.model.settings import LOADER_KEYS, Settings
from autotune.profile.model import Profile

_torch_get_iterator = DataLoader._get_iterator


def base_loader(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The loader that does the work: accelerate's hold a plain one."""
    base: DataLoader[Any] = vars(loader).get("base_dataloader", loader)
    return base


def why_unchangeable(loader: DataLoader[Any]) -> str | None:
    name = type(loader).__name__
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        return (
            f"{name} is stateful, and its saved state would not load under other worker settings. "
            "Tune with a plain DataLoader, then give its settings to a run that starts from scratch."
        )
    if type(loader)._get_iterator is not DataLoader._get_iterator:
        return f"{name} makes its own iterator. Tune with a plain DataLoader, then pass `**profile.loader` to it."
    return None


def is_datapipe(dataset: Any) -> bool:
    return isinstance(dataset, IterDataPipe | MapDataPipe)


def adopt(loader: DataLoader[Any], profile: Profile, device: torch.device | None = None) -> list[str]:
    """Change `loader` in place. Returns a sentence for each part of the profile that had to be left out."""
    earlier, origin = plan_of(loader), tagged_origin(loader)
    original = earlier.original if earlier else Settings.of_loader(loader)
    settings, caveats = _feasible(loader, original, profile)
    start_method = _start_method(profile, caveats)
    plan = Plan(
        settings,
        original,
        start_method=start_method,
        device=device,
        pin_needs_headroom=(
            settings.pin_memory and vram_can_spill() and can_pin() and profile.options.get("pin_memory") != "allow"
        ),
        cache=open_cache(loader.dataset, settings.cache_ram_gb) if settings.cache_ram_gb else None,
    )
    # Set directly, because torch locks `persistent_workers`. Frameworks read these to rebuild the loader.
    vars(loader).update({key: getattr(settings, key) for key in LOADER_KEYS}, _iterator=None)
    vars(loader).pop("_autotune_has_iterated", None)
    if not settings.num_workers:
        loader.multiprocessing_context = None
        loader.timeout = 0
    elif start_method:
        loader.multiprocessing_context = start_method
    torch_does_it_alone = (settings == original or is_datapipe(loader.dataset)) and device is None
    keep_plan = plan.pin_needs_headroom or not torch_does_it_alone
    attach_tag(loader, plan=plan if keep_plan else None, origin=origin)
    _update_lightnings_notes(loader)
    return caveats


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


def _feasible(loader: DataLoader[Any], original: Settings, profile: Profile) -> tuple[Settings, list[str]]:
    settings = original.overlaid(profile.loader, None if is_datapipe(loader.dataset) else profile.pipeline)
    caveats = []
    if settings.threads and isinstance(loader.dataset, IterableDataset):
        raise AutotuneError(
            "Thread workers need a map-style dataset, and this one is a stream. "
            "Set `pipeline.worker_kind` to process, or run `autotune search` on this workload."
        )
    if settings.cache_ram_gb and (reason := why_uncacheable(loader.dataset)):
        caveats.append(f"autotune is not caching: {reason}")
        settings = settings.updated(cache_ram_gb=0)
    if profile.options.get("pin_memory") == "never":
        settings = settings.updated(pin_memory=False)
    return settings, caveats


def _start_method(profile: Profile, caveats: list[str]) -> str | None:
    method: str | None = profile.options.get("start_method")
    if method and method not in multiprocessing.get_all_start_methods():
        caveats.append(f"The profile's start method, {method}, does not exist on {sys.platform}; using the default.")
        return None
    return method


def planned_iterator(loader: DataLoader[Any]) -> Any:
    if (plan := plan_of(loader)) is None:
        return _torch_get_iterator(loader)
    # The caller may have assigned `num_workers` and the like since, as any DataLoader allows.
    settings = plan.settings.updated(**{key: getattr(loader, key) for key in LOADER_KEYS})
    first_epoch = not vars(loader).get("_autotune_has_iterated")
    vars(loader)["_autotune_has_iterated"] = True
    return FeedIterator(loader, replace(plan, settings=settings), first_epoch=first_epoch)


# On the class, so that subclasses and rebuilt copies follow their tag. Untagged loaders get torch's iterator.
DataLoader._get_iterator = planned_iterator  # type: ignore[method-assign,assignment]
