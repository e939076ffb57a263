"""Facts about a workload that the search needs and cannot time."""

import contextlib
import ctypes
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from autotune.dataset.contents import SMALL_CONTAINER, attributes_of, walk
from autotune.dataset.fetching import Fetching
from autotune.dataset.raw import is_array
from autotune.handover.batches import tensors_in
from autotune.handover.packing import pack
from autotune.loading import accelerator
from autotune.loading.device import to_device
from autotune.loading.pinning import cuda_devices_in_use, release_pinned_memory
from autotune.tuning.measure import BatchShape

_SIZED_ITEMS, _SIZED_DEPTH = 32, 3


def release_freed_memory() -> None:
    """Give back what a trial left on glibc's heap, or pinned, which would count as the next one's."""
    if cuda_devices_in_use():
        accelerator.synchronize()
        release_pinned_memory()
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


def widened(shape: BatchShape, batch: Any) -> BatchShape:
    """Return `shape`, allowing for one more batch."""
    tensors = [tensor for tensor in tensors_in(batch) if tensor.layout is torch.strided and not tensor.is_nested]
    sizes = [tensor.numel() * tensor.element_size() for tensor in tensors]
    size = sum(sizes)
    if not any(type(tensor) is not torch.Tensor or not tensor.is_cpu for tensor in tensors):
        try:
            packed = pack(batch, for_one_reader=False)
            size = packed.buffer_bytes + len(packed.skeleton)
        except Exception:  # a batch need not be picklable until it has to leave a worker
            pass
    shape = replace(shape, smallest_bytes=min(shape.smallest_bytes or size, size))
    if size <= shape.size_bytes:
        return shape
    skipped = _skipped_by_torch(batch)
    return replace(
        shape,
        size_bytes=size,
        tensors=len(tensors),
        pinned_bytes=sum(1 << (part - 1).bit_length() for part in sizes if part),
        type_name=type(batch if skipped is None else skipped).__name__,
        torch_can_pin=skipped is None,
    )


def _skipped_by_torch(value: Any) -> Any:
    """Return an object whose tensors torch's pinning passes over in silence."""
    if isinstance(value, str | bytes) or hasattr(type(value), "pin_memory"):
        return None
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, Sequence):
        return next((found for part in value if (found := _skipped_by_torch(part)) is not None), None)
    if not tensors_in(value):
        return None
    return value


def device_copy_seconds(batch: Any) -> float | None:
    if accelerator.kind() != "cuda" or not (tensors := [tensor for tensor in tensors_in(batch) if tensor.is_cpu]):
        return None
    accelerator.synchronize()
    began = time.perf_counter()
    try:
        to_device(tensors, cuda_devices_in_use()[0])
    except torch.OutOfMemoryError:
        return None
    accelerator.synchronize()
    return time.perf_counter() - began


def python_object_bytes(fetching: Fetching) -> int:
    """Return what a forked worker ends up copying, since reading an object writes its reference count."""
    total = 0
    for value in (part for _, held in walk(fetching) for part in _containers(held)):
        if len(value) > SMALL_CONTAINER:
            items = islice(value.items(), _SIZED_ITEMS) if type(value) is dict else value[:: len(value) // _SIZED_ITEMS]
            distinct = {id(item): item for item in list(items)}
            total += len(value) * sum(map(_touched_bytes, distinct.values())) // max(len(distinct), _SIZED_ITEMS)
    return total


def _containers(value: Any) -> list[Any]:
    """Return the containers of Python objects that it is or holds, such as a table's text columns."""
    if type(value) in (list, tuple, dict):
        return [value]
    if is_array(value) and value.dtype.hasobject:
        return [value.reshape(-1)]
    if not type(value).__module__.startswith("pandas"):
        return []
    if type(value).__name__ == "DataFrame":
        return [container for _, column in value.items() for container in _containers(column)]
    if type(value).__name__ == "Series" and (value.dtype == object or getattr(value.dtype, "storage", 0) == "python"):
        return [value.to_numpy()]
    return []


def open_files() -> int:
    try:
        return len(os.listdir("/dev/fd"))
    except OSError:
        return 0


def _touched_bytes(value: Any, depth: int = 0) -> int:
    if isinstance(value, torch.Tensor) or hasattr(value, "__array_interface__"):
        return 128  # only the header is written to
    own = -(-min(sys.getsizeof(value), 4096) // 16) * 16
    if depth == _SIZED_DEPTH:
        return own
    if not isinstance(value, dict | list | tuple):
        value = attributes_of(value)
    if isinstance(value, dict):
        value = value.values()
    seen = list(islice(value, _SIZED_ITEMS))
    return own + sum(_touched_bytes(part, depth + 1) for part in seen) * len(value) // max(len(seen), 1)
