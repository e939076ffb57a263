"""What we add inside torch's worker processes."""

import contextlib
import ctypes
import multiprocessing
import os
import random
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import _DatasetKind, get_worker_info
from torch.utils.data._utils import collate
from torch.utils.data._utils.worker import _generate_state

from autotune.dataset.generators import global_states
from autotune.loading.cache import through_cache
from autotune.loading.cache_store import CacheStore
from autotune.loading.pool import Pool
from autotune.loading.recipe import Fetch, Fetching

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


@dataclass(frozen=True)
class _Fetcher:
    fetch: Fetch


@dataclass
class WorkerSetup:
    """The `worker_init_fn` of the loader that we run; it calls the user's own."""

    user_init: Callable[[int], None] | None
    instrument: Callable[[Fetching], Fetch]
    cache: CacheStore | None
    inbox: int | None  # None leaves the hand-over to torch
    most_buffers: int
    epoch_seed: Any  # a shared integer: the base seed that fresh workers would get this epoch

    def __call__(self, worker: int) -> None:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        self._pool = None
        if self.inbox is not None:
            self._pool = Pool(self.inbox, worker, self.most_buffers)
            _keep_freed_memory()
            if collate.default_collate_fn_map.get(torch.Tensor) is collate.collate_tensor_fn:
                collate.default_collate_fn_map[torch.Tensor] = _stack_privately
        self._seed = self.epoch_seed.value
        before = global_states()
        if self.user_init:
            self.user_init(worker)
        self._init_seeds = global_states() != before
        # Torch calls this at the start of every epoch. Stepping in here leaves `get_worker_info().dataset` alone.
        _DatasetKind.create_fetcher = self._begin_epoch  # type: ignore[method-assign]

    def _begin_epoch(self, kind: int, dataset: Any, batched: bool, collate_fn: Any, drop_last: bool) -> Any:
        info = get_worker_info()
        fetching = Fetching(dataset, batched, collate_fn, drop_last)
        if info is None or dataset is not info.dataset:  # a loader inside the user's dataset
            return _Fetcher(fetching.start())
        if self._seed != self.epoch_seed.value:
            self._seed = self.epoch_seed.value
            _seed_like_a_fresh_worker(info, self._seed)
            # A stream's init may narrow its shard, and must not do so twice.
            if self.user_init and self._init_seeds and not fetching.is_stream:
                self.user_init(info.id)
        fetch, pool = self.instrument(through_cache(fetching, self.cache)), self._pool
        return _Fetcher(fetch if pool is None else lambda ticket: pool.send(fetch(ticket)))


def _seed_like_a_fresh_worker(info: Any, base_seed: int) -> None:
    object.__setattr__(info, "seed", base_seed + info.id)
    random.seed(info.seed)
    torch.manual_seed(info.seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(_generate_state(base_seed, info.id))


def _stack_privately(batch: Any, *, collate_fn_map: Any = None) -> Any:
    """Torch's default collate would take a new shared segment, the very cost that the pool avoids."""
    first = batch[0]
    if type(first) is torch.Tensor and first.layout is torch.strided and not (first.is_nested or first.is_quantized):
        return torch.stack(batch, 0, out=first.new_empty((len(batch), *first.shape)))
    return collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)


def _keep_freed_memory() -> None:
    """glibc returns large blocks to the kernel, and faulting them in again costs more than filling them."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_MAX, 0)
            mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _exit_with_parent() -> None:
    """Torch's workers miss their parent's death under forkserver, or while stuck in the dataset."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
