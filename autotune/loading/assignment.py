"""What one worker is given, and how it sets itself up. Its methods run in the worker."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.reduction import ForkingPickler
from operator import methodcaller
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage
from torch.utils.data import Sampler, graph_settings
from torch.utils.data._utils.worker import WorkerInfo
from torch.utils.data.dataloader import _get_distributed_settings, _sharding_worker_init_fn

from autotune import patches
from autotune.cache.caches import Cache, through_cache
from autotune.cache.parts import Terms
from autotune.dataset.changes import Snapshot, loading_snapshot
from autotune.dataset.contents import reach
from autotune.dataset.fetching import Fetch, Fetching, Ticket
from autotune.dataset.generators import all_generators, global_generators, marks, moved
from autotune.dataset.handles import let_go_of_the_trainers, rewritten_files, unshare_files
from autotune.loading.counters import Loaded, load
from autotune.loading.seeding import EpochSeed, load_noting_draws, mixed


@dataclass(kw_only=True)
class Assignment:
    """A worker under fixed settings, which is seeded as torch seeds its own."""

    worker: int
    workers: int
    fetching: Fetching
    user_init: Callable[[int], None] | None
    instrument: Callable[[Fetching], Fetch] = methodcaller("start")
    cache: Cache | None
    seed: EpochSeed
    is_forked: bool
    # The user's own loader has no workers.
    stands_in_for_trainer: bool
    # The user's own loader has no such worker, so their seeding may not allow for it.
    is_unforeseen: bool = False
    persists: bool = False  # into later epochs, with whatever a stream has counted
    foreign_pipes: list[int] = field(default_factory=list)
    ranks_and_rank: tuple[int, int] = field(default_factory=_get_distributed_settings)

    def begin(self, own_socket: int) -> None:
        if self.is_forked and (self.is_unforeseen or self.stands_in_for_trainer):
            unshare_files(also_writable=self.stands_in_for_trainer)
        if self.is_forked and self.stands_in_for_trainer:
            let_go_of_the_trainers(self.foreign_pipes, own_socket)
        seeded_by_init = self.become_torchs_worker()
        if self.is_unforeseen:
            self._seed_apart(seeded_by_init)
        self._generators = all_generators(self.fetching)
        self._first_states = {one.name: mixed(one.mark()) for one in self._generators}
        self._snapshot: Snapshot | None = None
        if self.stands_in_for_trainer:
            self._snapshot = loading_snapshot(self.fetching)
            rewritten_files().found = None

    def become_torchs_worker(self) -> frozenset[str]:
        """Return the global generators that `worker_init_fn` has seeded or used."""
        dataset, seed = self.fetching.dataset, self.seed
        if self.is_forked:
            self._surroundings = None
        else:
            self._surroundings = _code_state(self.fetching, self.user_init)
        seed.seed_like_torch(self.worker)
        patches.set_worker_info(
            WorkerInfo(id=self.worker, num_workers=self.workers, seed=seed.base + self.worker, dataset=dataset)
        )
        shared = global_generators()
        before = marks(shared)
        if self.fetching.is_datapipe:
            graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed.base))
            _sharding_worker_init_fn(self.user_init, *self.ranks_and_rank, self.worker)
        elif self.user_init:
            self.user_init(self.worker)
        return moved(shared, before)

    def _seed_apart(self, seeded_by_init: frozenset[str]) -> None:
        """For a stream. Workers that `worker_init_fn` has seeded alike may be splitting one shuffle between them."""
        for one in global_generators():
            if one.name in seeded_by_init:
                self.seed.seed(one, one.mark())
            elif one.name in self.seed.salts:
                self.seed.seed(one, self.worker)

    def start_epoch(self) -> Fetch:
        self._is_first_batch = True
        return self.instrument(through_cache(self.fetching, self.cache))

    def follow(self, terms: Terms | None) -> None:
        if self.cache and terms:
            self.cache.terms = terms

    def load(self, fetch: Fetch, number: int, ticket: Ticket, order: Any, is_sampled: bool) -> Loaded:
        """`order` is for subclasses."""
        loaded = load_noting_draws(partial(load, fetch, number, ticket, is_sampled), self._generators)
        if self._first_states:
            loaded.first_states = {name: self._first_states[name] for name in loaded.drew}
            self._first_states = {}
        loaded.wrote = self._written()
        self._is_first_batch = False
        return loaded

    def _written(self) -> str | None:
        """Return what the last batch wrote that the trainer would have kept."""
        if self._snapshot is None:
            return None
        writes = [one for one in self._snapshot.writes() if not one.is_shared]
        if self._is_first_batch:  # it may open a handle
            writes = [one for one in writes if type(one.old) in (int, float) and not self.persists]
        if writes:
            return writes[0].path
        return rewritten_files().found

    @property
    def needs_fresh_imports(self) -> bool:
        """Whether a warm process is unfit once a file that its import read has changed."""
        return True

    def left_no_trace(self) -> bool:
        """Whether the modules here are still as a new process would have them."""
        return self._surroundings is not None and not self._surroundings.writes(math.inf)

    def pickled(self, copies: dict[int, Any]) -> bytes:
        stream = io.BytesIO()
        pickler = ForkingPickler(stream)
        if self.stands_in_for_trainer:
            pickler = CopyingPickler(stream)
            pickler.copies = copies
        pickler.dump(self)
        return stream.getvalue()


class OnDevice(Exception):
    """A tensor would have travelled by its handle, which has been reported to zero it in the trainer."""


class CopyingPickler(ForkingPickler):
    """Torch would move the trainer's tensors into shared memory, and so cut them off from arrays that view them."""

    copies: dict[int, Any]  # by address; one serves all workers

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor | torch.UntypedStorage) and value.device.type != "cpu":
            raise OnDevice(f"the dataset or the collate function holds a tensor on the {value.device.type} device")
        if type(value) is not torch.UntypedStorage or value.is_shared():
            return NotImplemented
        if value._cdata not in self.copies:
            self.copies[value._cdata] = value.clone()
        return reduce_storage(self.copies[value._cdata])


def _code_state(fetching: Fetching, user_init: Any) -> Snapshot:
    """The globals and class attributes that loading can reach. They outlive an assignment."""
    reached = (value for _, value in reach(fetching.roots | {"worker_init_fn": user_init}, (Sampler,)))
    code = [type(one.__self__) if type(one) is MethodType else one for one in reached]
    return Snapshot(
        {str(at): one for at, one in enumerate(code) if issubclass(type(one), type | FunctionType)}, math.inf
    )
