"""Keys for the cache, and decoded values packed so that they come back with their layout and aliases."""

import enum
import hashlib
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch

from autotune.cache.store import KEY_BYTES
from autotune.dataset.contents import SCALARS
from autotune.dataset.raw import extent, is_array, overlap
from autotune.handover.packing import Packed, Packer, is_plain, refuse_reordered_sets


def key_of(*values: Any) -> bytes | None:
    """Return a checksum of all that they hold, or None if they cannot be read whole."""
    try:
        return checksum_of(values, reduce_for_key)
    except Exception:  # whatever their own pickling raises
        return None


def checksum_of(value: Any, reduce: Callable[[Packer, Any], Any]) -> bytes:
    packer = Packer(own_way=reduce)
    packer.fast = True  # equal values must give equal bytes, whether or not they are the same object
    packed = packer.pack(value)
    checksum = hashlib.sha1(packed.skeleton, usedforsecurity=False)
    for buffer in packed.buffers:
        checksum.update(buffer)
    return checksum.digest()[:KEY_BYTES]


def pack_exactly(value: Any, *, borrowed: frozenset[int] = frozenset()) -> Packed:
    """Raise for what would not come back the same, such as a view of the storages at the `borrowed` addresses."""
    arrays: list[Any] = []
    wholes: dict[int, torch.Tensor] = {}
    packer = Packer(whole_of=partial(_whole_storage, wholes), own_way=partial(_reduce_exactly, arrays))
    packed = packer.pack(value)
    if overlap([*arrays, *wholes.values()]):  # each comes back with memory of its own
        raise TypeError("an array that shares memory with another part is not kept")
    if any(tensor.untyped_storage().data_ptr() in borrowed for tensor in packer.tensors):
        raise TypeError("a view of the input is not kept")
    refuse_reordered_sets(value)
    return packed


def _whole_storage(wholes: dict[int, torch.Tensor], part: Any) -> torch.Tensor | None:
    if not isinstance(part, torch.Tensor):
        return None
    storage = part.untyped_storage()
    if storage._cdata not in wholes:
        wholes[storage._cdata] = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    return wholes[storage._cdata]


def is_image(value: Any) -> bool:
    return (pillow := sys.modules.get("PIL.Image")) is not None and isinstance(value, pillow.Image)


def numpy_kinds() -> tuple[type, ...]:
    """Return the classes of NumPy's scalars and types."""
    if (numpy := sys.modules.get("numpy")) is None:
        return ()
    return numpy.generic, numpy.dtype


def is_data(value: Any, also: tuple[type, ...]) -> bool:
    """Return whether it holds only scalars and the `also` kinds. A function may behave otherwise under one name."""
    if type(value) is dict:
        value = list(value.items())
    if type(value) in (list, tuple):
        return all(is_data(part, also) for part in value)
    return isinstance(value, (*SCALARS, enum.Enum, *also))


def reduce_for_key(packer: Packer, value: Any) -> Any:
    if isinstance(value, torch.Tensor) and not is_plain(value):
        raise TypeError("only plain tensors in the host's memory are kept")
    if not is_image(value):
        return NotImplemented
    pixels, colours = packer.lend(value.tobytes()), None
    if value.mode in ("P", "PA"):
        palette_mode = value.im.getpalettemode()
        colours = bytes(value.getpalette(palette_mode)), palette_mode
    return _image, (value.mode, value.size, pixels, colours, value.info, value.palette)


def _reduce_exactly(arrays: list[Any], packer: Packer, value: Any) -> Any:
    if is_array(value):
        arrays.append(value)
        if type(value).__name__ != "ndarray":
            raise TypeError("a subclassed array is not kept, but `numpy.array` of it is")
        if value.dtype.hasobject and not (value.flags.forc and value.flags.writeable):
            raise TypeError("a strided or read-only array of objects is not kept, but `numpy.array` of it is")
    if is_image(value) and type(value) is not sys.modules["PIL.Image"].Image:
        raise TypeError("an image that belongs to a file is not kept")
    if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        raise TypeError("only tensors are kept")
    return reduce_for_key(packer, value)


def _image(mode: str, size: tuple[int, int], pixels: memoryview, colours: Any, info: Any, palette: Any) -> Any:
    image = import_module("PIL.Image").new(mode, size, None)  # with no colour, it is not filled first
    image.frombytes(pixels)
    if colours:
        image.putpalette(*colours)
        image.load()
    image.info, image.palette = info, palette
    return image


def editable_parts(value: Any) -> set[int]:
    """Return the addresses of what can be edited in it. None of the user's code runs."""
    addresses, waiting = set(), [value]
    while waiting:
        part = waiting.pop()
        kind = type(part)
        if kind in SCALARS or id(part) in addresses or callable(part) or issubclass(kind, enum.Enum):
            continue
        if span := extent(part):
            addresses.add(span.start)
        elif issubclass(kind, list | dict | set) or kind.__dictoffset__:
            addresses.add(id(part))
        if issubclass(kind, dict):
            waiting += dict.values(part)
        elif issubclass(kind, list):
            waiting += list.__iter__(part)
        elif issubclass(kind, tuple):
            waiting += tuple.__iter__(part)
    return addresses
