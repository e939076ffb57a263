"""The parts of loading that are the same in every epoch, kept by what they were made from.

The patched functions ask `current()` for the cache of the batch that this thread is loading.
"""

import contextlib
import itertools
import logging
import os
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from autotune.cache.effects import note_effect
from autotune.cache.estimate import Survey
from autotune.cache.store import Store
from autotune.cache.values import pack_exactly
from autotune.dataset.contents import Opaque
from autotune.dataset.digest import digest
from autotune.findings.finding import Finding
from autotune.patches import precede

HITS_BETWEEN_CHECKS = 256
_TIMED_FIRST, _LEAST_CALLS_A_HIT = 8, 2
_MOST_USUAL_CALLS, _MOST_KINDS = 4, 10_000

_hits = itertools.count()


@dataclass(frozen=True)
class Terms:
    """Where results are kept. Without a store nothing is, and nothing is patched."""

    store: Store | None = None
    is_asked_for: bool = False
    is_on_trial: bool = False  # no sample has come again yet
    is_timed: bool = False  # though it is off, for a comparison


@dataclass
class Costs:
    """The time that this process has spent on one kind of call, and that hits would have taken in its place."""

    timings: int = 0
    call_seconds: float = 0
    hit_seconds: float = 0

    def add(self, call_seconds: float, hit_seconds: float) -> None:
        self.timings += 1
        self.call_seconds += call_seconds
        self.hit_seconds += hit_seconds

    @property
    def hits_pay(self) -> bool:
        return self.timings < _TIMED_FIRST or self.call_seconds >= _LEAST_CALLS_A_HIT * self.hit_seconds


costs: defaultdict[object, Costs] = defaultdict(Costs)


class UsualCalls:
    """The first few calls that a loader made on each kind of input. Further ones most likely have random arguments."""

    def __init__(self) -> None:
        self._calls: defaultdict[object, set[object]] = defaultdict(set)

    def note(self, kind: object, call: object) -> bool:
        """Return whether it is one of them."""
        if len(self._calls) > _MOST_KINDS:
            self._calls.clear()
        calls = self._calls[kind]
        if len(calls) < _MOST_USUAL_CALLS:
            calls.add(call)
        return call in calls


class _Thread(threading.local):
    """The cache of the batch that this thread is loading."""

    parts: "Parts | None" = None
    has_spoken: bool = False  # in a warning or a log record, since the last look-up


_thread = _Thread()


def install() -> None:
    precede(warnings, "_showwarnmsg", _note_output)
    precede(logging.Logger, "makeRecord", _note_output)


def _note_output(*_: Any, **__: Any) -> None:
    _thread.has_spoken = True
    note_effect("logs or warns")


def keep_nothing_of_this() -> None:
    """The result that is being made may be wrong."""
    _thread.has_spoken = True


def forget_output() -> None:
    """What was said so far is no part of the next result."""
    _thread.has_spoken = False


def current(*, for_a_slice: bool = False) -> "Parts | None":
    parts = _thread.parts
    if parts and parts.keeps_only_slices and not for_a_slice:
        return None
    return parts


def beneath_a_sample() -> "Parts | None":
    """Where whole samples are kept, only the volumes that several of them are cut from are worth keeping too."""
    if (parts := _thread.parts) is None:
        return None
    return Parts(parts.terms, parts.survey, keeps_only_slices=True)


@contextlib.contextmanager
def serving(parts: "Parts | None") -> Iterator[None]:
    outer, _thread.parts = _thread.parts, parts
    try:
        yield
    finally:
        _thread.parts = outer


class Parts(Opaque):
    """One batch's access to kept results, with the spot checks that keep them right."""

    def __init__(
        self, terms: Terms, survey: Survey, usual: UsualCalls | None = None, *, keeps_only_slices: bool = False
    ) -> None:
        assert terms.store is not None
        self.terms, self.store = terms, terms.store
        self.survey = survey
        self.usual = usual or UsualCalls()
        self.keeps_only_slices = keeps_only_slices
        self.has_new_source = False  # the file that was decoded last had not been before

    def get(self, key: bytes) -> Any:
        forget_output()
        value, size = self.store.get(key, may_view=self.terms.is_asked_for)
        if size and self.survey.entries is not None:
            self.survey.entries.append((key, size))
        return value

    def note(self, key: bytes, value: Any, borrowed: frozenset[int] = frozenset()) -> int:
        """Store `value`, if it can be packed and has room. Return the size that it took."""
        if _thread.has_spoken:  # and a hit would be silent
            return 0
        began, size = time.thread_time(), 0
        with contextlib.suppress(Exception):  # whatever its own pickling raises
            size = self.store.put(key, pack_exactly(value, borrowed=borrowed))
        if size and self.survey.entries is not None:
            self.survey.entries.append((key, size))
        self.survey.own_seconds += time.thread_time() - began
        return size

    def keep(self, key: bytes, value: Any, borrowed: frozenset[int] = frozenset(), *, is_decoded: bool = True) -> None:
        """Store a result that was missed."""
        self.survey.has_decoded |= is_decoded
        self.survey.misses += 1
        if not self.store.is_full:
            self.survey.kept_bytes += self.note(key, value, borrowed)

    def is_new(self, key: bytes) -> bool:
        """Return whether no process has asked this of it before."""
        return bool(self.note(b"seen" + key, None))

    def may_come_again(self, key: bytes, *, is_usual: bool = True) -> bool:
        """For a call whose input may be random. A usual one on a new file is trusted, and others must repeat."""
        return (self.has_new_source and is_usual) or not self.is_new(key)

    def checked(self, kept: Any, make: Callable[[], Any], *, is_decoded: bool = True) -> Any:
        """Return `kept`. Now and then make it again, which catches the changes that no key shows."""
        self.survey.hits += 1
        self.survey.has_decoded |= is_decoded
        # Workers that are forked for each epoch must not all start with a check.
        if (next(_hits) + 97 * os.getpid()) % HITS_BETWEEN_CHECKS != 1:
            return kept
        with serving(None):
            made = make()
        if digest(made) != digest(kept) and not self.store.is_closed:
            self.store.close()
            warnings.warn(f"autotune has stopped caching: {Finding('cache_disagrees')}", stacklevel=2)
        return made
