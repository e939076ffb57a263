"""The parts of loading that are the same in every epoch, kept by what they were made from.

The patched decoders and transforms ask `current()` for the cache of the loader that this thread is loading for.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from autotune.cache.store import CacheStore
from autotune.cache.values import pack_exactly
from autotune.dataset.contents import Opaque
from autotune.dataset.digest import digest
from autotune.findings.finding import Finding
from autotune.handover.packing import Packed

HITS_BETWEEN_CHECKS = 256
# Inputs that are known only by their content may be random. From the second epoch, they must be seen to come again.
_LEAST_LATE_MISSES, _MOST_MISSES_A_HIT = 64, 10


class _Thread(threading.local):
    """The cache of the loader that this thread is loading for."""

    parts: "Parts | None" = None


_thread = _Thread()


def current() -> "Parts | None":
    parts = _thread.parts
    if parts is None or not parts.is_on:
        return None
    return parts


@contextlib.contextmanager
def serving(parts: "Parts | None") -> Iterator[None]:
    outer, _thread.parts = _thread.parts, parts
    try:
        yield
    finally:
        _thread.parts = outer


class Parts(Opaque):
    """Decoded files and transformed pictures in a store, with the spot checks that keep them right."""

    def __init__(self, store: CacheStore, epoch_samples: int) -> None:
        self._store = store
        self._epoch_samples = epoch_samples

    @property
    def is_on(self) -> bool:
        """Whether parts are kept. Where whole samples are kept, their parts would only take room."""
        return bool(self._store.notes.samples_refused) and not self._store.notes.parts_stopped

    @property
    def is_full(self) -> bool:
        return self._store.is_full

    def get(self, key: bytes) -> Any:
        return self._store.get(key)

    def keep(self, key: bytes, value: Any, *, seconds: float = 0, borrowed: frozenset[int] = frozenset()) -> None:
        """Store `value`, which took `seconds` to make."""
        if not self.is_full:
            with contextlib.suppress(Exception):  # it cannot be packed, and so is made again each time
                self._put(key, pack_exactly(value, borrowed=borrowed), seconds)

    def _put(self, key: bytes, packed: Packed, seconds: float) -> None:
        self._store.mind_memory()
        self._store.put(key, packed)

    def checked(self, kept: Any, make: Callable[[], Any]) -> Any:
        """Return `kept`. Now and then make it again, which catches the changes that no key shows."""
        self._store.notes.hits += 1
        if self._store.notes.hits % HITS_BETWEEN_CHECKS != 1:
            return kept
        with serving(None):
            made = make()
        if self.is_on and digest(made) != digest(kept):
            self._store.notes.parts_stopped = True
            self._store.start_over()
            warnings.warn(f"autotune has stopped caching: {Finding('cache_disagrees')}", stacklevel=2)
        return made

    def count_samples(self, count: int) -> None:
        self._store.notes.samples_loaded += count

    def count_content(self, *, is_hit: bool) -> None:
        notes = self._store.notes
        if notes.samples_loaded > self._epoch_samples:
            notes.late_hits += is_hit
            notes.late_misses += not is_hit

    @property
    def contents_repeat(self) -> bool:
        notes = self._store.notes
        return bool(notes.late_misses <= _LEAST_LATE_MISSES + _MOST_MISSES_A_HIT * notes.late_hits)
