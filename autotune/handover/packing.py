"""Any batch as a small pickle plus the raw bytes of its tensors and arrays."""

import io
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import Dataset, default_collate

from autotune.dataset.contents import SCALARS, reach, walk
from autotune.dataset.fetching import Fetching
from autotune.dataset.raw import bytes_at, extent, is_array, is_dense
from autotune.handover.batches import shared_storages

# What torch's own allocator gives, and its vector kernels prefer.
ALIGNMENT = 64
# Beyond this, two views are of the dataset's own tensor, which must not travel with every batch.
_MOST_BYTES_A_VIEWED_BYTE = 1024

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
    """`for_one_reader` lets CUDA tensors travel by handle, as torch's workers send them.

    Nothing else goes torch's way, which moves a storage into shared memory and frees the bytes that we point at.
    """
    packed, tensors = _packed(value, for_one_reader, set())
    if len(tensors) > 1 and (shared := shared_storages(tensors)):
        packed, _ = _packed(value, for_one_reader, shared)
    return packed


def _packed(value: Any, for_one_reader: bool, shared: set[int]) -> tuple[Packed, list[torch.Tensor]]:
    stream = io.BytesIO()
    buffers: list[memoryview] = []
    pickler = _Pickler(stream, protocol=5, buffer_callback=lambda buffer: buffers.append(buffer.raw()))
    pickler.for_one_reader, pickler.wholes, pickler.tensors = for_one_reader, dict.fromkeys(shared), []
    pickler.dump(value)
    return Packed(stream.getvalue(), buffers), pickler.tensors


def unpack(skeleton: bytes, buffers: Iterable[Any]) -> Any:
    return pickle.loads(skeleton, buffers=buffers)


def copied(value: Any) -> Any:
    """A copy that shares no memory with `value`."""
    packed = pack(value, for_one_reader=False)
    return unpack(packed.skeleton, map(bytearray, packed.buffers))


def points_into(batch: Any, fetching: Fetching) -> bool:
    """Whether the batch shares memory with the dataset or the collate function, which may fill it again."""
    if fetching.is_stream and fetching.collate_fn is not default_collate:
        return True  # a generator's own variables are out of sight
    parts = [value for _, value in reach({"batch": batch}, (Dataset,)) if not issubclass(type(value), SCALARS)]
    held = [value for _, value in walk(fetching)]
    reusable = {id(value) for value in held if issubclass(type(value), (list, dict, bytearray))}
    spans = [span for span in map(extent, held) if span]
    return any(
        id(part) in reusable or (own and any(own.start < span.stop and span.start < own.stop for span in spans))
        for part, own in zip(parts, map(extent, parts), strict=True)
    )


class _Pickler(pickle.Pickler):
    for_one_reader: bool
    tensors: list[torch.Tensor]
    # Storages that travel whole and once, so that an edit of one view still reaches the other.
    wholes: dict[int, torch.Tensor | None]

    def _reduce_plain(self, tensor: torch.Tensor) -> Any:
        storage = tensor.untyped_storage()
        self.tensors.append(tensor)
        is_affordable = storage.nbytes() <= _MOST_BYTES_A_VIEWED_BYTE * len(extent(tensor))
        if storage._cdata not in self.wholes or tensor is self.wholes[storage._cdata] or not is_affordable:
            return _reduce_tensor(tensor)
        if self.wholes[storage._cdata] is None:
            self.wholes[storage._cdata] = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _view, (self.wholes[storage._cdata], tensor.dtype, *layout)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            if value.requires_grad and not value.is_leaf:
                raise RuntimeError("A tensor that requires grad cannot leave the process that computed it.")
            if value.is_cuda and self.for_one_reader:
                return reduce_tensor(value)
            if kind.__reduce_ex__ is torch.Tensor.__reduce_ex__ and _is_plain(value):
                if kind is torch.Tensor and not vars(value):
                    return self._reduce_plain(value)
                return _subclassed, (value.as_subclass(torch.Tensor), kind, vars(value))
        elif is_array(value) and kind.__module__ == "numpy" and not (value.flags.writeable and value.flags.forc):
            # Only contiguous arrays leave the pickle, and a read-only one would arrive read-only.
            return value.copy().__reduce_ex__(5)
        return NotImplemented


def _is_plain(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not (tensor.is_quantized or tensor.requires_grad or tensor.is_conj() or tensor.is_neg())


def _subclassed(plain: torch.Tensor, kind: type[torch.Tensor], attributes: dict[str, Any]) -> torch.Tensor:
    tensor = plain.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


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


def _view(whole: torch.Tensor, dtype: torch.dtype, offset: int, shape: tuple[int, ...], stride: tuple[int, ...]) -> Any:
    return torch.empty(0, dtype=dtype, device="cpu").set_(whole.untyped_storage(), offset, shape, stride)


def _empty_tensor(dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _tensor(memory: Any, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]) -> torch.Tensor:
    # The storage holds `memory`, so it lives exactly as long as the tensor and all its views.
    return torch.frombuffer(memory, dtype=dtype).as_strided_(shape, stride)
