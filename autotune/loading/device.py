"""Moving batches to a device."""

import inspect
from collections import deque
from functools import partial
from typing import Any

import torch

from autotune.errors import AutotuneError
from autotune.loading.batches import map_tensors, tensors_in
from autotune.loading.prefetcher import Ahead
from autotune.loading.recipe import Ticket
from autotune.loading.source import Source


def to_device(batch: Any, device: torch.device | str | int) -> Any:
    """`batch` with every tensor on `device`, also inside dataclasses and plain objects. Its type is kept."""
    target = checked_device(device)
    # Only CUDA orders a non-blocking copy before the kernels that read it.
    non_blocking = target.type == "cuda"

    def own_to(value: Any) -> Any:
        if not callable(getattr(type(value), "to", None)):
            return NotImplemented
        takes_flag = non_blocking and "non_blocking" in inspect.signature(value.to).parameters
        moved = value.to(target, non_blocking=True) if takes_flag else value.to(target)
        return value if moved is None else moved

    return map_tensors(batch, lambda tensor: tensor.to(target, non_blocking=non_blocking), own_to)


def checked_device(device: torch.device | str | int) -> torch.device:
    try:
        target = torch.device(device)
    except (RuntimeError, TypeError):
        raise AutotuneError(f"{device!r} is not a device here. Use one such as 'cuda', 'cuda:1' or 'cpu'.") from None
    if target.type == "cuda" and not torch.cuda.is_available():
        raise AutotuneError(f"Cannot use {target}: torch sees no CUDA device. Check `autotune probe`, or use 'cpu'.")
    return target


class OnDevice:
    """Copies one batch ahead; with CUDA on a side stream, so that the copy overlaps the step's kernels."""

    def __init__(self, source: Source, device: torch.device, *, load_in_caller: bool) -> None:
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None
        copy = partial(_copy, device=self._side.device if self._side else device, side=self._side)
        self._ahead = Ahead(source, 1, copy, load_in_caller=load_in_caller)
        self.lookahead = self._ahead.lookahead

    def begin(self, tickets: deque[Ticket], seeder: torch.Generator | None) -> None:
        self._ahead.begin(tickets, seeder)

    def take(self) -> Any:
        batch = self._ahead.take()
        if self._side is not None:
            compute = torch.cuda.current_stream(self._side.device)
            for tensor in tensors_in(batch):
                if tensor.is_cuda and tensor.layout is torch.strided:
                    tensor.record_stream(compute)  # or its memory could be reused while kernels still read it
        return batch

    def close(self) -> None:
        self._ahead.close()


def _copy(batch: Any, device: torch.device, side: torch.cuda.Stream | None) -> Any:
    if side is None:
        return to_device(batch, device)
    with torch.cuda.stream(side):
        moved = to_device(batch, device)
    # Waiting in this thread stalls no kernel, and keeps the source alive until it has been read.
    side.synchronize()
    return moved
