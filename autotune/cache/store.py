"""Values by key in one block of shared memory, within a hard budget that can only shrink."""

import contextlib
import ctypes
import multiprocessing
import pickle
import sys
import time
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

from autotune.dataset.contents import MISSING, Opaque
from autotune.handover.packing import ALIGNMENT, Packed, aligned, unpack
from autotune.handover.shared import SharedBlock
from autotune.probe.share import available_ram_bytes
from autotune.units import GB, MB

KEY_BYTES = 16


class _Header(ctypes.Structure):
    """The start of the block. A word for each hash bucket follows, and then the entries.

    Entries count only between the floor and the limit. No address is used twice, so a reader needs no lock: it looks
    at those two again after it has copied.
    """

    _fields_ = tuple((name, ctypes.c_uint64) for name in ("floor", "used", "limit", "stored", "is_full", "has_shed"))


class Notes(ctypes.Structure):
    """What those who use the store must tell each other's processes. The counts take no lock: about right will do."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in ("samples_refused", "parts_stopped", "samples_loaded", "hits", "late_hits", "late_misses")
    )


_WORD = 8
_BUCKETS = (ctypes.sizeof(_Header) + ctypes.sizeof(Notes)) // _WORD
# An entry is these words, its key, a pickle, and the buffers. Its bucket's next entry lies at a higher address.
_NEXT, _END, _PICKLE_BYTES, _KEY = range(4)
_HEAD_BYTES = _KEY * _WORD + KEY_BYTES
_LEAST_ENTRY_BYTES = 2 * ALIGNMENT
_LEAST_BUCKETS = 4096
# From here on, mapping a buffer costs less than copying it.
LEAST_MAPPED_BYTES = 4 * MB
_LOCK_SECONDS = 1.0
# RAM is short below this, or below a tenth of what was available at first. The store leaves half as much again.
_MOST_RESERVE_BYTES = 4 * GB
_MARGIN = 1.5
# Asking takes some 100 microseconds, and in between a worker stores at most 100 MB.
_MEMORY_POLL_SECONDS = 0.1


class CacheStore(Opaque):
    """A hash table that processes share. What came first stays, since under shuffling any eviction would thrash."""

    def __init__(self, entries: int, budget_bytes: int) -> None:
        """`entries` is a guess, which sizes the index."""
        self.budget_bytes = max(budget_bytes, 4 * _LEAST_ENTRY_BYTES)
        self._buckets = min(max(entries, _LEAST_BUCKETS), self.budget_bytes // _LEAST_ENTRY_BYTES)
        self._reserve_bytes = min(_MOST_RESERVE_BYTES, (available_ram_bytes() or 0) / 10)
        # Where addresses cost nothing, there are enough to start over once.
        self._block = SharedBlock(aligned(self.budget_bytes * (2 if sys.platform == "linux" else 1)))
        self._process_lock = None
        if not self._block.descriptor:
            self._process_lock = multiprocessing.get_context("spawn").Lock()
        self._attach()
        self._header.floor = self._header.used = self._index_bytes
        self._header.limit = self.budget_bytes

    def _attach(self) -> None:
        self._memory = self._block.view()
        self._words = self._memory.cast("Q")
        self._poll_at = 0.0
        self._index_bytes = aligned((_BUCKETS + self._buckets) * _WORD)
        self._header = _Header.from_buffer(self._memory)
        self.notes = Notes.from_buffer(self._memory, ctypes.sizeof(_Header))

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheStore, (self._buckets, self.budget_bytes)  # a copy or a checkpoint starts empty

    def _share(self) -> tuple[Any, ...]:
        plain = {name: vars(self)[name] for name in ("budget_bytes", "_buckets", "_reserve_bytes", "_process_lock")}
        return _reopen, (plain, self._block.size, self._block.handle())

    @property
    def used_bytes(self) -> int:
        return self._index_bytes + self.entry_bytes

    @property
    def entry_bytes(self) -> int:
        return int(max(0, min(self._header.used, self._header.limit) - self._header.floor))

    @property
    def stored(self) -> int:
        """The count of entries, including any that were shed."""
        return int(self._header.stored)

    @property
    def has_stored(self) -> bool:
        return bool(self._header.used > self._index_bytes)

    @property
    def is_full(self) -> bool:
        return bool(self._header.is_full)

    @property
    def has_shed(self) -> bool:
        return bool(self._header.has_shed)

    def get(self, key: bytes) -> Any:
        """Return a private copy of the value, or MISSING."""
        start, _ = self._find(key)
        if not start or not (end := self._words[start // _WORD + _END]):
            return MISSING
        at = start + _HEAD_BYTES
        head = bytes(self._memory[at : at + self._words[start // _WORD + _PICKLE_BYTES]])
        if not self._holds(start, end):
            return MISSING
        skeleton, sizes = pickle.loads(head)
        at, buffers = aligned(at + len(head)), []
        for size in sizes:
            buffers.append(self._buffer(at, size))
            at += aligned(size)
        try:
            value = unpack(skeleton, buffers)
        except Exception:  # shed meanwhile, or of a class that this process cannot make
            return MISSING
        if not self._holds(start, end):
            return MISSING
        return value

    def _buffer(self, start: int, size: int) -> memoryview:
        """Return a private mapping, or else the store's own memory, read-only so that `unpack` copies it."""
        if size >= LEAST_MAPPED_BYTES and (mapped := self._block.private_view(start, size)):
            return mapped
        return self._memory[start : start + size].toreadonly()

    def put(self, key: bytes, value: Packed) -> bool:
        head = pickle.dumps((value.skeleton, [len(buffer) for buffer in value.buffers]))
        size = aligned(_HEAD_BYTES + len(head)) + value.buffer_bytes
        header, words = self._header, self._words
        try:
            with self._locked():
                start, (found, link) = header.used, self._find(key)
                if found or self.is_full:
                    return False
                if start + size > header.limit:
                    header.is_full = size < self.budget_bytes / 4  # after a giant, smaller ones may still fit
                    return False
                self._memory[start + _KEY * _WORD : start + _HEAD_BYTES] = key
                words[start // _WORD + _PICKLE_BYTES] = len(head)
                words[link], header.used = start, start + size
            at = start + _HEAD_BYTES
            for piece in (memoryview(head), *value.buffers):
                self._block.write(at, piece)
                at = aligned(at + len(piece))
            with self._locked():  # also a memory barrier: the entry is whole before anyone can read it
                words[start // _WORD + _END] = start + size
                header.stored += 1
        except OSError:  # out of memory or descriptors
            return False
        return True

    def mind_memory(self) -> None:
        """Stop growing, and give back the newest entries, once the machine or the cgroup runs short."""
        if (now := time.monotonic()) < self._poll_at:
            return
        self._poll_at = now + _MEMORY_POLL_SECONDS
        if self._lacking_bytes() > 0:
            with contextlib.suppress(OSError), self._locked():  # another worker may have seen to it
                self._shed(self._lacking_bytes())

    def shed(self, size_bytes: float) -> None:
        """Give back that much, and never grow again."""
        with contextlib.suppress(OSError), self._locked():
            self._shed(size_bytes)

    def start_over(self) -> None:
        with contextlib.suppress(OSError), self._locked():
            header, floor = self._header, self._header.floor
            if header.used == floor:
                return
            header.floor, header.stored = header.used, 0
            self._memory[_BUCKETS * _WORD : self._index_bytes] = bytes(self._index_bytes - _BUCKETS * _WORD)
            if self._block.release(floor, header.used) and not self.has_shed:
                header.limit = min(self._block.size, header.used + self.budget_bytes - self._index_bytes)
                header.is_full = False

    def _lacking_bytes(self) -> float:
        available = available_ram_bytes()
        if available is None:
            return 0
        return _MARGIN * self._reserve_bytes - available

    def _shed(self, size_bytes: float) -> None:
        if size_bytes > 0:
            header = self._header
            header.is_full = header.has_shed = True
            if self._block.descriptor:  # other shared memory cannot be given back in part
                header.limit = header.floor + int(max(0, self.entry_bytes - size_bytes))
                self._block.release(header.limit, self._block.size)

    def _holds(self, start: int, end: int) -> bool:
        return bool(self._header.floor <= start and end <= self._header.limit)

    def _find(self, key: bytes) -> tuple[int, int]:
        """Return the entry's address or 0, and the word that points, or would point, to it."""
        link = _BUCKETS + int.from_bytes(key[:_WORD], "little") % self._buckets
        while (start := self._words[link]) and self._holds(start, start + _HEAD_BYTES):
            if self._memory[start + _KEY * _WORD : start + _HEAD_BYTES] == key:
                return start, link
            link = start // _WORD + _NEXT
        return 0, link

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        if self._process_lock is None:
            with self._block.locked():
                yield
            return
        if not self._process_lock.acquire(timeout=_LOCK_SECONDS):  # its holder may have been killed
            self._header.is_full = True
            raise TimeoutError
        try:
            yield
        finally:
            self._process_lock.release()


ForkingPickler.register(CacheStore, CacheStore._share)


def _reopen(plain: dict[str, Any], size: int, handle: Any) -> CacheStore:
    store = object.__new__(CacheStore)
    vars(store).update(plain, _block=SharedBlock(size, handle))
    store._attach()
    return store
