"""What `iter()` of a wrapped loader returns."""

import weakref
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from autotune.loading.feed import Feed
from autotune.loading.pinning import shared_gate
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.loading.thread_pool import SpareCrew

# By identity, since a subclass need not be hashable; and not on the loader, which must stay picklable.
_spares: dict[int, SpareCrew] = {}


def _spare_for(loader: DataLoader[Any]) -> SpareCrew:
    if id(loader) not in _spares:
        _spares[id(loader)] = SpareCrew()
        weakref.finalize(loader, _spares.pop, id(loader))
    return _spares[id(loader)]


class LoaderIterator(_BaseDataLoaderIter):
    """Lightning checks for torch's base class. Its constructor is skipped, since it would draw a seed."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset = loader.dataset
        self._index_sampler = loader._index_sampler
        self._num_workers = loader.num_workers
        self._num_yielded = 0


class FeedIterator(LoaderIterator):
    def __init__(self, loader: DataLoader[Any], plan: Plan, *, first_epoch: bool) -> None:
        super().__init__(loader)
        gate = shared_gate() if plan.pin_needs_headroom else None
        self._feed = Feed(Recipe.of_loader(loader), plan, gate, _spare_for(loader))
        # Also runs at interpreter exit, before daemon threads could be cut off inside torch.
        self._shutdown_workers = weakref.finalize(self, self._feed.close)
        self._reset(loader, first_epoch)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self._num_yielded = 0
        self._feed.start_epoch(first=first_iter)
        # Without workers, torch first touches the sampler at the first batch; that decides the order of draws.
        if self._feed.plan.original.num_workers or self._feed.recipe.fetching.is_stream:
            self._feed.begin()

    def __next__(self) -> Any:
        batch = self._feed.take()
        self._num_yielded += 1
        return batch
