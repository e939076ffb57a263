"""Stacking a batch's tensors as `default_collate` does, straight into the buffer that will carry them."""

import sys
from collections.abc import Sequence
from types import FrameType

import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils import collate, fetch

from autotune.handover.buffers import Outbox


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
