"""How a loader is to be fed."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import methodcaller

import torch

from autotune.cache.caches import Cache
from autotune.dataset.fetching import Fetch, Fetching
from autotune.tuning.settings import Settings


@dataclass
class Plan:
    """The settings to load with, and all that a feed needs beside them."""

    settings: Settings
    # The user's own settings: what the feed must behave like, and what it goes back to.
    original: Settings
    # What loads a batch for real, where a profile changes the workers that the user's loader has.
    unchecked: Settings | None = None
    start_method: str | None = None
    device: torch.device | None = None
    # Pin only once the first steps have shown free VRAM.
    pin_needs_headroom: bool = False
    # Where the user pinned, their batches must stay as torch's function makes them.
    pins_like_torch: bool = False
    cache: Cache | None = None
    # Trials watch the fetching through this, in whichever process or thread does it.
    instrument: Callable[[Fetching], Fetch] = methodcaller("start")

    @property
    def real(self) -> Settings:
        """The settings under which a batch is no guess."""
        return self.unchecked or self.original
