"""Whether loading keeps memory, as a dataset with a cache of its own does, or a decoder that leaks."""

import copy
import ctypes
import gc
import math
import sys
import time
from collections import deque
from dataclasses import dataclass
from itertools import islice, pairwise, takewhile
from typing import Any, NamedTuple

from autotune.dataset.fetching import Fetch, Fetching
from autotune.handover.batches import tensors_in
from autotune.loading.feed import Feed
from autotune.probe.thread import kernel_counters
from autotune.search.checks.rehearsal import SAMPLES_A_BATCH, Stage, shortened
from autotune.tuning.settings import Settings

# The first stretch may set things up, and growth must last through all the others. Each of those is loaded twice.
# What looks like a cache must hold to the last, since a new worker's page faults can look like one for a while.
_LEAST_STRETCHES, _MOST_STRETCHES = 3, 8
_BATCHES_A_STRETCH = 2
_PASSES_OF_A_STREAM = 5
_PYTHON_BLOCK_BYTES = 48
_SKIPPING_SECONDS = 0.2
# An interpreter's own tables grow while it warms up: by 4 to 5 kB a stretch under PyG's collating.
_NOISE_BYTES = 16_384
# A dataset that keeps its samples may keep them as bytes, a quarter of the floats that it yields.
_CACHE_SHARE, _LEAST_CACHED_BYTES, _QUICKER_FROM_A_CACHE = 0.2, 256, 3
_LEAST_SPARED_SECONDS = 0.004  # for a stretch
_ONE_WORKER = Settings().updated(num_workers=1, persistent_workers=True)


@dataclass(frozen=True)
class Growth:
    """What a worker is left holding for each batch."""

    kept_bytes: float = 0  # when the samples are new to it
    leaked_bytes: float = 0  # even when they are not, so that it grows in every epoch
    is_a_cache: bool = False  # it keeps the samples, and so gives them far sooner a second time


class _Weight(NamedTuple):
    """A worker's state after it has loaded one stretch of batches."""

    allocated_bytes: int
    loaded_bytes: int
    seconds: float


class _Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


def measure_growth(stage: Stage) -> Growth | None:
    """Return None where the system does not say what is allocated."""
    if sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"):
        return None
    batches = _some_tickets(stage)
    if len(batches) < _LEAST_STRETCHES * _BATCHES_A_STRETCH:
        return Growth()
    scale = 1 / _BATCHES_A_STRETCH
    if stage.recipe.fetching.batched and isinstance(batches[0], list):
        scale *= max(1, len(batches[0]) / SAMPLES_A_BATCH)
        batches = [shortened(one) for one in batches]
    first, *others = zip(*[iter(batches)] * _BATCHES_A_STRETCH, strict=False)
    stretches = [first]
    if not stage.recipe.fetching.is_stream:
        stretches += [one for one in others for _ in range(2)]

    def in_a_new_worker() -> Growth:
        with stage.untouched(by_workers=True), stage.feed(_ONE_WORKER, _weighing, tickets=stretches) as feed:
            if stage.recipe.fetching.is_stream:
                return _over_passes(feed, scale)
            return _over_stretches(feed, len(others), scale)

    try:
        if (growth := in_a_new_worker()).is_a_cache:  # one on a disk would serve the next worker from the start
            return in_a_new_worker()
        return growth
    except Exception:  # a collate function may insist on whole batches
        return None


def _some_tickets(stage: Stage) -> list[Any]:
    most = _MOST_STRETCHES * _BATCHES_A_STRETCH
    if stage.recipe.fetching.is_stream:
        return list(islice(stage.recipe.tickets, most))
    # From further on, since the trainer may already hold the epoch's first samples.
    deadline = time.perf_counter() + _SKIPPING_SECONDS
    reached = takewhile(lambda _: time.perf_counter() < deadline, stage.recipe.tickets)
    return list(deque(map(copy.copy, reached), maxlen=most))


def _over_stretches(feed: Feed, pairs: int, scale: float) -> Growth:
    feed.start_epoch()
    before = feed.take()
    kept = leaked = new_seconds = again_seconds = math.inf
    is_a_cache = False
    for loaded_stretches in range(2, pairs + 2):
        new, again = feed.take(), feed.take()
        kept = min(kept, new.allocated_bytes - before.allocated_bytes)
        leaked = min(leaked, again.allocated_bytes - new.allocated_bytes)
        new_seconds, again_seconds = min(new_seconds, new.seconds), min(again_seconds, again.seconds)
        is_quicker_again = max(again_seconds * _QUICKER_FROM_A_CACHE, _LEAST_SPARED_SECONDS) < new_seconds
        is_a_cache = is_quicker_again and kept > max(_LEAST_CACHED_BYTES, _CACHE_SHARE * new.loaded_bytes)
        if loaded_stretches >= _LEAST_STRETCHES and not is_a_cache:
            break
        before = again
    if not is_a_cache:
        kept = _beyond_noise(kept)
    return Growth(kept * scale, _beyond_noise(leaked) * scale, is_a_cache)


def _over_passes(feed: Feed, scale: float) -> Growth:
    """Weigh a stream at the same point of several passes, where its shuffle buffers are equally full."""
    weights = []
    for _ in range(_PASSES_OF_A_STREAM):
        feed.start_epoch()
        weights.append(feed.take().allocated_bytes)
    leaked = _beyond_noise(min(later - earlier for earlier, later in pairwise(weights)))
    return Growth(leaked_bytes=leaked * scale)


def _beyond_noise(grown_bytes: float) -> float:
    if grown_bytes > _NOISE_BYTES:
        return grown_bytes
    return 0


def _weighing(fetching: Fetching) -> Fetch:
    load = fetching.start()

    def fetch(tickets: tuple[Any, ...]) -> _Weight:
        began = _unhindered_seconds()
        loaded = sum(tensor.numel() * tensor.element_size() for one in tickets for tensor in tensors_in(load(one)))
        seconds = _unhindered_seconds() - began
        return _Weight(_allocated_bytes(), loaded, seconds)

    return fetch


def _unhindered_seconds() -> float:
    """Read a clock that stands still while this thread waits for a core."""
    return time.perf_counter() - kernel_counters()[0]


def _allocated_bytes() -> int:
    """Return the heap in use. Unlike the resident size, it falls as soon as something is freed."""
    gc.collect()
    report = ctypes.CDLL(None).mallinfo2
    report.restype = _Heap
    counts = report().counts
    mapped, in_use = counts[4], counts[7]
    return int(mapped + in_use + _PYTHON_BLOCK_BYTES * sys.getallocatedblocks())
