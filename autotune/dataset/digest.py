"""Short fingerprints of what a sample or a batch holds."""

import contextlib
import hashlib
import pickle
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from autotune.dataset.contents import SCALARS, attributes_of
from autotune.dataset.raw import bytes_at

_MOST_DEPTH = 8

# One fingerprint for each field, so that a field that is random can be left out of a comparison.
Digest = dict[str, str]


def digest(value: Any) -> Digest:
    fields: Digest = {}
    _collect(value, "", fields, 0)
    return fields


def _collect(value: Any, path: str, fields: Digest, depth: int) -> None:
    content = _content(value)
    if content is not None or depth > _MOST_DEPTH:
        fields[path] = content or type(value).__name__
        return
    parts = parts_of(value)
    fields[path] = f"{type(value).__name__} of {len(parts)}"
    if not parts:
        with contextlib.suppress(Exception):  # whatever its own pickling raises, its type is all we can tell
            fields[path] += _checksum(pickle.dumps(value))
    for key, part in parts.items():
        _collect(part, f"{path}/{key}", fields, depth + 1)


def parts_of(value: Any) -> dict[Any, Any]:
    """Return what a part of a batch holds, by key, index or name."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return attributes_of(value)


def _content(value: Any) -> str | None:
    if isinstance(value, SCALARS) or (type(value) is list and len(value) > 16 and isinstance(value[0], SCALARS)):
        return hashlib.blake2b(repr(value).encode(errors="replace"), digest_size=8).hexdigest()
    if isinstance(value, set | frozenset):
        return _content(repr(sorted(map(repr, value))))
    if isinstance(value, torch.Tensor):
        return _tensor_content(value)
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        if value.dtype.hasobject:
            data = repr(value.tolist()).encode()
        else:
            data = value.tobytes()
        return f"{value.dtype}{value.shape}{_checksum(data)}"
    if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame | pandas.Series):
        labels = "".join(str(_content(axis.to_numpy())) for axis in value.axes)
        return f"{labels}{_content(str(value.dtypes))}{_content(value.to_numpy())}"
    if (image := sys.modules.get("PIL.Image")) and isinstance(value, image.Image):
        return f"{value.mode}{value.size}{_checksum(value.tobytes())}"
    return None


def _tensor_content(tensor: torch.Tensor) -> str:
    if tensor.is_nested:
        return "".join(map(_tensor_content, tensor.unbind()))
    if tensor.is_mkldnn or tensor.layout is not torch.strided:
        if tensor.is_mkldnn:
            tensor = tensor.to_dense()
        else:
            tensor = tensor.to_sparse().coalesce().values()
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    data: bytes | memoryview
    if flat.numel():
        data = bytes_at(flat.data_ptr(), flat.numel() * flat.element_size(), flat)
    else:
        data = b""
    return f"{flat.dtype}{tuple(flat.shape)}{_checksum(data)}"


def _checksum(data: bytes | memoryview) -> str:
    # CRC-32 keeps up with batches of hundreds of megabytes, and nobody is forging samples.
    return f"{zlib.crc32(data):08x}"
