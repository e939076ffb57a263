"""Any value as a small pickle plus the raw bytes of its tensors and arrays."""

import io
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import Dataset, default_collate

from autotune.dataset.contents import SCALARS, reach, walk
from autotune.dataset.fetching import Fetching
from autotune.dataset.raw import bytes_at, extent, is_array, is_dense
from autotune.dataset.strides import span_of, strides_for_copy
from autotune.handover.regions import Regions

# What torch's own allocator gives, and its vector kernels prefer.
ALIGNMENT = 64

Span = tuple[int, int]


@dataclass(frozen=True)
class Packed:
    """A pickle, and the memory that was left out of it. The buffers are views of the value, not copies."""

    skeleton: bytes
    buffers: list[memoryview]

    @property
    def buffer_bytes(self) -> int:
        return sum(aligned(len(buffer)) for buffer in self.buffers)

    def write(self, memory: memoryview, start: int) -> list[Span]:
        """Copy the buffers into `memory`, and return where each begins and ends."""
        spans = []
        for buffer in self.buffers:
            memory[start : start + len(buffer)] = buffer
            spans.append((start, start + len(buffer)))
            start += aligned(len(buffer))
        return spans


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def pack(value: Any, *, for_one_reader: bool, like_torch: bool = False) -> Packed:
    """Pack `value` so that an edit of one tensor or array still reaches those that overlap it.

    `like_torch` gives what torch's own workers do: each array is a copy of its own, and writable.
    """
    packer = Packer(for_one_reader=for_one_reader, like_torch=like_torch)
    packed = packer.pack(value)
    if not (regions := Regions([*packer.tensors, *packer.arrays], by_storage=like_torch)):
        return packed
    return Packer(for_one_reader=for_one_reader, like_torch=like_torch, whole_of=regions.whole_of).pack(value)


def unpack(skeleton: bytes, buffers: Iterable[Any]) -> Any:
    """Rebuild the value. It lives in the writable buffers, and has its own copy of the read-only ones."""
    return pickle.loads(skeleton, buffers=buffers)


def copied(value: Any) -> Any:
    """Return a copy that shares no memory with `value`."""
    packed = pack(value, for_one_reader=False)
    return unpack(packed.skeleton, [buffer.toreadonly() for buffer in packed.buffers])


def refuse_reordered_sets(value: Any) -> None:
    """Raise if a copy of it would hold a set that iterates in another order. That depends on the set's history."""
    packer = Packer(own_way=_without_numbers)
    packer.pack(value)
    sets = (list(one) for _, one in packer.memo.copy().values() if isinstance(one, set | frozenset))
    if any(list(map(id, set(members))) != list(map(id, members)) for members in sets):
        raise TypeError("a copy of a set would have another order, but one of a list would not")


def _without_numbers(_packer: "Packer", value: Any) -> Any:
    is_numbers = isinstance(value, torch.Tensor) or (is_array(value) and not value.dtype.hasobject)
    if is_numbers or str(type(value).__module__).startswith("PIL."):
        return int, ()
    return NotImplemented


