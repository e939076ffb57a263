"""What happens to a loaded batch on its way to the trainer: pinning, and the copy to a device."""

from functools import cached_property
from typing import Any

from torch.utils.data._utils.pin_memory import pin_memory as pin_as_torch_does

from autotune.loading import captures, pinned_blocks, pinning
from autotune.loading.device import DeviceCopier
from autotune.loading.plan import Plan
from autotune.tuning.settings import Settings

_INLINE_PINNED = Settings(pin_memory=True)


class Finisher:
    """Pins a batch and copies it to a device, as the plan asks."""

    def __init__(self, plan: Plan) -> None:
        self._gate = pinning.shared_gate() if plan.pin_needs_headroom else None
        self._pins_like_torch = plan.pins_like_torch
        self._copier = DeviceCopier(plan.device) if plan.device else None

    def works_apart(self, settings: Settings) -> bool:
        """In a thread of its own, ahead of the trainer."""
        is_apart = self._copier is not None or (self._pins(settings) and settings != _INLINE_PINNED)
        if is_apart:
            captures.follow()
        return is_apart

    def count_step(self) -> None:
        if self._gate:
            self._gate.count_step()

    def finish(self, batch: Any, settings: Settings) -> Any:
        if self._pins(settings):
            batch = self._pinned(batch, settings)
        if self._copier:
            return self._copier.copy(batch)
        return batch

    def _pinned(self, batch: Any, settings: Settings) -> Any:
        if self._gate:
            return self._gate.pin(batch)
        if settings.stock or self._pins_like_torch:
            return pin_as_torch_does(batch)
        return pinning.pin(batch)

    def hand_to_trainer(self, batch: Any, settings: Settings) -> None:
        if self._copier:
            self._copier.hand_to_trainer(batch)
        elif self._pins(settings) and not self._pins_like_torch:
            pinned_blocks.shared.lend(batch)

    def _pins(self, settings: Settings) -> bool:
        return settings.pin_memory and self._can_pin

    @cached_property
    def _can_pin(self) -> bool:
        return pinning.can_pin()
