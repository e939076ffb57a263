"""Any batch as a small pickle plus the raw bytes of its tensors and arrays."""

import io
import pickle
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from autotune.loading.shared import bytes_at

# What torch's own allocator gives, and its vector kernels prefer.
ALIGNMENT = 64

Span = tuple[int, int]


@dataclass(frozen=True)
class Packed:
    skeleton: bytes
    buffers: list[memoryview]

    @property
    def buffer_bytes(self) -> int:
        return sum(aligned(len(buffer)) for buffer in self.buffers)

    def write(self, memory: memoryview, start: int) -> list[Span]:
        """Copy the buffers into `memory`, and say where each begins and ends."""
        spans = []
        for buffer in self.buffers:
            memory[start : start + len(buffer)] = buffer
            spans.append((start, start + len(buffer)))
            start += aligned(len(buffer))
        return spans


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def pack(value: Any, *, for_one_reader: bool) -> Packed:
    """`for_one_reader` lets unusual tensors (sparse, subclassed, CUDA) travel as torch's workers send them."""
    stream = io.BytesIO()
    buffers: list[memoryview] = []
    pickler = _Pickler(stream, protocol=5, buffer_callback=lambda buffer: buffers.append(buffer.raw()))
    if for_one_reader:
        pickler.dispatch_table = ForkingPickler(stream).dispatch_table
    pickler.dump(value)
    return Packed(stream.getvalue(), buffers)


def unpack(skeleton: bytes, buffers: Iterable[Any]) -> Any:
    return pickle.loads(skeleton, buffers=buffers)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and _is_plain(value):
            return _reduce_tensor(value)
        numpy = sys.modules.get("numpy")
        if numpy and type(value) is numpy.ndarray and not (value.flags.writeable and value.flags.forc):
            # Only contiguous arrays leave the pickle, and a read-only one would arrive read-only.
            return value.copy().__reduce_ex__(5)
        return NotImplemented


def _is_plain(tensor: torch.Tensor) -> bool:
    unusual = tensor.is_nested or tensor.is_quantized or tensor.requires_grad or tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.layout is torch.strided and not unusual


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    count, shape = tensor.numel(), tuple(tensor.shape)
    if count == 0:
        return _empty_tensor, (tensor.dtype, shape)
    if not tensor.is_contiguous():
        reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, tensor.stride(), strict=True))
        if reach > count:  # a slice with gaps; permuted and expanded tensors keep their strides
            tensor = tensor.contiguous()
        count = min(reach, count)
    memory = bytes_at(tensor.data_ptr(), count * tensor.element_size(), tensor)
    return _tensor, (pickle.PickleBuffer(memory), tensor.dtype, shape, tensor.stride())


def _empty_tensor(dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _tensor(memory: Any, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]) -> torch.Tensor:
    # The storage holds `memory`, so it lives exactly as long as the tensor and all its views.
    return torch.frombuffer(memory, dtype=dtype).as_strided_(shape, stride)
