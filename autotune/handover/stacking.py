"""Stacking a batch's tensors as `default_collate` does, straight into the buffer that will carry them."""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils import collate, fetch

from autotune.dataset.raw import bytes_at
from autotune.handover.buffers import Outbox
from autotune.handover.packing import is_plain

# Torch copies fewer in one thread anyway.
_LEAST_THREADED_ELEMENTS = 32_768


def can_stack(samples: Sequence[torch.Tensor]) -> bool:
    first = samples[0]
    is_plain = type(first) is torch.Tensor and first.layout is torch.strided
    return is_plain and not (first.is_nested or first.is_quantized)


def stack(samples: Sequence[torch.Tensor], outbox: Outbox) -> torch.Tensor:
    """In what it takes for a worker, torch keeps the first sample's type and gives a contiguous result."""
    first, is_in_worker = samples[0], get_worker_info() is not None
    shape, out = (len(samples), *first.shape), None
    # Elsewhere, samples of four or five dimensions can give the channels-last layout.
    is_contiguous = is_in_worker or first.ndim < 4 or first.stride() == torch.empty(first.shape, device="meta").stride()
    is_safe = is_contiguous and _are_alike(samples) and _is_for_the_batch()
    if is_safe and (memory := outbox.reserve(len(samples) * first.nbytes)):
        out = torch.frombuffer(memory, dtype=first.dtype).view(shape)
    elif is_in_worker:
        out = first.new_empty(shape)
    return torch.stack(tuple(samples), 0, out=out)


def collate_in_this_thread(samples: Any) -> Any:
    """`default_collate` for a trainer whose workers fill the cores. Its threads would meet once for each sample."""
    ways = dict(collate.default_collate_fn_map)
    if ways.get(torch.Tensor) is collate.collate_tensor_fn:
        ways[torch.Tensor] = _stack_in_this_thread
    return collate.collate(samples, collate_fn_map=ways)


def _stack_in_this_thread(samples: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
    first = samples[0]
    is_large = can_stack(samples) and first.numel() >= _LEAST_THREADED_ELEMENTS
    if not (is_large and _are_alike(samples) and all(_lies_in_order(one, first.shape) for one in samples)):
        return collate.collate_tensor_fn(samples, collate_fn_map=collate_fn_map)
    batch, size = first.new_empty((len(samples), *first.shape)), first.nbytes
    for at, one in enumerate(samples):
        bytes_at(batch.data_ptr() + at * size, size, batch)[:] = bytes_at(one.data_ptr(), size, one)
    return batch


def _lies_in_order(sample: torch.Tensor, shape: torch.Size) -> bool:
    return is_plain(sample) and sample.shape == shape and sample.stride() == torch.empty(shape, device="meta").stride()


def _are_alike(samples: Sequence[torch.Tensor]) -> bool:
    dtype = samples[0].dtype
    return all(
        type(one) is torch.Tensor and one.dtype is dtype and one.is_cpu and not one.requires_grad for one in samples
    )


def _is_for_the_batch() -> bool:
    """Return whether the fetcher itself called `default_collate`. The user's code might keep or resize the result."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals is not vars(collate):
        frame = frame.f_back
    while frame and frame.f_globals is vars(collate):
        frame = frame.f_back
    return frame is not None and frame.f_globals is vars(fetch)
