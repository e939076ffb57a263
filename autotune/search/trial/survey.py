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
from autotune.loading.device import to_device
from autotune.loading.pinning import cuda_devices_in_use, release_pinned_memory
from autotune.tuning.measure import BatchShape

_SIZED_ITEMS = 32


def accelerator() -> str:
    """The kind of device that this process trains on."""
    if torch.cuda.is_initialized():
        return "cuda"
    if torch.xpu.is_initialized():
        return "xpu"
    return "mps" if torch.backends.mps.is_available() and torch.mps.current_allocated_memory() else "cpu"


def synchronize() -> None:
    for index in cuda_devices_in_use():
        torch.cuda.synchronize(index)
    if (device := accelerator()) in ("xpu", "mps"):
        getattr(torch, device).synchronize()


def release_freed_memory() -> None:
    """Or what one trial left on glibc's heap, or pinned, would count as the next one's."""
    if cuda_devices_in_use():
        synchronize()
        release_pinned_memory()
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


def widened(shape: BatchShape, batch: Any) -> BatchShape:
    """`shape`, allowing for one more batch."""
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
    """An object whose tensors torch's pinning passes over in silence."""
    if isinstance(value, str | bytes) or hasattr(type(value), "pin_memory"):
        return None
    if isinstance(value, Mapping | Sequence):
        parts = value.values() if isinstance(value, Mapping) else value
        return next((found for part in parts if (found := _skipped_by_torch(part)) is not None), None)
    return value if tensors_in(value) else None


def device_copy_seconds(batch: Any) -> float | None:
    if accelerator() != "cuda" or not (tensors := [tensor for tensor in tensors_in(batch) if tensor.is_cpu]):
        return None
    synchronize()
    began = time.perf_counter()
    try:
        to_device(tensors, cuda_devices_in_use()[0])
    except torch.OutOfMemoryError:
        return None
    synchronize()
    return time.perf_counter() - began


def python_object_bytes(fetching: Fetching) -> int:
    """Reading an object writes its reference count, so a forked worker ends up with its own copy of these."""
    total = 0
    for value in (part for _, held in walk(fetching) for part in _containers(held)):
        if len(value) > SMALL_CONTAINER:
            items = islice(value.items(), _SIZED_ITEMS) if type(value) is dict else value[:: len(value) // _SIZED_ITEMS]
            distinct = {id(item): item for item in list(items)}
            total += len(value) * sum(map(_touched_bytes, distinct.values())) // max(len(distinct), _SIZED_ITEMS)
    return total


def _containers(value: Any) -> list[Any]:
    """Those of Python objects that it is or holds. An array of objects is one, and so is a table's text column."""
    if type(value) in (list, tuple, dict):
        return [value]
    if is_array(value):
        return [value.reshape(-1)] if value.dtype.hasobject else []
    if type(value).__module__.startswith("pandas") and type(value).__name__ in ("DataFrame", "Series"):
        columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
        return [
            one.to_numpy() for one in columns if one.dtype == object or getattr(one.dtype, "storage", 0) == "python"
        ]
    return []


def open_files() -> int:
    try:
        return len(os.listdir("/dev/fd"))
    except OSError:
        return 0


def _touched_bytes(value: Any, depth: int = 0) -> int:
    if isinstance(value, torch.Tensor) or hasattr(value, "__array_interface__"):
        return 128  # only the header is written to
    parts: Any = value.values() if isinstance(value, dict) else value
    if not isinstance(value, dict | list | tuple):
        parts = attributes_of(value).values()
    seen = list(islice(parts, _SIZED_ITEMS)) if depth < 3 else []
    inner = sum(_touched_bytes(part, depth + 1) for part in seen) * len(parts) // max(len(seen), 1)
    return -(-min(sys.getsizeof(value), 4096) // 16) * 16 + inner
