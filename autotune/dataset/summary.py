"""Enough about a loader to notice that a profile was made for another."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError, AttributeError):
        return None


def batches_per_epoch(loader: DataLoader[Any]) -> int | None:
    if not isinstance(loader.dataset, IterableDataset):
        return length_of(loader._index_sampler)
    # Not len(loader), which makes torch warn later if a stream runs longer than it said.
    samples, size = length_of(loader.dataset), loader.batch_size or 1
    if samples is None:
        return None
    if loader.drop_last:
        return samples // size
    return -(-samples // size)


def summarize(loader: DataLoader[Any]) -> dict[str, Any]:
    return {
        "dataset": type(loader.dataset).__name__,
        "samples": length_of(loader.dataset),
        "batch_size": loader.batch_size or getattr(loader.batch_sampler, "batch_size", None),
        "batches_per_epoch": batches_per_epoch(loader),
    }
