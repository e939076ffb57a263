"""How a loader is to be fed, and the tag that carries that on the loader."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

from autotune.loading.cache_store import CacheStore
from autotune.loading.recipe import Fetch, Fetching
from autotune.model.settings import Settings


@dataclass(frozen=True)
class Plan:
    settings: Settings
    # The user's own settings, whose order of samples is kept.
    original: Settings
    start_method: str | None = None
    device: torch.device | None = None
    # Pin only once the first steps have shown free VRAM.
    pin_needs_headroom: bool = False
    cache: CacheStore | None = None
    # Trials watch the fetching through this, in whichever process or thread does it.
    instrument: Callable[[Fetching], Fetch] = Fetching.start


class Tag(float):
    """A loader's `timeout`, with our notes attached.

    Lightning and accelerate rebuild a loader from its constructor arguments. This one they pass on
    untouched, and it still equals the user's value.
    """

    dataset: Any
    plan: Plan | None
    origin: Any

    def __setstate__(self, state: dict[str, Any]) -> None:
        import_module("autotune.job.adopt")  # a loader sent to a new process needs it to follow its tag
        vars(self).update(state)


def plan_of(loader: Any) -> Plan | None:
    return None if (tag := _tag_of(loader)) is None else tag.plan


def tagged_origin(loader: Any) -> Any:
    return None if (tag := _tag_of(loader)) is None else tag.origin


def _tag_of(loader: Any) -> Tag | None:
    tag = getattr(loader, "timeout", None)
    if not isinstance(tag, Tag):
        return None
    # accelerate wraps a stream in a shard of it. Any other dataset has only borrowed the timeout.
    dataset = loader.dataset
    is_shard = type(dataset).__module__.startswith("accelerate") and getattr(dataset, "dataset", None) is tag.dataset
    return tag if dataset is tag.dataset or is_shard else None


def attach_tag(loader: Any, *, plan: Plan | None = None, origin: Any = None) -> None:
    tag = Tag(loader.timeout)
    tag.dataset, tag.plan, tag.origin = loader.dataset, plan, origin
    loader.timeout = tag
