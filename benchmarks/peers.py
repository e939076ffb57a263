"""A workload's loader, rewritten for SPDL and for torchdata.nodes.

Each thread loads and collates a whole batch, which costs the fewest hand-offs and collates in parallel. Batches
come in order, as ours do, and each library runs its epochs in its own documented way.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

_READY_BATCHES = 3


def stockpile(threads: int) -> int:
    """No fewer than the batches that either pipeline holds."""
    return 2 * threads + _READY_BATCHES + 2


def _load(loader: DataLoader[Any], indices: list[int]) -> Any:
    return loader.collate_fn([loader.dataset[index] for index in indices])


def spdl_loader(loader: DataLoader[Any], threads: int) -> Iterable[Any]:
    from spdl.pipeline import PipelineBuilder

    pipeline = (
        PipelineBuilder()
        .add_source(loader.batch_sampler, continuous=True)
        .pipe(partial(_load, loader), concurrency=threads, output_order="input")
        .add_sink(_READY_BATCHES)
        .build(num_threads=threads, use_thread_output_queue=True)
    )
    pipeline.start()
    return pipeline


def nodes_loader(loader: DataLoader[Any], threads: int) -> Iterable[Any]:
    from torchdata import nodes

    source = nodes.SamplerWrapper(loader.batch_sampler)
    batches = nodes.ParallelMapper(source, partial(_load, loader), num_workers=threads, method="thread")
    return nodes.Loader(nodes.Prefetcher(batches, _READY_BATCHES))
