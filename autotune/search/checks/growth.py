"""Whether loading keeps memory, as a dataset with a cache of its own does."""

import copy
import ctypes
import gc
import sys
import time
from collections import deque
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from autotune.dataset.fetching import Fetch, Fetching
from autotune.loading.batches import tensors_in
from autotune.model.settings import Settings
from autotune.probe.thread import kernel_counters
from autotune.search.checks.rehearsal import Stage, shortened

# Three stretches: the first may set things up, and growth must last through both of the others.
# Those two are then loaded again.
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


def _unhindered_seconds() -> float:
    """A clock that stands still while this thread waits for a core."""
    return time.perf_counter() - kernel_counters()[0]


def _weighing(fetching: Fetching) -> Fetch:
    gc.freeze()  # so that each collection is quick
    load = fetching.start()

    def fetch(tickets: list[Any]) -> tuple[int, int, float]:
        began = _unhindered_seconds()
        loaded = sum(tensor.numel() * tensor.element_size() for one in tickets for tensor in tensors_in(load(one)))
        seconds = _unhindered_seconds() - began
        return _allocated_bytes(), loaded, seconds

    return fetch


def measure_growth(stage: Stage) -> Growth | None:
    """None where the system does not say."""
    if sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"):
        return None
    # From further on, since the trainer may already hold the epoch's first samples.
    deadline = time.perf_counter() + _SKIPPING_SECONDS
    reached = takewhile(lambda _: time.perf_counter() < deadline, stage.recipe.tickets)
    whole = list(deque(map(copy.copy, reached), maxlen=3 * _BATCHES_A_STRETCH))
    if len(whole) < 3 * _BATCHES_A_STRETCH:
        return Growth()
    is_batched = stage.recipe.fetching.batched and isinstance(whole[0], list)
    scale = max(1, len(whole[0]) / _SAMPLES_A_BATCH) if is_batched else 1
    tickets = [shortened(one, _SAMPLES_A_BATCH) for one in whole] if is_batched else whole
    stretches = [tickets[at : at + _BATCHES_A_STRETCH] for at in range(0, len(tickets), _BATCHES_A_STRETCH)]
    stretches += stretches[1:]
    try:
        with stage.untouched(), stage.feed(Settings().updated(num_workers=1), _weighing, tickets=stretches) as feed:
            feed.start_epoch()
            allocated, loaded, seconds = zip(*(feed.take() for _ in stretches), strict=True)
    except Exception:  # a collate function may insist on whole batches
        return None
    kept = min(allocated[1] - allocated[0], allocated[2] - allocated[1])
    is_quicker_again = max(min(seconds[3:]) * _QUICKER_FROM_A_CACHE, _LEAST_SPARED_SECONDS) < min(seconds[1:3])
    is_a_cache = is_quicker_again and kept > max(_LEAST_CACHED_BYTES, _CACHE_SHARE * loaded[2])
    return Growth(kept * (is_a_cache or kept > _NOISE_BYTES) * scale / _BATCHES_A_STRETCH, is_a_cache)
