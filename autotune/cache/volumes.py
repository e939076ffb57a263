"""Keeping large compressed arrays inflated, so that any slice or crop of them is a hit."""

import contextlib
import functools
import io
import math
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from autotune.cache.files import announce_read, identity
from autotune.cache.guest import falling_back, on_import
from autotune.cache.parts import Parts, current, serving
from autotune.cache.store import LEAST_MAPPED_BYTES
from autotune.cache.values import key_of
from autotune.dataset.contents import MISSING
from autotune.patches import surround
from autotune.stamps import Stamp, is_settled, stamp_of
from autotune.units import MB

# Each worker may hold this much while it inflates.
_MOST_INFLATED_BYTES = 512 * MB
_COMPRESSED = (".gz", ".mgz", ".bz2", ".zst")
# Of a batch, while nothing shows that the rest of a volume will be asked for.
_MOST_RISKED_SECONDS = 0.1


def install() -> None:
    nifti, hdf5 = falling_back(_read_nifti), falling_back(_read_hdf5)
    on_import("nibabel.arrayproxy", lambda module: surround(module.ArrayProxy, "_get_unscaled", nifti))
    on_import("h5py", lambda h5py: surround(h5py.Dataset, "__getitem__", hdf5))


def _inflated(parts: Parts, key: bytes, size: int, inflate: Callable[[], Any]) -> tuple[Any, bool]:
    """Return the array, or None if it is not to be had, and whether it was kept already."""
    if (kept := parts.get(key, may_map=True)) is not MISSING:
        return kept, True
    is_too_risky = parts.terms.is_on_trial and parts.survey.own_seconds > _MOST_RISKED_SECONDS
    if is_too_risky or size > _MOST_INFLATED_BYTES or not parts.store.has_room(size):
        parts.survey.misses += 1
        return None, False
    began, made = time.thread_time(), None
    with contextlib.suppress(Exception), serving(None):  # the damage may lie outside what is asked for
        made = inflate()
    parts.survey.own_seconds += time.thread_time() - began
    parts.survey.is_typical = False
    parts.keep(key, made)
    return made, False


def _read_nifti(original: Any, proxy: Any, /, *arguments: Any, **options: Any) -> Any:
    """nibabel's own code reads from the inflated file, so the result also has its layout."""
    make, parts = partial(original, proxy, *arguments, **options), current()
    path = getattr(proxy, "file_like", None)
    if parts is None or not isinstance(path, str) or not path.endswith(_COMPRESSED):
        return make()
    if getattr(proxy, "_keep_file_open", True) or not (stamp := identity(path)):
        return make()
    size = proxy.offset + math.prod(proxy.shape) * proxy.dtype.itemsize

    def inflate() -> Any:
        with sys.modules["nibabel.openers"].ImageOpener(path) as file:
            content = file.read(size)
        if len(content) == size and identity(path) == stamp:
            return sys.modules["numpy"].frombuffer(bytearray(content), "u1")
        return None

    announce_read(path)
    content, was_kept = _inflated(parts, key_of("nifti", stamp, size) or b"", size, inflate)
    if content is None:
        return make()
    twin = object.__new__(type(proxy))
    vars(twin).update(vars(proxy), file_like=_Reader(memoryview(content)), _persist_opener=False, _mmap=False)
    vars(twin).pop("_opener", None)
    values = original(twin, *arguments, **options)
    return parts.checked(values, make) if was_kept else values


class _Reader(io.RawIOBase):
    """A file over memory. Unlike BytesIO, it makes no copy."""

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self._position = 0

    def seek(self, position: int, whence: int = os.SEEK_SET) -> int:
        self._position = position + (0, self._position, len(self._memory))[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        piece = self._memory[self._position : self._position + len(buffer)]
        memoryview(buffer)[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)


def _read_hdf5(original: Any, dataset: Any, selection: Any, /, *arguments: Any, **options: Any) -> Any:
    """It is kept in slabs of whole chunks along the first axis."""
    make, parts = partial(original, dataset, selection, *arguments, **options), current()
    if parts is None or arguments or options or not (plan := _plan_reading(dataset, selection)):
        return make()
    source, rows, others = plan
    chunk_bytes = dataset.chunks[0] * math.prod(dataset.shape[1:]) * dataset.dtype.itemsize
    height = dataset.chunks[0] * math.ceil(LEAST_MAPPED_BYTES / chunk_bytes)
    pieces, were_kept = [], True

    def inflate(first: int) -> Any:
        slab = original(dataset, slice(first, first + height))
        return slab if _hdf5_identity(dataset) == source else None

    while rows:
        first = rows[0] - rows[0] % height
        key, size = key_of("hdf5", source, first) or b"", chunk_bytes * height // dataset.chunks[0]
        slab, was_kept = _inflated(parts, key, size, partial(inflate, first))
        if slab is None:
            return make()
        pieces.append(slab[(slice(rows[0] - first, rows.stop - first, rows.step), *others)])
        rows, were_kept = rows[len(pieces[-1]) :], were_kept and was_kept
    values = sys.modules["numpy"].concatenate(pieces)
    if _is_whole_number(_as_tuple(selection)[0]):
        values = values[0].copy()
    return parts.checked(values, make) if were_kept else values


def _plan_reading(dataset: Any, selection: Any) -> tuple[object, range, tuple[Any, ...]] | None:
    """Return the dataset's identity, the rows, and the rest of the selection. None leaves it to h5py."""
    with contextlib.suppress(Exception):  # which will raise what it should
        dtype, first, *others = dataset.dtype, *_as_tuple(selection)
        if not (dataset.compression and dtype.kind in "iuf" and dtype.isnative and not dtype.metadata):
            return None
        if first is Ellipsis and not others:
            first = slice(None)
        if not all(map(_is_plain_index, (first, *(one for one in others if one is not Ellipsis)))):
            return None
        # NumPy raises here for what is out of range.
        if not sys.modules["numpy"].broadcast_to(0, dataset.shape)[(first, *others)].size:
            return None
        rows = range(dataset.shape[0])[first]
        if not isinstance(rows, range):
            rows = range(rows, rows + 1)
        if source := _hdf5_identity(dataset):
            return source, rows, tuple(others)
    return None


def _hdf5_identity(dataset: Any) -> object:
    h5py = sys.modules["h5py"]
    file = h5py.h5i.get_file_id(dataset.id)
    if file.get_intent() != h5py.h5f.ACC_RDONLY or file.get_access_plist().get_driver() != h5py.h5fd.SEC2:
        return None
    stamp, status = stamp_of(file.get_vfd_handle()), h5py.h5g.get_objinfo(dataset.id)
    if stamp is None or not is_settled(stamp):
        return None
    # HDF5 remembers parts of an open file, so a handle is trusted only while its file is as it was.
    (stamps := _stamps_seen(status.fileno)).add(stamp)
    return (stamp, status.objno) if len(stamps) == 1 else None


@functools.lru_cache(4096)
def _stamps_seen(_opening: object) -> set[Stamp]:
    return set()


def _as_tuple(selection: Any) -> tuple[Any, ...]:
    if isinstance(selection, tuple):
        return selection or (Ellipsis,)
    return (selection,)


def _is_whole_number(index: Any) -> bool:
    return type(index) is int or isinstance(index, sys.modules["numpy"].integer)


def _is_plain_index(index: Any) -> bool:
    if type(index) is slice:
        return index.step is None or index.step > 0
    return _is_whole_number(index)
