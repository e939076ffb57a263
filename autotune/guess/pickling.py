"""Pickling all that a worker is given if it is not forked."""

import ctypes
import io
from collections.abc import Iterable
from importlib import import_module
from multiprocessing import context
from typing import Any

import torch

from autotune.dataset.raw import bytes_at, is_array, is_dense
from autotune.handover.regions import Regions
from autotune.loading.assignment import CopyingPickler


def pickled(value: Any, tied: Iterable[Any] = ()) -> bytes:
    """Those of the tensors and arrays in `tied` that share memory will do so in the worker too."""
    pickler = _Pickler(stream := io.BytesIO())
    pickler.tie(tied)
    starting = context.get_spawning_popen()
    context.set_spawning_popen(None)
    try:
        pickler.dump(value)
    finally:
        context.set_spawning_popen(starting)
    return stream.getvalue()


class _Pickler(CopyingPickler):
    """What a guess writes to must be its own. Locks, queues and shared values cannot be copied, and so refuse.

    Tensors go by value, since a worker that has guessed before can no longer ask another process for a descriptor.
    """

    def tie(self, numbers: Iterable[Any]) -> None:
        numbers = list(numbers)
        storages = [one.untyped_storage() for one in numbers if isinstance(one, torch.Tensor) and is_dense(one)]
        tensors = {storage._cdata: _bytes_of(storage) for storage in storages if storage.nbytes()}
        self._regions = Regions([*tensors.values(), *filter(_is_a_plain_array, numbers)], by_storage=False)
        self._contents: dict[int, bytearray] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.UntypedStorage and value.device.type == "cpu":
            if (whole := self._regions.whole_of(_bytes_of(value))) is None:
                return _storage_with, (bytes(bytes_at(value.data_ptr(), value.nbytes(), value)),)
            return _storage_in, (self._content_of(whole), value.data_ptr() - whole.data_ptr(), value.nbytes())
        if _is_a_plain_array(value) and (whole := self._regions.whole_of(value)) is not None:
            offset = value.__array_interface__["data"][0] - whole.data_ptr()
            layout = value.shape, value.dtype, offset, value.strides
            return _array_in, (self._content_of(whole), *layout, value.flags.writeable)
        return super().reducer_override(value)

    def _content_of(self, whole: torch.Tensor) -> bytearray:
        """The same object each time, which pickle then writes once."""
        if id(whole) not in self._contents:
            self._contents[id(whole)] = bytearray(bytes_at(whole.data_ptr(), whole.numel(), whole))
        return self._contents[id(whole)]


def _is_a_plain_array(value: Any) -> bool:
    return is_array(value) and type(value).__name__ == "ndarray" and not value.dtype.hasobject and value.size > 0


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _storage_with(content: bytes) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(len(content))
    ctypes.memmove(storage.data_ptr(), content, len(content))
    return storage


def _storage_in(content: bytearray, offset: int, size: int) -> torch.UntypedStorage:
    return torch.frombuffer(content, dtype=torch.uint8, offset=offset, count=size).untyped_storage()


def _array_in(content: bytearray, shape: Any, dtype: Any, offset: int, strides: Any, is_writable: bool) -> Any:
    array = import_module("numpy").ndarray(shape, dtype, content, offset, strides)
    array.flags.writeable = is_writable
    return array
