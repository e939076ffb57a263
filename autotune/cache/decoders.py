"""Keeping what OpenCV, torchvision.io, `numpy.load` and `torch.load` decode."""

import contextlib
import enum
import inspect
import io
import os
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from autotune.cache import sources as cache_sources
from autotune.cache.parts import Parts, current, key_or_none
from autotune.dataset.contents import SCALARS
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
    """`from cv2 import imread` may have come before the patch, and a native function cannot be changed in place."""
    for name in _OPENCV if "cv2" in sys.modules else ():
        patched = getattr(sys.modules["cv2"], name, None)
        for module in list(sys.modules.values()) if patched else ():
            is_plain = type(module) is ModuleType and module.__name__ != "autotune.cache.opencv"
            if is_plain and vars(module).get(name) is inspect.unwrap(patched):  # type: ignore[arg-type]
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
        cache_sources.note_read(source)  # native code raises no audit event
    make = partial(original, *arguments, **options)
    if (parts := current()) is None:
        return make()
    is_encoded = isinstance(source, torch.Tensor) or is_array(source)
    identify = (lambda: source) if is_encoded else partial(cache_sources.identity, source)
    return _recall(parts, identify, (original.__name__, rest), make, lambda made: made is not None)


def _unpickle(original: Any, /, *arguments: Any, **options: Any) -> Any:
    make = partial(original, *arguments, **options)
    if (parts := current()) is None or options.get("mmap") or options.get("mmap_mode"):
        return make()
    source, rest = _split(arguments, options)
    is_open = isinstance(source, io.IOBase)
    if cache_sources.identity(source) is None:
        return make()

    def is_worth_keeping(made: Any) -> bool:
        # An archive is only opened here, and an object may draw numbers as it is unpickled.
        is_pure = marks(generators) == before or all(map(_is_numeric, tree_leaves(made)))
        return type(made[0]).__name__ != "NpzFile" and is_pure and not cache_sources.may_change_unseen(source)

    generators = global_generators()
    before, call = marks(generators), (original.__module__, is_open and source.tell(), rest)
    identify = partial(cache_sources.identity, source)
    value, end = _recall(parts, identify, call, lambda: (make(), is_open and source.tell()), is_worth_keeping)
    if is_open and source.tell() != end:
        source.seek(end)
    return value


def _read_member(original: Any, archive: Any, key: Any) -> Any:
    make = partial(original, archive, key)
    if (parts := current()) is None:
        return make()
    identify = partial(cache_sources.identity, getattr(archive.zip, "fp", None))
    return _recall(parts, identify, ("npz", key, archive.allow_pickle, archive.pickle_kwargs), make, is_array)


def _recall(
    parts: Parts, identify: Callable[[], Any], call: Any, make: Callable[[], Any], is_worth_keeping: Callable[..., bool]
) -> Any:
    source = identify()
    if source is None or not _is_plain(call) or not (key := key_or_none(source, call)):
        return make()

    def keep(key: bytes, made: Any, seconds: float) -> None:
        with contextlib.suppress(OSError):
            if not parts.is_full and is_worth_keeping(made) and (type(source) is not tuple or identify() == source):
                parts.keep(key, made, seconds=seconds)

    return parts.recall(key, make, keep)


def _split(arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
    """What is decoded, and the other arguments."""
    if arguments:
        return arguments[0], (arguments[1:], options)
    name = next((name for name in _SOURCES if name in options), "")
    return options.get(name), ((), {key: value for key, value in options.items() if key != name})


def _is_numeric(value: Any) -> bool:
    return isinstance(value, (*SCALARS, torch.Tensor)) or (is_array(value) and not value.dtype.hasobject)


def _is_plain(value: Any) -> bool:
    """Unlike a function, which may behave otherwise under the same name, or an array to decode into."""
    if type(value) in (tuple, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return isinstance(value, (*SCALARS, enum.Enum, torch.device))
