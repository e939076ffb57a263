"""The ways to load a workload's batches that are compared."""

import itertools
import warnings
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch.utils.data import DataLoader

import autotune
from benchmarks.window import batches_per_second, endless

# `wrap` may load its first batches in the trainer, before any worker starts.
_FIRST_BATCHES = 8


@dataclass(frozen=True)
class Contender:
    """Stock torch with these arguments, or `wrap` with a profile that holds them. Equal contenders are timed once."""

    num_workers: int = 0
    prefetch_factor: int | None = None
    persistent_workers: bool = False
    pin_memory: bool = False
    intra_op_threads: int | None = None  # None leaves torch's default
    profile_path: str | None = None
    queue_size: int = 0
    is_ceiling: bool = False  # one batch over and over, so that only the step is timed

    @classmethod
    def of(cls, settings: dict[str, Any], **others: Any) -> "Contender":
        if not settings["num_workers"]:
            return cls(pin_memory=settings["pin_memory"], **others)
        return cls(**{name: settings[name] for name in cls().arguments}, **others)

    @property
    def arguments(self) -> dict[str, Any]:
        names = "num_workers", "prefetch_factor", "persistent_workers", "pin_memory"
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        words = {f"prefetch {self.prefetch_factor}": self.num_workers, "persistent": self.persistent_workers}
        words |= {f"queue {self.queue_size}": self.queue_size, "pipeline": self.profile_path}
        return ", ".join([f"{self.num_workers} workers", *filter(words.get, words)])


CEILING = Contender(is_ceiling=True)


def stock_grid(cores: int) -> list[Contender]:
    """Workers are all persistent: restarting them is never the faster way."""
    counts = sorted({max(1, int(share * cores)) for share in (0.5, 1, 1.5, 2, 3, 6)})
    return [Contender(), *(Contender(count, 2, True) for count in counts), Contender(2 * cores, 4, True)]


def build(workload: str, arguments: dict[str, Any] | None = None) -> tuple[DataLoader[Any], Any]:
    """Return the loader and the step of `MODULE` or `MODULE:FUNCTION`, with other DataLoader `arguments` if given."""
    warnings.filterwarnings("ignore", message="This DataLoader will create")
    module, _, function = workload.partition(":")
    loader, step = getattr(import_module(f"benchmarks.workloads.{module}"), function or "build")()
    if arguments:
        kept = {"batch_sampler": loader.batch_sampler, "collate_fn": loader.collate_fn}
        loader = DataLoader(loader.dataset, **kept, **arguments)
    return loader, step


def speed(workload: str, contender: Contender, seconds: float, seed: int) -> tuple[float, object]:
    """Return the batches per second, and the iterator, whose workers are still running."""
    stockpile = contender.num_workers * (contender.prefetch_factor or 0) + contender.queue_size
    if contender.profile_path:
        loader, step = build(workload)
        loader, stockpile = autotune.wrap(loader, contender.profile_path), stockpile + _FIRST_BATCHES
    else:
        loader, step = build(workload, contender.arguments)
    if contender.intra_op_threads:
        torch.set_num_threads(contender.intra_op_threads)
    torch.manual_seed(seed)
    batches, shape = endless(loader), {"workers": contender.num_workers, "epoch_batches": len(loader)}
    if contender.is_ceiling:
        batches, shape["epoch_batches"] = itertools.repeat(next(batches)), 1
    return batches_per_second(batches, step, seconds, stockpile=stockpile, **shape), batches
