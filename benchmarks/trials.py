"""What runs inside an isolated process: each function yields its one result."""

import itertools
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader

import autotune
from autotune.job.live import job
from autotune.job.live.options import Options
from autotune.job.record import record_of
from benchmarks import peers
from benchmarks.contenders import Contender
from benchmarks.window import batches_per_second, endless, plan_window
from benchmarks.workloads.support import Workload


def _build(workload: str) -> Workload:
    warnings.filterwarnings("ignore", message="This DataLoader will create")
    return import_module(f"benchmarks.workloads.{workload}").build()


def _open(contender: Contender, loader: DataLoader[Any]) -> Iterable[Any]:
    if contender.intra_op_threads:
        torch.set_num_threads(contender.intra_op_threads)
    settings = contender.settings
    match contender.kind:
        case "stock":
            kept = {"batch_sampler": loader.batch_sampler, "collate_fn": loader.collate_fn}
            return DataLoader(loader.dataset, **kept, **settings.section())
        case "wrap":
            return autotune.wrap(loader, contender.profile_path or autotune.Profile(pipeline=settings.section()))
        case "spdl":
            return peers.spdl_loader(loader, settings.num_workers)
        case "nodes":
            return peers.nodes_loader(loader, settings.num_workers)
        case "ceiling":
            return itertools.repeat(next(iter(loader)))
    raise ValueError(f"unknown kind of contender: {contender.kind}")


def prepare(workload: str) -> Iterator[None]:
    """Generate the workload's files, so that no tuner's time includes that."""
    _build(workload)
    yield None


def speed(workload: str, contender: Contender, seconds: float, seed: int) -> Iterator[float]:
    loader, step = _build(workload)
    torch.manual_seed(seed)
    settings = contender.settings
    window = plan_window(
        seconds,
        workers=settings.num_workers,
        stockpile=peers.stockpile(settings.num_workers)
        if contender.kind in ("spdl", "nodes")
        else settings.batches_ahead,
        epoch_batches=len(loader),
        cached=settings.cache_ram_gb > 0,
    )
    batches = endless(_open(contender, loader))
    yield batches_per_second(batches, step, window)


def epochs(workload: str, contender: Contender, count: int, most_batches: int, seed: int) -> Iterator[dict[str, Any]]:
    """The seconds of each. A `live` contender is what `autotune run --cache` makes of the loader."""
    loader, step = _build(workload)
    torch.manual_seed(seed)
    with tempfile.TemporaryDirectory() as state:
        if contender.kind == "live":
            job.install(Options(began=time.time(), state_folder=state, cache=True), every_loader=True)
        batches, ends = loader if contender.kind == "live" else _open(contender, loader), [time.perf_counter()]
        for _ in range(count):
            for batch in itertools.islice(batches, min(len(loader), most_batches)):
                step(batch)
            ends.append(time.perf_counter())
    cached_bytes = record_of(batches).plan.cache.store.used_bytes if contender.settings.cache_ram_gb else 0
    yield {"seconds": [end - start for start, end in itertools.pairwise(ends)], "cached_bytes": cached_bytes}


def footprints(workload: str, contender: Contender, counts: list[int]) -> Iterator[list[dict[str, int]]]:
    """The memory and descriptors of the trainer and its workers, once each count of batches is done."""
    loader, step = _build(workload)
    batches = endless(_open(contender, loader))
    readings = []
    for done, count in itertools.pairwise([0, *counts]):
        for batch in itertools.islice(batches, count - done):
            step(batch)
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        readings.append(
            {
                # Proportional set size counts a shared page once, however many processes map it.
                "bytes": sum(process.memory_full_info().pss for process in family),
                "descriptors": sum(process.num_fds() for process in family),
            }
        )
    yield readings


def dataset_size(workload: str) -> Iterator[tuple[int, int]]:
    """Bytes and batches in a dataset of equal tensors."""
    loader, _ = _build(workload)
    yield loader.dataset[0].nbytes * len(loader.dataset), len(loader)
