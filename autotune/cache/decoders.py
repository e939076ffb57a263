"""Keeping what OpenCV, torchvision.io, `numpy.load` and `torch.load` decode."""

import contextlib
import inspect
import io
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from autotune.cache.files import identity, may_change_unseen, note_read
from autotune.cache.parts import Parts, current, serving
from autotune.cache.values import is_data, key_of
from autotune.dataset.contents import MISSING, SCALARS
from autotune.dataset.generators import global_generators, marks
from autotune.dataset.raw import is_array
from autotune.imports import when_imported
from autotune.patches import surround, surround_in_place

_OPENCV = ("imread", "imdecode")
_TORCHVISION = ("read_image", "decode_image", "decode_jpeg", "decode_png", "decode_webp", "decode_gif")
# What each of them calls its first argument.
_SOURCES = ("filename", "buf", "path", "input", "file", "f")


def install() -> None:
    when_imported("cv2", _patch_opencv)
    when_imported("torchvision.io.image", _patch_torchvision)
    when_imported("numpy", _patch_numpy)
    when_imported("torch.serialization", lambda module: surround_in_place(module, "load", _unpickle))


def reach_imported_names() -> None:
    """Patch what `from cv2 import imread` bound earlier, since a native function cannot be changed in place."""
    for name in _OPENCV:
        if (patched := getattr(sys.modules.get("cv2"), name, None)) is None:
            continue
        for module in list(sys.modules.values()):
            is_plain = type(module) is ModuleType and module.__name__ != "autotune.cache.opencv"
            if is_plain and vars(module).get(name) is inspect.unwrap(patched):
                setattr(module, name, patched)


def _patch_opencv(cv2: Any) -> None:
    for name in _OPENCV:
        original = getattr(cv2, name, None)
        surround(cv2, name, _decode)
        if inspect.isbuiltin(original):
            original.__module__ = "autotune.cache.opencv"


def _patch_torchvision(module: Any) -> None:
    for name in _TORCHVISION:
        surround_in_place(module, name, _decode)


def _patch_numpy(numpy: Any) -> None:
    surround_in_place(numpy, "load", _unpickle)
    surround(numpy.lib.npyio.NpzFile, "__getitem__", _read_member)


def _decode(original: Any, /, *arguments: Any, **options: Any) -> Any:
    source, rest = _split(arguments, options)
    if isinstance(source, str | os.PathLike):
        note_read(source)  # native code raises no audit event
    make = partial(original, *arguments, **options)
    if (parts := current()) is None:
        return make()
    return _recall(parts, source, (original.__name__, rest), make, lambda made: made is not None)


def _unpickle(original: Any, /, *arguments: Any, **options: Any) -> Any:
    make = partial(original, *arguments, **options)
    if (parts := current()) is None or options.get("mmap") or options.get("mmap_mode"):
        return make()
    source, rest = _split(arguments, options)
    is_open = isinstance(source, io.IOBase)
    if identity(source) is None:
        return make()

    def is_worth_keeping(made: Any) -> bool:
        # An archive is only opened here, and an object may draw numbers as it is unpickled.
        is_pure = marks(generators) == before or all(map(_is_numeric, tree_leaves(made)))
        return type(made[0]).__name__ != "NpzFile" and is_pure and not may_change_unseen(source)

    generators = global_generators()
    before, call = marks(generators), (original.__module__, is_open and source.tell(), rest)
    value, end = _recall(parts, source, call, lambda: (make(), is_open and source.tell()), is_worth_keeping)
    if is_open and source.tell() != end:
        source.seek(end)
    return value


def _read_member(original: Any, archive: Any, key: Any) -> Any:
    make = partial(original, archive, key)
    if (parts := current()) is None:
        return make()
    file = getattr(archive.zip, "fp", None)
    return _recall(parts, file, ("npz", key, archive.allow_pickle, archive.pickle_kwargs), make, is_array)


def _recall(
    parts: Parts, source: Any, call: Any, make: Callable[[], Any], is_worth_keeping: Callable[..., bool]
) -> Any:
    """Return what `make` decodes from `source`, which is encoded bytes in a tensor or an array, or else a file."""
    is_encoded = isinstance(source, torch.Tensor) or is_array(source)
    known_by = source if is_encoded else identity(source)
    # An array among the arguments would be one to decode into.
    if known_by is None or not is_data(call, (torch.device,)) or not (key := key_of(known_by, call)):
        return make()
    if (kept := parts.get(key)) is not MISSING:
        return parts.checked(kept, make)
    began = time.perf_counter()
    with serving(None):
        made = make()
    seconds = time.perf_counter() - began
    with contextlib.suppress(OSError):
        if not parts.is_full and is_worth_keeping(made) and (is_encoded or identity(source) == known_by):
            parts.keep(key, made, seconds=seconds)
    return made


def _split(arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
    """Return what is decoded, and the other arguments."""
    if arguments:
        return arguments[0], (arguments[1:], options)
    name = next((name for name in _SOURCES if name in options), "")
    return options.get(name), ((), {key: value for key, value in options.items() if key != name})


def _is_numeric(value: Any) -> bool:
    return isinstance(value, (*SCALARS, torch.Tensor)) or (is_array(value) and not value.dtype.hasobject)