def points_into(batch: Any, fetching: Fetching) -> bool:
    """Return whether the batch shares memory with the dataset or the collate function, which may fill it again."""
    if fetching.is_stream and fetching.collate_fn is not default_collate:
        return True  # a generator's own variables are out of sight
    held = [value for _, value in walk(fetching)]
    reusable = {id(value) for value in held if issubclass(type(value), (list, dict, bytearray))}
    spans = [span for span in map(extent, held) if span]
    for _, part in reach({"batch": batch}, (Dataset,)):
        if issubclass(type(part), SCALARS):
            continue
        own = extent(part)
        if id(part) in reusable or (own and any(own.start < span.stop and span.start < own.stop for span in spans)):
            return True
    return False


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether its bytes, layout, class and attributes are all that there is to it."""
    is_special = tensor.is_quantized or tensor.requires_grad or tensor.is_conj() or tensor.is_neg()
    return is_dense(tensor) and not is_special and type(tensor).__reduce_ex__ is torch.Tensor.__reduce_ex__


class Packer(pickle.Pickler):
    """A pickler for one value, which leaves the bytes of tensors and arrays where they are.

    `for_one_reader` lets CUDA tensors travel by handle, as torch's workers send them, and other libraries' buffers
    leave the pickle. Nothing else goes torch's way, which moves a storage and frees the bytes that we point at.
    A tensor or array for which `whole_of` returns bytes comes back as the same view of those.
    `own_way` is offered each object first, and answers NotImplemented to decline it.
    """

    def __init__(
        self,
        *,
        for_one_reader: bool = False,
        like_torch: bool = False,
        whole_of: Callable[[Any], torch.Tensor | None] = lambda part: None,
        own_way: Callable[["Packer", Any], Any] = lambda packer, value: NotImplemented,
    ) -> None:
        self.tensors: list[torch.Tensor] = []
        self.arrays: list[Any] = []
        self._for_one_reader = for_one_reader
        self._like_torch = like_torch
        self._whole_of = whole_of
        self._own_way = own_way
        self._wholes: set[int] = set()
        self._stream = io.BytesIO()
        # The callback must not hold `self`: the cycle would keep the value alive until a garbage collection.
        lent: dict[int, pickle.PickleBuffer] = {}
        buffers: list[memoryview] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if id(buffer) not in lent and not for_one_reader:
                return True  # that library would not copy it out of memory that others read too
            buffers.append(buffer.raw())
            return False

        self._lent, self._buffers = lent, buffers
        super().__init__(self._stream, protocol=5, buffer_callback=stays_inside)

    def pack(self, value: Any) -> Packed:
        self.dump(value)
        return Packed(self._stream.getvalue(), self._buffers)

    def lend(self, memory: Any) -> pickle.PickleBuffer:
        """Leave `memory` out of the pickle. Whatever rebuilds from it must copy it if it comes back read-only."""
        buffer = pickle.PickleBuffer(memory)
        self._lent[id(buffer)] = buffer
        return buffer

    def reducer_override(self, value: Any) -> Any:
        if (reduced := self._own_way(self, value)) is not NotImplemented:
            return reduced
        if issubclass(type(value), torch.Tensor):
            return self._reduce_tensor(value)
        if is_array(value):
            return self._reduce_array(value)
        return NotImplemented

    def _reduce_array(self, array: Any) -> Any:
        if type(array).__name__ != "ndarray" or array.dtype.hasobject or not array.nbytes:
            return NotImplemented
        self.arrays.append(array)
        is_writable = array.flags.writeable or self._like_torch
        if (whole := self._whole_of(array)) is not None:
            self._wholes.add(id(whole))
            offset = array.__array_interface__["data"][0] - whole.data_ptr()
            return _array_view, (whole, array.dtype, offset, array.shape, array.strides, is_writable)
        if not array.flags.forc:
            array = array.copy() if self._like_torch else _array_with_blank_gaps(array)
        span = span_of(array.shape, array.strides, array.itemsize)
        memory = self.lend(bytes_at(array.__array_interface__["data"][0] + span.start, len(span), array))
        return _array, (memory, array.dtype, -span.start, array.shape, array.strides, is_writable)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.requires_grad and not tensor.is_leaf:
            raise RuntimeError("A tensor that requires grad cannot leave the process that computed it.")
        if tensor.is_cuda and self._for_one_reader:
            return reduce_tensor(tensor)
        if not is_plain(tensor):
            return NotImplemented
        if type(tensor) is not torch.Tensor or vars(tensor):
            return _subclassed, (tensor.as_subclass(torch.Tensor), type(tensor), vars(tensor))
        if id(tensor) in self._wholes:
            return self._reduce_viewed_bytes(tensor)
        self.tensors.append(tensor)
        if not tensor.numel() or (whole := self._whole_of(tensor)) is None:
            return self._reduce_viewed_bytes(tensor)
        offset, is_unaligned = divmod(tensor.data_ptr() - whole.data_ptr(), tensor.element_size())
        if is_unaligned:
            return self._reduce_viewed_bytes(tensor)
        self._wholes.add(id(whole))
        return _view, (whole, tensor.dtype, offset, tuple(tensor.shape), tensor.stride())

    def _reduce_viewed_bytes(self, tensor: torch.Tensor) -> Any:
        if not tensor.numel():
            return _empty_tensor, (tensor.dtype, tuple(tensor.shape))
        size = tensor.nbytes
        if not tensor.is_contiguous():
            if len(extent(tensor)) > size:
                tensor = _tensor_with_blank_gaps(tensor)
            size = len(extent(tensor))
        memory = self.lend(bytes_at(tensor.data_ptr(), size, tensor))
        return _tensor, (memory, tensor.dtype, tuple(tensor.shape), tensor.stride())


def _tensor_with_blank_gaps(tensor: torch.Tensor) -> torch.Tensor:
    strides = strides_for_copy(tensor.shape, tensor.stride(), 1)
    memory = torch.zeros(len(span_of(tensor.shape, strides, 1)), dtype=tensor.dtype, device="cpu")
    copy = memory.as_strided(tensor.shape, strides)
    once = tuple(slice(None if stride else 1) for stride in strides)  # torch won't write to an expanded dimension
    copy[once].copy_(tensor[once])
    return copy


def _array_with_blank_gaps(array: Any) -> Any:
    numpy = import_module("numpy")
    strides = strides_for_copy(array.shape, array.strides, array.itemsize)
    span = span_of(array.shape, strides, array.itemsize)
    copy = numpy.ndarray(array.shape, array.dtype, numpy.zeros(len(span), "u1"), -span.start, strides)
    copy[...] = array
    return copy


def _subclassed(plain: torch.Tensor, kind: type[torch.Tensor], attributes: dict[str, Any]) -> torch.Tensor:
    tensor = plain.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def _view(whole: torch.Tensor, dtype: torch.dtype, offset: int, shape: tuple[int, ...], stride: tuple[int, ...]) -> Any:
    return torch.empty(0, dtype=dtype, device="cpu").set_(whole.untyped_storage(), offset, shape, stride)


def _empty_tensor(dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _tensor(memory: Any, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]) -> torch.Tensor:
    if not memoryview(memory).readonly:
        # The storage holds `memory`, so it lives exactly as long as the tensor and all its views.
        return torch.frombuffer(memory, dtype=dtype).as_strided_(shape, stride)
    tensor = torch.empty(len(memory) // dtype.itemsize, dtype=dtype, device="cpu")
    bytes_at(tensor.data_ptr(), len(memory), tensor)[:] = memory
    return tensor.as_strided_(shape, stride)


def _array(
    memory: Any, dtype: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], is_writable: bool
) -> Any:
    numpy = import_module("numpy")
    array = numpy.ndarray(shape, dtype, memory, offset, strides)
    if not array.flags.writeable:
        if array.flags.forc:
            array = array.copy("K")
        else:
            array = numpy.ndarray(shape, dtype, numpy.frombuffer(memory, "u1").copy(), offset, strides)
    array.flags.writeable = is_writable
    return array


def _array_view(
    whole: torch.Tensor, dtype: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], is_writable: bool
) -> Any:
    return _array(bytes_at(whole.data_ptr(), whole.numel(), whole), dtype, offset, shape, strides, is_writable)
