"""The library calls that are known to be pure, and the keeping of their results."""

import inspect
import io
import os
import sys
import time
from dataclasses import dataclass
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from autotune.cache.estimate import hit_seconds
from autotune.cache.files import announce_read, identity, may_change_unseen
from autotune.cache.guest import falling_back, on_import
from autotune.cache.parts import Parts, costs, current, serving
from autotune.cache.values import is_data, key_of, numpy_kinds
from autotune.dataset.contents import MISSING, SCALARS
from autotune.dataset.raw import extent, is_array
from autotune.patches import surround, surround_in_place


@dataclass(frozen=True)
class PureCall:
    """A function whose result follows from its first argument, a file or an array, and from plain other ones."""

    module: str
    name: str
    source: str  # what it calls its first argument
    may_vary: bool = False  # it is often given random arguments
    mapping_option: str = ""  # with which the result follows the file


CALLS = [
    PureCall("cv2", "imread", "filename"),
    PureCall("cv2", "imdecode", "buf"),
    PureCall("cv2", "resize", "src", may_vary=True),
    PureCall("torchvision.io.image", "read_image", "path"),
    PureCall("torchvision.io.image", "decode_image", "input"),
    PureCall("torchvision.io.image", "decode_jpeg", "input"),
    PureCall("torchvision.io.image", "decode_png", "input"),
    PureCall("torchvision.io.image", "decode_webp", "input"),
    PureCall("torchvision.io.image", "decode_gif", "input"),
    PureCall("soundfile", "read", "file", may_vary=True),
    PureCall("scipy.signal", "resample_poly", "x", may_vary=True),
    PureCall("scipy.signal", "resample", "x", may_vary=True),
    PureCall("torchaudio", "load", "uri", may_vary=True),
    PureCall("torchaudio.functional.functional", "resample", "waveform", may_vary=True),
    PureCall("numpy", "load", "file", mapping_option="mmap_mode"),
    PureCall("numpy", "loadtxt", "fname"),
    PureCall("numpy", "genfromtxt", "fname"),
    PureCall("pandas", "read_csv", "filepath_or_buffer"),
    PureCall("scipy.io", "loadmat", "file_name"),
    PureCall("torch.serialization", "load", "f", mapping_option="mmap"),
]


def install() -> None:
    for call in CALLS:
        on_import(call.module, partial(_patch, call))
    on_import("numpy", lambda numpy: surround(numpy.lib.npyio.NpzFile, "__getitem__", falling_back(_read_member)))


def _patch(call: PureCall, module: Any) -> None:
    original = getattr(module, call.name, None)
    surround_in_place(module, call.name, falling_back(partial(_call, call)))
    if inspect.isbuiltin(original):
        original.__module__ = "autotune.cache.opencv"


def reach_imported_names() -> None:
    """Patch what `from cv2 import imread` bound earlier, since a native function cannot be changed in place."""
    if (cv2 := sys.modules.get("cv2")) is None:
        return
    namespaces = [vars(one) for one in list(sys.modules.values()) if type(one) is ModuleType]
    # In a worker that is not forked, the script's functions have other globals than its module.
    script = list(getattr(sys.modules.get("__mp_main__"), "__dict__", {}).values())
    script += [member for one in script if isinstance(one, type) for member in vars(one).values()]
    namespaces += [one.__globals__ for one in script if isinstance(one, FunctionType)]
    for name in (call.name for call in CALLS if call.module == "cv2" and hasattr(cv2, call.name)):
        original = inspect.unwrap(patched := getattr(cv2, name))
        for namespace in namespaces:
            if namespace.get(name) is original and namespace.get("__name__") != "autotune.cache.opencv":
                namespace[name] = patched


def _call(call: PureCall, original: Any, /, *arguments: Any, **options: Any) -> Any:
    make, others = partial(original, *arguments, **options), dict(options)
    source = arguments[0] if arguments else others.pop(call.source, None)
    if isinstance(source, str | os.PathLike):
        announce_read(source)
    parts, rest = current(), (arguments[1:], others)
    # An array among the other arguments would be one to write into.
    if parts is None or options.get(call.mapping_option) or not is_data(rest, (torch.device, type, *numpy_kinds())):
        return make()
    if not costs[call].hits_pay and _is_in_memory(source):
        return make()
    if not isinstance(source, io.IOBase):
        return _recall(parts, call, source, rest, make)
    if source.closed or not (type(source) is io.BytesIO or identity(source)):
        return make()
    start = source.tell()

    def read() -> tuple[Any, int]:
        value, end = make(), source.tell()
        source.seek(start)  # in case it has to be read again
        return value, end

    value, end = _recall(parts, call, source, (rest, start), read)
    source.seek(end)
    return value


def _read_member(original: Any, archive: Any, key: Any) -> Any:
    make, zipped = partial(original, archive, key), archive.zip
    if (parts := current()) is None or not (member := zipped and zipped.NameToInfo.get(f"{key}.npy")):
        return make()
    # The archive's directory may be older than the file.
    return _recall(parts, PureCall("numpy", "npz", ""), zipped.fp, (key, member.CRC), make, reads_all=False)


def _recall(parts: Parts, call: PureCall, source: Any, rest: Any, make: Any, *, reads_all: bool = True) -> Any:
    began = time.perf_counter()
    known_by = _content(source) if reads_all and _is_in_memory(source) else identity(source)
    if known_by is None or not (key := key_of(call.module, call.name, known_by, rest)):
        return make()
    key_seconds = time.perf_counter() - began
    if (kept := parts.get(key)) is not MISSING:
        parts.has_new_source &= call.may_vary and _is_in_memory(source)
        return parts.checked(kept, make)
    began = time.perf_counter()
    with serving(None):
        made = make()
    leaves = _leaves_of(made)
    copying_seconds = hit_seconds(1, sum(len(extent(leaf)) for leaf in leaves))
    costs[call].add(time.perf_counter() - began, key_seconds + copying_seconds)
    parts.survey.own_seconds += key_seconds
    is_sound = _is_in_memory(source) or (identity(source) == known_by and not may_change_unseen(source))
    if (
        is_sound
        and made is not source
        and costs[call].hits_pay
        and _are_numbers(leaves)
        and _may_come_again(parts, call, source, key)
    ):
        parts.keep(key, made)
    return made


def _may_come_again(parts: Parts, call: PureCall, source: Any, key: bytes) -> bool:
    if not call.may_vary:
        parts.has_new_source = True
        return True
    if isinstance(source, io.IOBase | str | os.PathLike):
        parts.has_new_source = parts.is_new(key_of(call.name, identity(source) or _content(source)) or key)
    return parts.may_come_again(key)


def _is_in_memory(source: Any) -> bool:
    return isinstance(source, torch.Tensor) or is_array(source) or type(source) is io.BytesIO


def _content(source: Any) -> Any:
    if type(source) is io.BytesIO:
        return source.getvalue()
    return source


def _leaves_of(result: Any) -> list[Any]:
    if type(result) is getattr(sys.modules.get("pandas"), "DataFrame", None):
        return [block.values for block in result._mgr.blocks]
    return tree_leaves(result)


def _are_numbers(leaves: list[Any]) -> bool:
    """Making any other object may run the user's code, or leave a file open."""
    kinds: tuple[type, ...] = (*SCALARS, torch.Tensor, *numpy_kinds())
    are_plain = all(isinstance(one, kinds) or (is_array(one) and not one.dtype.hasobject) for one in leaves)
    return are_plain and any(map(extent, leaves))
