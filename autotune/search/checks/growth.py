"""Whether loading keeps memory, as a dataset with a cache of its own does."""

import copy
import ctypes
import gc
import math
import sys
import time
from collections import deque
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from autotune.dataset.fetching import Fetch, Fetching
from autotune.handover.batches import tensors_in
from autotune.loading.feed import Feed
from autotune.probe.thread import kernel_counters
from autotune.search.checks.rehearsal import Stage, shortened
from autotune.tuning.settings import Settings

# The first stretch may set things up, and growth must last through all the others. Each of those is loaded twice.
# What looks like a cache must hold to the last, since a new worker's page faults can look like one for a while.
_LEAST_STRETCHES, _MOST_STRETCHES = 3, 8
_BATCHES_A_STRETCH, _SAMPLES_A_BATCH = 2, 3
_PYTHON_BLOCK_BYTES = 48
_SKIPPING_SECONDS = 0.2
# An interpreter's own tables grow while it warms up: by 4 to 5 kB a stretch under PyG's collating.
_NOISE_BYTES = 16_384
# A dataset that keeps its samples may keep them as bytes, a quarter of the floats that it yields.
_CACHE_SHARE, _LEAST_CACHED_BYTES, _QUICKER_FROM_A_CACHE = 0.2, 256, 3
_LEAST_SPARED_SECONDS = 0.004  # for a stretch


class _Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


def _allocated_bytes() -> int:
    """Unlike the resident size, it falls as soon as something is freed."""
    gc.collect()
    report = ctypes.CDLL(None).mallinfo2
    report.restype = _Heap
    counts = report().counts
    mapped, in_use = counts[4], counts[7]
    return int(mapped + in_use + _PYTHON_BLOCK_BYTES * sys.getallocatedblocks())


@dataclass(frozen=True)
class Growth:
    kept_bytes: float = 0  # by a worker, for each batch
    is_a_cache: bool = False  # it keeps the samples, and so gives them far sooner a second time


class _Weight(NamedTuple):
    allocated: int
    loaded: int
    seconds: float


def _unhindered_seconds() -> float:
    """A clock that stands still while this thread waits for a core."""
    return time.perf_counter() - kernel_counters()[0]


def _weighing(fetching: Fetching) -> Fetch:
    gc.freeze()  # so that each collection is quick
    load = fetching.start()

    def fetch(tickets: tuple[Any, ...]) -> _Weight:
        began = _unhindered_seconds()
        loaded = sum(tensor.numel() * tensor.element_size() for one in tickets for tensor in tensors_in(load(one)))
        seconds = _unhindered_seconds() - began
        return _Weight(_allocated_bytes(), loaded, seconds)

    return fetch


def measure_growth(stage: Stage) -> Growth | None:
    """None where the system does not say."""
    if sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"):
        return None
    # From further on, since the trainer may already hold the epoch's first samples.
    deadline = time.perf_counter() + _SKIPPING_SECONDS
    reached = takewhile(lambda _: time.perf_counter() < deadline, stage.recipe.tickets)
    whole = list(deque(map(copy.copy, reached), maxlen=_MOST_STRETCHES * _BATCHES_A_STRETCH))
    if len(whole) < _LEAST_STRETCHES * _BATCHES_A_STRETCH:
        return Growth()
    is_batched = stage.recipe.fetching.batched and isinstance(whole[0], list)
    scale = max(1, len(whole[0]) / _SAMPLES_A_BATCH) if is_batched else 1
    tickets = [shortened(one, _SAMPLES_A_BATCH) for one in whole] if is_batched else whole
    first, *others = zip(*[iter(tickets)] * _BATCHES_A_STRETCH, strict=False)
    stretches = [first, *(one for one in others for _ in range(2))]
    try:
        one_worker = Settings().updated(num_workers=1)
        with stage.untouched(by_workers=True), stage.feed(one_worker, _weighing, tickets=stretches) as feed:
            kept, is_a_cache = _least_kept(feed, len(others))
    except Exception:  # a collate function may insist on whole batches
        return None
    return Growth(kept * (is_a_cache or kept > _NOISE_BYTES) * scale / _BATCHES_A_STRETCH, is_a_cache)


def _least_kept(feed: Feed, pairs: int) -> tuple[float, bool]:
    """For a stretch, and whether that is a cache."""
    feed.start_epoch()
    before, kept, new_seconds, again_seconds = feed.take(), math.inf, math.inf, math.inf
    is_a_cache = False
    for loaded_stretches in range(2, pairs + 2):
        new, again = feed.take(), feed.take()
        kept, before = min(kept, new.allocated - before.allocated), again
        new_seconds, again_seconds = min(new_seconds, new.seconds), min(again_seconds, again.seconds)
        is_quicker_again = max(again_seconds * _QUICKER_FROM_A_CACHE, _LEAST_SPARED_SECONDS) < new_seconds
        is_a_cache = is_quicker_again and kept > max(_LEAST_CACHED_BYTES, _CACHE_SHARE * new.loaded)
        if loaded_stretches >= _LEAST_STRETCHES and not is_a_cache:
            break
    return kept, is_a_cache
