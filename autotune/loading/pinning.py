"""Page-locking batches, and the rule for when not to."""

import functools
import platform
import sys
import time
import warnings
from typing import Any

import torch

from autotune.handover.batches import has_tied_parts, map_tensors
from autotune.tuning.settings import LEAST_FREE_VRAM_SHARE

# Optimizer state and the allocator's pools are in place by then, even with some gradient accumulation.
_STEPS_BEFORE_DECIDING = 10
_STEPS_BETWEEN_CHECKS = 100


def can_pin() -> bool:
    return torch.cuda.is_available() or torch.xpu.is_available()


def pin(batch: Any) -> Any:
    """`batch` with its tensors pinned, wherever they sit. An object's own `pin_memory()` goes first."""
    if has_tied_parts(batch):  # which copies would not be
        return batch
    return map_tensors(batch, _pin_tensor, _own_pin)


def _pin_tensor(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cpu and tensor.layout is torch.strided:
        return tensor.pin_memory()
    return tensor


def _own_pin(value: Any) -> Any:
    if not callable(getattr(type(value), "pin_memory", None)):
        return NotImplemented
    pinned = value.pin_memory()
    if pinned is None:
        return value
    return pinned


def release_pinned_memory() -> None:
    """Torch keeps freed blocks locked."""
    if release := getattr(torch.accelerator, "empty_host_cache", getattr(torch._C, "_host_emptyCache", None)):
        release()


def vram_can_spill() -> bool:
    """Windows and WSL move VRAM overflow into system memory, which pinned batches may compete for."""
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


def cuda_devices_in_use() -> list[int]:
    """Those that hold this process's tensors. The current device stays 0 after `model.to("cuda:1")`."""
    if not torch.cuda.is_initialized():
        return []
    current = torch.cuda.current_device()
    if torch.cuda.device_count() == 1:
        return [current]
    used = _with_reserved_memory(int(time.monotonic()))
    return sorted(used, key=lambda index: index != current) or [current]


@functools.lru_cache(1)
def _with_reserved_memory(_second: int) -> list[int]:
    """Torch sorts some 120 statistics for each device's answer, so it is asked once a second."""
    return [index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)]


def training_cuda_device() -> int | None:
    return next(iter(cuda_devices_in_use()), None)


def free_vram_share() -> float | None:
    """The least share of VRAM that stayed free at this process's peak, or None where CUDA is not in use."""
    shares = []
    for device in cuda_devices_in_use():
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        released_bytes = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
        shares.append(max(0, free_bytes - released_bytes) / total_bytes)
    return min(shares, default=None)


class HeadroomGate:
    """Pinning starts once real steps have left enough VRAM free, and stops for good if they no longer do."""

    def __init__(self) -> None:
        self._steps = 0
        self._open = False
        self._refused = False

    def count_step(self) -> None:
        self._steps += 1
        if self._refused or self._steps % _STEPS_BETWEEN_CHECKS != _STEPS_BEFORE_DECIDING:
            return
        share = free_vram_share()
        self._open = share is not None and share >= LEAST_FREE_VRAM_SHARE
        if share is not None and not self._open:
            self._refused = True
            warnings.warn(
                f"autotune is not pinning memory: only {share:.0%} of VRAM stayed free, and on Windows and WSL "
                f"pinning with under {LEAST_FREE_VRAM_SHARE:.0%} free can slow steps many times over. "
                "To pin anyway, set `options.pin_memory: allow` in the profile.",
                stacklevel=2,
            )

    def pin(self, batch: Any) -> Any:
        if self._open:
            return pin(batch)
        return batch


@functools.cache
def shared_gate() -> HeadroomGate:
    """One for the process, since VRAM is, and since an epoch may be shorter than the wait."""
    return HeadroomGate()
