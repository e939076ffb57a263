"""Keeping large compressed arrays inflated and in pieces, so that any slice or crop of them is a hit."""

import contextlib
import functools
import io
import math
import os
import sys
import time
from functools import partial
from typing import Any

from autotune.cache import tiles
from autotune.cache.files import announce_read, identity, may_change_unseen
from autotune.cache.guest import falling_back, on_import
from autotune.cache.parts import Parts, current, serving
from autotune.cache.tiles import PIECE_BYTES, NotKept, Tiles
from autotune.cache.values import key_of
from autotune.dataset.contents import MISSING
from autotune.patches import surround
from autotune.stamps import Stamp, is_settled, stamp_of

_ALL = ()  # as nibabel's slicer
_COMPRESSED = (".gz", ".mgz", ".bz2", ".zst")
# Of a batch, while nothing shows that the rest of a volume will be asked for.
_MOST_RISKED_SECONDS = 0.1


def install() -> None:
    nifti, hdf5, zarr = map(falling_back, (_read_nifti, _read_hdf5, _read_zarr))
    on_import("nibabel.arrayproxy", lambda module: surround(module.ArrayProxy, "_get_unscaled", nifti))
    on_import("h5py", lambda h5py: surround(h5py.Dataset, "__getitem__", hdf5))
    on_import("zarr.core.array", lambda module: surround(module.Array, "__getitem__", zarr))


def _read_nifti(original: Any, proxy: Any, /, *arguments: Any, **options: Any) -> Any:
    """nibabel's own code reads from the inflated file, so the result also has its layout."""
    make, parts = partial(original, proxy, *arguments, **options), current(for_a_slice=True)
    path = getattr(proxy, "file_like", None)
    if parts is None or not isinstance(path, str) or not path.endswith(_COMPRESSED):
        return make()
    if parts.keeps_only_slices and any(one is _ALL for one in (*arguments, *options.values())):
        return make()
    if getattr(proxy, "_keep_file_open", True) or not (stamp := identity(path)):
        return make()
    announce_read(path)
    file = _Inflated(parts, path, stamp, proxy.offset + math.prod(proxy.shape) * proxy.dtype.itemsize)
    twin = object.__new__(type(proxy))
    vars(twin).update(vars(proxy), file_like=io.BufferedReader(file, PIECE_BYTES), _persist_opener=False, _mmap=False)
    vars(twin).pop("_opener", None)
    try:
        values = original(twin, *arguments, **options)
    except Exception:  # if it is nibabel's own, the real read raises it again
        parts.survey.misses += 1
    else:
        return values if file.is_new else parts.checked(values, make)
    return make()


class _Inflated(io.RawIOBase):
    """A compressed file's content, from the store. It is all inflated when a piece is missing."""

    def __init__(self, parts: Parts, path: str, stamp: Stamp, size: int) -> None:
        self.is_new = False
        self._parts, self._path, self._stamp, self._size = parts, path, stamp, size
        self._key = key_of("nifti", stamp, size, PIECE_BYTES) or b""
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = os.SEEK_SET) -> int:
        self._position = position + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        number, start = divmod(self._position, PIECE_BYTES)
        if (piece := self._parts.get(self._key_of(number))) is MISSING:
            self._inflate()
            piece = self._parts.get(self._key_of(number))
        if piece is MISSING:
            raise NotKept
        wanted = piece[start : start + len(buffer)]
        memoryview(buffer)[: len(wanted)] = wanted
        self._position += len(wanted)
        return len(wanted)

    def _key_of(self, number: int) -> bytes:
        return b"%b %d" % (self._key, number)

    def _inflate(self) -> None:
        parts, survey = self._parts, self._parts.survey
        is_too_risky = parts.terms.is_on_trial and survey.own_seconds > _MOST_RISKED_SECONDS
        if self.is_new or is_too_risky or not parts.store.has_room(self._size):
            raise NotKept
        self.is_new, survey.is_typical = True, False
        survey.misses += 1
        began, own_seconds = time.thread_time(), survey.own_seconds
        opener, numpy = sys.modules["nibabel.openers"].ImageOpener, sys.modules["numpy"]
        # The damage may lie beyond what is asked for.
        with contextlib.suppress(Exception), serving(None), opener(self._path) as file:
            for number, start in enumerate(range(0, self._size, PIECE_BYTES)):
                piece = bytearray(min(PIECE_BYTES, self._size - start))
                if file.readinto(piece) != len(piece) or identity(self._path) != self._stamp:
                    break
                survey.kept_bytes += parts.note(self._key_of(number), numpy.frombuffer(piece, "u1"))
        survey.own_seconds = own_seconds + time.thread_time() - began


def _read_hdf5(original: Any, dataset: Any, selection: Any, /, *arguments: Any, **options: Any) -> Any:
    make, parts = partial(original, dataset, selection, *arguments, **options), current(for_a_slice=True)
    if parts is None or arguments or options or not (source := _hdf5_identity(dataset)):
        return make()

    def read(box: tuple[slice, ...]) -> Any:
        values = original(dataset, box)
        if _hdf5_identity(dataset) != source:
            raise NotKept
        return values

    key = key_of("hdf5", source) or b""
    chunks = tiles.joined(dataset.chunks, dataset.shape, dataset.dtype)
    return Tiles(parts, dataset.shape, chunks, dataset.dtype, read, lambda _: key).select(selection, make)


def _hdf5_identity(dataset: Any) -> object:
    """None leaves the read to h5py, which will raise what it should."""
    h5py = sys.modules["h5py"]
    try:
        if not (dataset.chunks and dataset.compression):
            return None
        file = h5py.h5i.get_file_id(dataset.id)
        if file.get_intent() != h5py.h5f.ACC_RDONLY or file.get_access_plist().get_driver() != h5py.h5fd.SEC2:
            return None
        stamp, status = stamp_of(file.get_vfd_handle()), h5py.h5g.get_objinfo(dataset.id)
    except Exception:
        return None
    if stamp is None or not is_settled(stamp):
        return None
    # HDF5 remembers parts of an open file, so a handle is trusted only while its file is as it was.
    (stamps := _stamps_seen(status.fileno)).add(stamp)
    return (stamp, status.objno) if len(stamps) == 1 else None


@functools.lru_cache(4096)
def _stamps_seen(_opening: object) -> set[Stamp]:
    return set()


def _read_zarr(original: Any, array: Any, selection: Any) -> Any:
    """For Zarr 3, in a local folder. Each chunk is known by its own file."""
    make, parts, zarr = partial(original, array, selection), current(for_a_slice=True), sys.modules["zarr"]
    if parts is None or type(array.store) is not zarr.storage.LocalStore or array.order != "C":
        return make()
    folder, per_file = os.path.join(str(array.store.root), str(array.path)), array.shards or array.chunks
    layout = key_of("zarr", repr(array.metadata))

    def file_at(corner: tuple[int, ...]) -> str:
        place = tuple(at // length for at, length in zip(corner, per_file, strict=True))
        return os.path.join(folder, str(array.metadata.encode_chunk_key(place)))

    def key_at(corner: tuple[int, ...]) -> bytes:
        announce_read(path := file_at(corner))
        if not (stamp := identity(path)):
            raise NotKept
        return key_of(layout, stamp) or b""

    def read(box: tuple[slice, ...]) -> Any:
        if may_change_unseen(file_at(tuple(one.start for one in box))):
            raise NotKept
        return original(array, box)

    return Tiles(parts, array.shape, array.chunks, array.dtype, read, key_at).select(selection, make)
