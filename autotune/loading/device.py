"""Moving batches to a device."""

import inspect
from typing import Any

import torch

from autotune.errors import AutotuneError
from autotune.handover.batches import map_tensors, tensors_in


def to_device(batch: Any, device: torch.device | str | int) -> Any:
    """`batch` with every tensor on `device`, also inside dataclasses and plain objects. Its type is kept."""
    target = checked_device(device)
    # Only CUDA orders a non-blocking copy before the kernels that read it.
    non_blocking = target.type == "cuda"

    def own_to(value: Any) -> Any:
        if not callable(getattr(type(value), "to", None)):
            return NotImplemented
        takes_flag = non_blocking and "non_blocking" in inspect.signature(value.to).parameters
        if takes_flag:
            moved = value.to(target, non_blocking=True)
        else:
            moved = value.to(target)
        if moved is None:
            return value
        return moved

    return map_tensors(batch, lambda tensor: tensor.to(target, non_blocking=non_blocking), own_to)


def checked_device(device: torch.device | str | int) -> torch.device:
    try:
        target = torch.device(device)
    except (RuntimeError, TypeError):
        raise AutotuneError(f"{device!r} is not a device here. Use one such as 'cuda', 'cuda:1' or 'cpu'.") from None
    if target.type == "cuda" and not torch.cuda.is_available():
        raise AutotuneError(f"Cannot use {target}: torch sees no CUDA device. Check `autotune probe`, or use 'cpu'.")
    return target


class DeviceCopier:
    """With CUDA it copies on a side stream, so that the copy overlaps the step's kernels."""

    def __init__(self, device: torch.device) -> None:
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._device = self._side.device if self._side else device

    def copy(self, batch: Any) -> Any:
        """For a thread that runs ahead of the trainer."""
        if self._side is None:
            return to_device(batch, self._device)
        with torch.cuda.stream(self._side):
            moved = to_device(batch, self._device)
        # Waiting in this thread stalls no kernel, and keeps the source alive until it has been read.
        self._side.synchronize()
        return moved

    def hand_to_trainer(self, batch: Any) -> None:
        if self._side is not None:
            compute = torch.cuda.current_stream(self._device)
            for tensor in tensors_in(batch):
                if tensor.is_cuda and tensor.layout is torch.strided:
                    tensor.record_stream(compute)  # or its memory could be reused while kernels still read it
