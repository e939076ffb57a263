"""Values by key, in two files that any number of processes share without a lock."""

import contextlib
import functools
import hashlib
import io
import mmap
import os
import pickle
import struct
import sys
import threading
import weakref
import zlib
from collections.abc import Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NamedTuple

from autotune.cache import place
from autotune.cache.effects import discount, our_own
from autotune.cache.files import installation
from autotune.dataset.contents import MISSING, Opaque
from autotune.handover.packing import ALIGNMENT, Packed, aligned, unpack
from autotune.probe.share import available_ram_bytes
from autotune.units import GB, MB

KEY_BYTES = 16
_MOST_SCRATCH_BYTES = 4 * MB  # that a thread holds on to. A larger entry is read into memory of its own
_MOST_ENTRY_BYTES = 2 * GB  # that one call can write
_MOST_PIECES = 1024  # likewise
_UNKNOWN_RAM_BYTES = 8 * GB

# An entry is this head, a pickle, the buffers and the key again, each aligned.
_HEAD = struct.Struct(f"{KEY_BYTES}sQQ32x")  # the key, a checksum of all after the head, and the pickle's size
# The index is a row of hash tables, each four times the last. A key is in the first whose bucket had room.
_SLOT = struct.Struct(f"{KEY_BYTES}sQQ")  # the key, and the entry's start and size
_BUCKET_BYTES, _FIRST_BUCKETS, _TABLES = 8 * _SLOT.size, 256, 12
_CLOSED = b"closed".ljust(_BUCKET_BYTES)  # comes before the tables


class _Slot(NamedTuple):
    """Where in the index a key is or would be, and what that says of its entry."""

    at: int
    start: int = 0
    size: int = 0


class _Files(threading.local):
    """One thread's opening of a store."""

    depth = 0
    entries: io.FileIO | None = None
    index: io.FileIO | None = None
    scratch = bytearray()


