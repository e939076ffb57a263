"""The parts of loading that are the same in every epoch, kept by what they were made from.

The patched decoders and transforms ask `current()` for the cache of the loader that this thread is loading for.
"""

import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from autotune.cache.store import CacheStore
from autotune.cache.values import key_of, pack_exactly, unpack_exactly
from autotune.dataset.contents import MISSING, Opaque
from autotune.dataset.digest import digest
from autotune.findings.finding import Finding
from autotune.handover.packing import Packed

HITS_BETWEEN_CHECKS = 256
# In a store's notes.
SAMPLES_REFUSED, _STOPPED, _SAMPLES_LOADED, _LATE_HITS, _LATE_MISSES, _HITS = range(6)
# Inputs that are known only by their content may be random. From the second epoch, they must be seen to come again.
_LEAST_LATE_MISSES, _MOST_MISSES_A_HIT = 64, 10


class _Thread(threading.local):
    parts: "Parts | None" = None


_thread = _Thread()


def current() -> "Parts | None":
    parts = _thread.parts
    return parts if parts is not None and parts.is_on else None


@contextlib.contextmanager
def serving(parts: "Parts | None") -> Iterator[None]:
    outer, _thread.parts = _thread.parts, parts
    try:
        yield
    finally:
        _thread.parts = outer


def key_or_none(*parts: Any) -> bytes | None:
    try:
        return key_of(*parts)
    except Exception:  # whatever their own pickling raises
        return None


class Parts(Opaque):
    def __init__(self, store: CacheStore, epoch_samples: int) -> None:
        self._store = store
        self._epoch_samples = epoch_samples

    @property
    def is_on(self) -> bool:
        """Where whole samples are kept, their parts would only take room."""
        return bool(self._store.notes[SAMPLES_REFUSED]) and not self._store.notes[_STOPPED]

    @property
    def is_full(self) -> bool:
        return self._store.is_full

    def get(self, key: bytes) -> Any:
        return self._store.get(key, unpack_exactly)

    def keep(self, key: bytes, value: Any, *, seconds: float = 0, borrowed: frozenset[int] = frozenset()) -> None:
        """`seconds` is what making it took."""
        if not self.is_full:
            with contextlib.suppress(Exception):  # it cannot be packed, and so is made again each time
                self._put(key, pack_exactly(value, borrowed=borrowed), seconds)

    def _put(self, key: bytes, packed: Packed, seconds: float) -> None:
        self._store.mind_memory()
        self._store.put(key, packed)

    def recall(self, key: bytes, make: Callable[[], Any], keep: Callable[..., None] | None = None) -> Any:
        """What `make` gives, from the cache if it is there."""
        if (kept := self.get(key)) is not MISSING:
            return self.checked(kept, make)
        began = time.perf_counter()
        with serving(None):
            made = make()
        (keep or self.keep)(key, made, seconds=time.perf_counter() - began)
        return made

    def checked(self, kept: Any, make: Callable[[], Any]) -> Any:
        """Now and then it is made again, which catches the changes that no key shows."""
        self._store.notes[_HITS] += 1
        if self._store.notes[_HITS] % HITS_BETWEEN_CHECKS != 1:
            return kept
        with serving(None):
            made = make()
        if self.is_on and digest(made) != digest(kept):
            self._store.notes[_STOPPED] = 1
            self._store.start_over()
            warnings.warn(f"autotune has stopped caching: {Finding('cache_disagrees')}", stacklevel=2)
        return made

    def count_samples(self, count: int) -> None:
        self._store.notes[_SAMPLES_LOADED] += count  # without a lock, since about right will do

    def count_content(self, *, is_hit: bool) -> None:
        if self._store.notes[_SAMPLES_LOADED] > self._epoch_samples:
            self._store.notes[_LATE_HITS if is_hit else _LATE_MISSES] += 1

    @property
    def contents_repeat(self) -> bool:
        notes = self._store.notes
        return notes[_LATE_MISSES] <= _LEAST_LATE_MISSES + _MOST_MISSES_A_HIT * notes[_LATE_HITS]
