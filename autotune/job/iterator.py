"""What `iter()` of a loader returns, where we feed it."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from autotune.guess.feed import CheckedFeed
from autotune.job.tuner import Tuner
from autotune.loading.feed import Feed


class LoaderIterator(_BaseDataLoaderIter):
    """Lightning checks for torch's base class. Its constructor is skipped, since it would draw a seed."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset = loader.dataset
        self._dataset_kind = loader._dataset_kind
        self._index_sampler = loader._index_sampler
        self._sampler_iter = iter(())
        self._num_workers = loader.num_workers
        self._profile_name = f"enumerate(DataLoader)#{type(self).__name__}.__next__"
        self._reset(loader)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self._num_yielded = 0
        self._IterableDataset_len_called = loader._IterableDataset_len_called


class UncheckedIterator(LoaderIterator):
    """For a stream or a DataPipe under a profile."""

    def __init__(self, loader: DataLoader[Any], feed: Feed, *, is_lent: bool = False) -> None:
        """A feed that `is_lent` outlives this iterator."""
        self._feed = feed
        self._shutdown_workers: Callable[[], object] = feed.close
        if not is_lent:
            # Also runs at interpreter exit, before daemon threads could be cut off inside torch.
            self._shutdown_workers = weakref.finalize(self, feed.close)
        super().__init__(loader)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        super()._reset(loader)
        self.has_ended = False
        self._feed.start_epoch()
        # Without workers, torch first touches the sampler at the first batch; that decides the order of draws.
        if self._feed.plan.original.num_workers or self._feed.recipe.fetching.is_stream:
            self._feed.begin()

    def _next_data(self) -> Any:
        if self.has_ended:
            raise StopIteration
        try:
            return self._feed.take()
        except StopIteration:
            self.has_ended = True
            raise


class StreamLender:
    """Lends one feed to a loader's iterators in turn, so that workers persist and iterators stay independent."""

    def __init__(self) -> None:
        self._feed: Feed | None = None
        self._close: Callable[[], object] = lambda: None
        self._borrower: Callable[[], UncheckedIterator | None] = lambda: None

    def iterator(self, loader: DataLoader[Any], new: Feed) -> UncheckedIterator:
        """Return one on the kept feed, if that is free and loads what `new` would."""
        if (borrower := self._borrower()) is not None and not borrower.has_ended:
            return UncheckedIterator(loader, new)
        if self._feed is None or self._feed.plan != new.plan or not self._feed.recipe.is_same(new.recipe):
            self._close()
            self._feed, self._close = new, weakref.finalize(self, new.close)
        iterator = UncheckedIterator(loader, self._feed, is_lent=True)
        self._borrower = weakref.ref(iterator)
        return iterator


class CheckedIterator(LoaderIterator):
    """Asks the loader's tuner for the settings of each batch."""

    def __init__(self, loader: DataLoader[Any], feed: CheckedFeed, tuner: Tuner) -> None:
        self._feed, self._tuner, self._known = feed, tuner, tuner.known
        feed.shelf = tuner.shelf_for(loader)
        self._shutdown_workers = weakref.finalize(self, self._closer())
        super().__init__(loader)

    def _closer(self) -> Callable[[], None]:
        """Return what ends the feed once this iterator is gone."""
        return self._feed.close

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        super()._reset(loader)
        self._feed.start_epoch()

    def _next_data(self) -> Any:
        if (settings := self._tuner.settings_for(self._known)) != self._feed.settings:
            self._feed.retune(settings)
        return self._feed.take()