class Store(Opaque):
    """A file of entries that only grows, and an index that points at those which are whole.

    What came first stays, since under shuffling any eviction would thrash. An entry is checked as it is read, so a
    race, a killed writer, a full disk or a damaged file can only lose it. The files are not mapped, since touching a
    map of one that was cut short kills the process.
    """

    def __init__(self, stem: str, limit_bytes: float, salt: bytes = b"", *, is_in_ram: bool = False) -> None:
        self.stem = stem
        self.limit_bytes = limit_bytes
        self._salt = salt
        self._is_in_ram = is_in_ram
        self._files = _Files()

    def __reduce__(self) -> tuple[Any, ...]:
        return private_store, (self.limit_bytes,)  # a copy or a checkpoint starts empty

    def _share(self) -> tuple[Any, ...]:
        return functools.partial(Store, is_in_ram=self._is_in_ram), (self.stem, self.limit_bytes, self._salt)

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        """Around a batch. Between batches nobody holds the files, so removing them frees the disk."""
        files = self._files
        files.depth += 1
        try:
            yield
        finally:
            files.depth -= 1
            if not files.depth:
                for file in filter(None, (files.entries, files.index)):
                    file.close()
                files.entries = files.index = None

    def _open(self) -> tuple[io.FileIO, io.FileIO]:
        files, flags = self._files, os.O_RDWR | getattr(os, "O_BINARY", 0)
        if files.entries is None or files.index is None:
            sys.audit(place.USE_EVENT, os.path.dirname(self.stem))
            with our_own():
                files.entries = files.entries or io.FileIO(os.open(f"{self.stem}.entries", flags | os.O_APPEND), "r+")
                files.index = io.FileIO(os.open(f"{self.stem}.index", flags), "r+")
        return files.entries, files.index

    @property
    def held_bytes(self) -> int:
        with contextlib.suppress(OSError), self.kept_open():
            return self._open()[0].seek(0, os.SEEK_END)
        return 0

    @property
    def is_closed(self) -> bool:
        with contextlib.suppress(OSError), self.kept_open():
            return _read(self._open()[1], 0, len(_CLOSED)) == _CLOSED
        return True

    def close(self) -> None:
        """Drop every entry, and take no more, in all processes."""
        with contextlib.suppress(OSError), self.kept_open():
            _write(self._open()[1], 0, _CLOSED)
        _remove(self.stem, os.getpid())

    def has_room(self, size_bytes: int) -> bool:
        """It takes at most half of what the disk had free, and leaves the reserve."""
        if size_bytes > _MOST_ENTRY_BYTES or self.is_closed:
            return False
        held, (free, reserve) = self.held_bytes + size_bytes, self._free_and_reserve()
        return held <= self.limit_bytes and free - size_bytes > max(held, reserve)

    @property
    def is_full(self) -> bool:
        """Whether only crumbs of room are left, which are not worth the packing of a value."""
        return not self.has_room(min(self.held_bytes // 100, MB))

    def give_way(self) -> None:
        """Close it if others have since filled the disk, and may soon need what it takes."""
        free, reserve = self._free_and_reserve()
        if free < reserve / 2 and self.held_bytes:
            self.close()

    def _free_and_reserve(self) -> tuple[float, float]:
        free, reserve = place.free_and_reserve(os.path.dirname(self.stem))
        if self._is_in_ram:
            free = min(free, available_ram_bytes() or 0)
        return free, reserve

    def get(self, key: bytes, *, may_view: bool = False) -> tuple[Any, int]:
        """Return a private copy of the value, or MISSING, and its size.

        With `may_view`, a large array stays in the memory that it was read into, and so cannot grow in place.
        """
        key = self._salted(key)
        # Unpickling can raise anything, as for a class that this process cannot make.
        with contextlib.suppress(Exception), self.kept_open():
            if entry := self._entry(key, self._find(key)):
                if not may_view or len(entry) <= _MOST_SCRATCH_BYTES:
                    entry = entry.toreadonly()  # which `unpack` copies
                at = _HEAD.size + _HEAD.unpack_from(entry)[2]
                (skeleton, sizes), buffers = pickle.loads(entry[_HEAD.size : at]), []
                for size in sizes:
                    at = aligned(at)
                    buffers.append(entry[at : at + size])
                    at += size
                return unpack(skeleton, buffers), len(entry)
        return MISSING, 0

    def put(self, key: bytes, value: Packed) -> int:
        """Return the size of the new entry, or 0 if it was there already or could not be kept."""
        key, head = self._salted(key), pickle.dumps((value.skeleton, [len(buffer) for buffer in value.buffers]))
        pieces: list[Any] = []
        for piece in (head, *value.buffers, key.rjust(ALIGNMENT)):
            pieces += [piece, bytes(-len(piece) % ALIGNMENT)]
        size = _HEAD.size + sum(map(len, pieces))
        with contextlib.suppress(OSError), self.kept_open():
            entries, index = self._open()
            if not self.has_room(size) or self._entry(key, self._find(key)):
                return 0
            written = _append(entries, [_HEAD.pack(key, _checksum(pieces), len(head)), *pieces])
            discount(written_bytes=written)
            if written == size:
                _write(index, self._find(key).at, _SLOT.pack(key, entries.tell() - size, size))
                return size
        return 0

    def _salted(self, key: bytes) -> bytes:
        return hashlib.blake2b(key, digest_size=KEY_BYTES, key=self._salt).digest()

    def _find(self, key: bytes) -> _Slot:
        index, number = self._open()[1], int.from_bytes(key, "little")
        table, buckets = len(_CLOSED), _FIRST_BUCKETS
        for _ in range(_TABLES):
            at = table + number % buckets * _BUCKET_BYTES
            bucket = _read(index, at, _BUCKET_BYTES).ljust(_BUCKET_BYTES, b"\0")
            for held, start, size in _SLOT.iter_unpack(bucket):
                if held == key or not size:
                    return _Slot(at, start, size)
                at += _SLOT.size
            table, buckets = table + buckets * _BUCKET_BYTES, 4 * buckets
        raise OSError("the index is full")

    def _entry(self, key: bytes, slot: _Slot) -> memoryview | None:
        """Return it if it is whole."""
        files, (entries, _) = self._files, self._open()
        if slot.size < _HEAD.size or slot.start + slot.size > entries.seek(0, os.SEEK_END):
            return None
        if len(files.scratch) < slot.size <= _MOST_SCRATCH_BYTES:
            files.scratch = bytearray(slot.size)
        entry = memoryview(files.scratch)[: slot.size]
        if len(entry) < slot.size:
            entry = _fresh_memory(slot.size)
        entries.seek(slot.start)
        if entries.readinto(entry) != slot.size:
            return None
        held, checksum, _ = _HEAD.unpack_from(entry)
        if held != key or entry[-KEY_BYTES:] != key or checksum != _checksum([entry[_HEAD.size :]]):
            return None
        return entry


ForkingPickler.register(Store, Store._share)


def shared_store(limit_bytes: float = float("inf"), *, may_use_ram: bool) -> Store:
    """Return the node's. One that does not last stays small enough for the page cache."""
    if not os.environ.get(place.DIRECTORY_VARIABLE):
        limit_bytes = min(limit_bytes, (available_ram_bytes() or _UNKNOWN_RAM_BYTES) / 2)
    return _made(place.shared_folder(may_use_ram=may_use_ram) / "all", limit_bytes, installation())


def private_store(limit_bytes: float) -> Store:
    """Return a new one, which lasts as long as this object."""
    store = _made(place.own_folder() / os.urandom(8).hex(), limit_bytes, b"")
    weakref.finalize(store, _remove, store.stem, os.getpid()).atexit = False  # the report still asks for its size
    return store


def _made(stem: Path, limit_bytes: float, salt: bytes) -> Store:
    for suffix in (".entries", ".index"):
        if not stem.with_suffix(suffix).exists():
            stem.with_suffix(suffix).touch(0o600)
    return Store(str(stem), limit_bytes, salt, is_in_ram=place.file_system_of(stem) == "tmpfs")


def _remove(stem: str, owner: int) -> None:
    for suffix in (".index", ".entries") if os.getpid() == owner else ():
        with contextlib.suppress(OSError):
            os.remove(stem + suffix)


def _fresh_memory(size: int) -> memoryview:
    """In large pages where there are some, since touching small ones takes longer than the read."""
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def _read(file: io.FileIO, at: int, size: int) -> bytes:
    file.seek(at)
    data = file.read(size)
    discount(read_bytes=len(data))
    return data


def _write(file: io.FileIO, at: int, data: bytes) -> None:
    file.seek(at)
    discount(written_bytes=file.write(data))


def _append(file: io.FileIO, pieces: Sequence[Any]) -> int:
    """In one call, which the kernel does not interleave with another's."""
    if sys.platform == "win32" or len(pieces) > _MOST_PIECES:
        return file.write(b"".join(pieces))
    return os.writev(file.fileno(), pieces)


def _checksum(pieces: Sequence[Any]) -> int:
    """Adding up words is ten times as fast as a CRC."""
    if (numpy := sys.modules.get("numpy")) is None:
        return functools.reduce(lambda total, piece: zlib.crc32(piece, total), pieces, 0)
    total = 0
    for piece in pieces:
        words = len(piece) // 8
        total += int.from_bytes(piece[8 * words :], sys.byteorder)
        if words:
            total += int(numpy.add.reduce(numpy.frombuffer(piece, "u8", words)))
    return total % 2**64
