"""Which loaders we understand."""

from multiprocessing.context import BaseContext
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe
from torch.utils.data._utils.fetch import _IterableDatasetFetcher, _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

from autotune.findings.finding import Finding

# Those whose `_next_data` only asks the sampler, fetches and pins.
_PLAIN_ITERATORS = ("_SingleProcessDataLoaderIter._next_data", "_StatefulSingleProcessDataLoaderIter._next_data")


def base_loader(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The loader that does the work: accelerate's hold a plain one."""
    base: DataLoader[Any] = vars(loader).get("base_dataloader", loader)
    return base


def why_unchangeable(loader: Any) -> Finding | None:
    name = type(loader).__name__
    if not isinstance(loader, DataLoader):
        return Finding("not_a_dataloader", type=name)
    if is_stateful(loader):
        return Finding("stateful_loader", type=name)
    makers = [vars(kind)["_get_iterator"] for kind in type(loader).__mro__ if "_get_iterator" in vars(kind)]
    # One that asks its base class, as PyG's sampling loaders do, only wraps what it gets.
    if not all("_get_iterator" in getattr(getattr(one, "__code__", None), "co_names", ()) for one in makers[:-1]):
        return Finding("own_iterator", type=name)
    context: BaseContext | None = loader.multiprocessing_context
    if context is not None and type(context).__module__ != "multiprocessing.context":
        return Finding("own_workers", type=name, context=type(context).__name__)
    return None


def is_hosted(loader: Any) -> bool:
    """Whether it keeps the iterator that it would have had, which we then supply with batches."""
    if not isinstance(loader, DataLoader) or getattr(loader, "num_workers", None) != 0:
        return False
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return False
    return isinstance(loader.dataset, IterableDataset) or why_unchangeable(loader) is not None


def can_host(iterator: Any, loader: DataLoader[Any]) -> bool:
    """Whether torch's own fetcher does that iterator's work, on the loader's dataset."""
    fetcher: Any = getattr(iterator, "_dataset_fetcher", None)
    return (
        type(fetcher) in (_IterableDatasetFetcher, _MapDatasetFetcher)
        and (fetcher.dataset is loader.dataset and fetcher.collate_fn is loader.collate_fn)
        and iterator._next_data.__qualname__ in _PLAIN_ITERATORS
    )


def is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def holds_an_iterator(loader: DataLoader[Any]) -> bool:
    return any(isinstance(held, _BaseDataLoaderIter) for name, held in vars(loader).items() if name != "_iterator")
