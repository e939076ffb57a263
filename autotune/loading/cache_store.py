"""Samples in one block of shared memory, within a hard budget."""

import contextlib
import multiprocessing
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

from autotune.dataset.contents import MISSING, Opaque
from autotune.loading.packing import ALIGNMENT, Packed, aligned, unpack
from autotune.loading.shared import SharedBlock

# The block is 64-bit words (these counters, then each sample's offset) followed by the entries.
_USED, _STORED, _REFUSED, _OFFSETS = range(4)
_ABSENT, _BEING_WRITTEN = 0, 1
_WORD = 8
# The entry of a tiny sample; more offsets than such entries would be wasted.
_LEAST_ENTRY_BYTES = 2 * ALIGNMENT
_LOCK_SECONDS = 1.0


class CacheStore(Opaque):
    """First come, first kept: under shuffling any eviction policy would only thrash."""

    def __init__(self, samples: int, budget_bytes: int) -> None:
        self._samples = samples
        self._block = SharedBlock(max(budget_bytes, _LEAST_ENTRY_BYTES))
        # The kernel frees a descriptor's lock when its holder is killed, and leaves nothing behind.
        self._process_lock = None if self._block.descriptor else multiprocessing.get_context("spawn").Lock()
        self._attach()
        self._words[_USED] = aligned(len(self._words) * _WORD)

    def _attach(self) -> None:
        self._memory = self._block.view()
        self._slots = min(self._samples, self._block.size // _LEAST_ENTRY_BYTES)
        self._words = self._memory[: (_OFFSETS + self._slots) * _WORD].cast("Q")
        self._thread_locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheStore, (self._samples, self._block.size)  # a copy or a checkpoint starts empty

    def _share(self) -> tuple[Any, ...]:
        return _reopen, (self._samples, self._block.size, self._block.handle(), self._process_lock)

    @property
    def used_bytes(self) -> int:
        return self._words[_USED]

    @property
    def stored(self) -> int:
        return self._words[_STORED]

    @property
    def refused(self) -> bool:
        return bool(self._words[_REFUSED])

    def refuse(self) -> None:
        """Turn the cache off, in every process."""
        self._words[_REFUSED] = 1

    def wants(self, index: int) -> bool:
        # Full once an average entry no longer fits.
        room = self._block.size - self.used_bytes
        has_room = room * max(self.stored, 1) >= self.used_bytes - len(self._words) * _WORD
        return has_room and 0 <= index < self._slots and self._words[_OFFSETS + index] == _ABSENT

    def get(self, index: int) -> Any:
        """A private copy of the sample, or MISSING."""
        start = self._words[_OFFSETS + index] if 0 <= index < self._slots else _ABSENT
        if start <= _BEING_WRITTEN:
            return MISSING
        header_bytes = int.from_bytes(self._memory[start : start + _WORD], "little")
        skeleton, sizes = pickle.loads(self._memory[start + _WORD : start + _WORD + header_bytes])
        start += aligned(_WORD + header_bytes)
        buffers = []
        for size in sizes:
            buffers.append(bytearray(self._memory[start : start + size]))
            start += aligned(size)
        return unpack(skeleton, buffers)

    def put(self, index: int, sample: Packed) -> None:
        header = _header(sample)
        size = entry_bytes(sample)
        with self._locked() as held:
            start = self.used_bytes
            if not held or self._words[_OFFSETS + index] != _ABSENT or start + size > self._block.size:
                return
            self._words[_OFFSETS + index] = _BEING_WRITTEN
            self._words[_USED] += size
            self._words[_STORED] += 1
        self._memory[start : start + len(header)] = header
        sample.write(self._memory, start + aligned(len(header)))
        with self._locked():  # also a memory barrier: the entry is whole before anyone can find it
            self._words[_OFFSETS + index] = start

    @contextlib.contextmanager
    def _locked(self) -> Iterator[bool]:
        if self._process_lock is not None:
            held = self._process_lock.acquire(timeout=_LOCK_SECONDS)
            try:
                yield held
            finally:
                if held:
                    self._process_lock.release()
        elif sys.platform != "win32":
            import fcntl

            assert self._block.descriptor is not None
            # By pid, since a fork may have copied this lock while it was held.
            with self._thread_locks.setdefault(os.getpid(), threading.Lock()):
                fcntl.lockf(self._block.descriptor, fcntl.LOCK_EX)
                try:
                    yield True
                finally:
                    fcntl.lockf(self._block.descriptor, fcntl.LOCK_UN)


ForkingPickler.register(CacheStore, CacheStore._share)


def entry_bytes(sample: Packed) -> int:
    return aligned(len(_header(sample))) + sample.buffer_bytes


def _header(sample: Packed) -> bytes:
    header = pickle.dumps((sample.skeleton, [len(buffer) for buffer in sample.buffers]))
    return len(header).to_bytes(_WORD, "little") + header


def _reopen(samples: int, size: int, handle: Any, process_lock: Any) -> CacheStore:
    store = object.__new__(CacheStore)
    store._samples, store._block, store._process_lock = samples, SharedBlock(size, handle), process_lock
    store._attach()
    return store
