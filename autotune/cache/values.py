"""Keys for the cache, and decoded values packed so that they come back with every stride and alias as it was."""

import hashlib
import io
import pickle
import sys
from importlib import import_module
from typing import Any

import torch

from autotune.cache.store import KEY_BYTES
from autotune.dataset.raw import bytes_at, is_array, is_dense
from autotune.handover.packing import Packed


def key_of(*parts: Any) -> bytes:
    """Of their whole content. It raises what pickling them raises."""
    total = hashlib.sha1(usedforsecurity=False)
    pickler = _KeyPickler(_Into(total.update), protocol=5)
    pickler.fast = True  # equal values must give equal bytes, whether or not they are the same object
    pickler.dump(parts)
    return total.digest()[:KEY_BYTES]


def pack_exactly(value: Any, *, borrowed: frozenset[int] = frozenset()) -> Packed:
    """It raises for what would not come back the same, such as a view of the `borrowed` addresses' memory."""
    stream = io.BytesIO()
    buffers: list[memoryview] = []

    def is_left_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_ours := id(buffer) in pickler.buffers:
            buffers.append(buffer.raw())
        return not is_ours  # nothing would copy another library's buffer out of the store

    pickler = _ExactPickler(stream, protocol=5, buffer_callback=is_left_inside)
    pickler.buffers, pickler.storages, pickler.borrowed = {}, {}, borrowed
    pickler.dump(value)
    return Packed(stream.getvalue(), buffers)


def unpack_exactly(skeleton: bytes, buffers: list[memoryview]) -> Any:
    return pickle.loads(skeleton, buffers=buffers)


def is_image(value: Any) -> bool:
    return (pillow := sys.modules.get("PIL.Image")) is not None and isinstance(value, pillow.Image)


class _Into:
    def __init__(self, write: Any) -> None:
        self.write = lambda data: write(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


class _KeyPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            _require_plain(value)
            order = sorted(range(value.ndim), key=value.stride().__getitem__, reverse=True)
            dense = value.as_subclass(torch.Tensor).permute(order).contiguous()
            memory = bytes_at(dense.data_ptr(), dense.nbytes, dense) if dense.numel() else b""
            about = type(value), vars(value), value.dtype, tuple(value.shape), value.stride()
            return list, ((about, pickle.PickleBuffer(memory)),)
        if is_image(value):
            return list, ((_pixels_of(value), value.info, value.palette),)
        return NotImplemented


class _Storage:
    def __init__(self, buffer: pickle.PickleBuffer) -> None:
        self._buffer = buffer

    def __reduce__(self) -> tuple[Any, ...]:
        return _storage, (self._buffer,)


class _ExactPickler(pickle.Pickler):
    buffers: dict[int, pickle.PickleBuffer]
    storages: dict[int, _Storage]
    borrowed: frozenset[int]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._reduce_tensor(value)
        if is_array(value):
            if type(value).__name__ != "ndarray" or not (value.flags.forc and value.flags.writeable):
                raise TypeError("only plain arrays are kept")
            if value.dtype.hasobject or not value.nbytes:
                return NotImplemented
            order = "C" if value.flags.c_contiguous else "F"
            return _array, (self._lend(value.ravel(order).view("u1")), value.dtype, value.shape, order)
        if is_image(value):
            if type(value) is not sys.modules["PIL.Image"].Image:
                raise TypeError("an image that belongs to a file is not kept")
            mode, size, data, colours = _pixels_of(value)
            return _image, (mode, size, self._lend(data), colours, value.info, value.palette)
        if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
            raise TypeError("only tensors are kept")
        return NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        _require_plain(tensor)
        storage = tensor.untyped_storage()
        address, size = storage.data_ptr(), storage.nbytes()
        if address in self.borrowed:
            raise TypeError("a view of the input is not kept")
        if address not in self.storages:
            self.storages[address] = _Storage(self._lend(bytes_at(address, size, storage) if size else b""))
        layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _tensor, (self.storages[address], tensor.dtype, layout, type(tensor), vars(tensor))

    def _lend(self, memory: Any) -> pickle.PickleBuffer:
        buffer = pickle.PickleBuffer(memory)
        self.buffers[id(buffer)] = buffer
        return buffer


def _require_plain(tensor: torch.Tensor) -> None:
    is_special = tensor.is_quantized or tensor.requires_grad or tensor.is_conj() or tensor.is_neg()
    if is_special or not is_dense(tensor) or type(tensor).__reduce_ex__ is not torch.Tensor.__reduce_ex__:
        raise TypeError("only plain tensors in the host's memory are kept")


def _pixels_of(image: Any) -> tuple[Any, ...]:
    data, colours = image.tobytes(), None
    if image.mode in ("P", "PA"):
        kind = image.im.getpalettemode()
        colours = image.im.getpalette(kind, kind), kind
    return image.mode, image.size, data, colours


def _storage(memory: memoryview) -> torch.UntypedStorage:
    if not memory.readonly:
        return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    storage = torch.UntypedStorage(len(memory), device="cpu")
    if memory:
        bytes_at(storage.data_ptr(), len(memory), storage)[:] = memory
    return storage


def _tensor(storage: Any, dtype: torch.dtype, layout: Any, kind: Any, attributes: dict[str, Any]) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)
    tensor = tensor if kind is torch.Tensor else tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def _array(memory: memoryview, dtype: Any, shape: tuple[int, ...], order: str) -> Any:
    array = import_module("numpy").ndarray(shape, dtype, memory, order=order)
    return array.copy(order) if memory.readonly else array


def _image(mode: str, size: tuple[int, int], data: memoryview, colours: Any, info: Any, palette: Any) -> Any:
    image = import_module("PIL.Image").new(mode, size, None)  # with no colour, it is not filled first
    image.frombytes(data)
    if colours:
        image.putpalette(*colours)
        image.load()
    image.info, image.palette = info, palette
    return image
