"""The bytes behind tensors and arrays."""

import ctypes
import sys
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch

from autotune.dataset.strides import span_of

# One ctypes type for views of every size, since each new size would otherwise create a class.
_Window = ctypes.c_ubyte * (1 << 46)


def bytes_at(address: int, size: int, owner: object) -> memoryview:
    """A view of raw memory that keeps `owner` alive. Its `obj` lives as long as anything made from it."""
    window: Any = _Window.from_address(address)
    window.owner = owner
    return memoryview(window).cast("B")[:size]


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(type(value), numpy.ndarray)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values lie in the host's memory, where its address and strides say."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_nested or is_wrapper)


def extent(value: Any) -> range:
    """The addresses from a tensor's or an array's first byte to its last. Empty for anything else."""
    if issubclass(type(value), torch.Tensor) and is_dense(value) and value.numel():
        item = value.element_size()
        start, strides = value.data_ptr(), [stride * item for stride in value.stride()]
    elif is_array(value) and value.size:
        item, start, strides = value.itemsize, value.__array_interface__["data"][0], value.strides
    else:
        return range(0)
    span = span_of(value.shape, strides, item)
    return range(start + span.start, start + span.stop)


def overlap(parts: Iterable[Any]) -> bool:
    """Whether the extents of any two of these do."""
    spans = sorted(filter(None, map(extent, parts)), key=lambda span: span.start)
    return any(later.start < one.stop for one, later in pairwise(spans))
