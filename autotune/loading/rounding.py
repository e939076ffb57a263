"""Telling a sum that was added up in another order from a different result."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from autotune.dataset.digest import parts_of

# Of a field's largest value: what float32 loses over a million terms, at its epsilon times their square root.
_ROUNDING_SHARE = 1e-4
_MOST_DEPTH = 8


def fields_within_rounding(one: Any, other: Any, path: str = "", depth: int = 0) -> Iterator[str]:
    """The floating-point fields of two batches that agree but for their last bits, by their paths in a digest."""
    if type(one) is not type(other) or depth > _MOST_DEPTH:
        return
    if (values := _floats(one)) is not None and (others := _floats(other)) is not None:
        if _are_close(values, others):
            yield path
        if not isinstance(one, list):
            return
    parts, other_parts = parts_of(one), parts_of(other)
    for key in parts.keys() & other_parts.keys():
        yield from fields_within_rounding(parts[key], other_parts[key], f"{path}/{key}", depth + 1)


def _floats(value: Any) -> torch.Tensor | None:
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        if value.dtype.char in "efdFD" and value.dtype.isnative:
            value = torch.from_numpy(numpy.array(value))
        else:
            value = None
    elif isinstance(value, float) or (type(value) is list and value and all(isinstance(one, float) for one in value)):
        value = torch.tensor(value, dtype=torch.float64, device="cpu")
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_nested:
        return None
    if value.is_floating_point() or value.is_complex():
        return value.detach()
    return None


def _are_close(one: torch.Tensor, other: torch.Tensor) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype) or not one.numel() or one.element_size() < 2:
        return False
    largest = float(other.abs().nan_to_num(0, 0).max())
    last_bit = torch.finfo(one.dtype).eps
    return torch.allclose(one, other, rtol=last_bit, atol=_ROUNDING_SHARE * largest, equal_nan=True)
