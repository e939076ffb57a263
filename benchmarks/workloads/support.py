"""Steps and generated files for the workloads."""

import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from autotune.loading import accelerator
from benchmarks.plan import QUEUE_VARIABLE, USUAL_QUEUE
from benchmarks.simulated_gpu import SimulatedGpu

Step = Callable[[Any], None]
Workload = tuple[DataLoader[Any], Step]


@functools.cache
def simulated_gpu() -> SimulatedGpu:
    """Return this process's, which autotune then takes for the device that the job trains on."""
    gpu = SimulatedGpu()
    accelerator.timed_device = lambda: accelerator.Device(gpu, 0)
    return gpu


def paced(ms: float, launches: int = 0) -> Step:
    """A step of `ms` on the simulated GPU. Its host side is `launches` small calls, each of which gives up the GIL."""
    cell, gpu, queue = torch.zeros(1), simulated_gpu(), os.environ.get(QUEUE_VARIABLE, USUAL_QUEUE)

    def launch() -> None:
        for _ in range(launches):
            cell.add_(1)

    return lambda _batch: gpu.step(ms / 1000, queue, launch)


def training(model: nn.Module) -> Step:
    """A real step on the CPU, for batches of `(inputs, classes)`."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch: Any) -> None:
        inputs, classes = batch
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), classes).backward()
        optimizer.step()

    return step


def data_folder(name: str, fill: Callable[[Path], None]) -> Path:
    """A workload's generated files, written on first use."""
    folder = Path(tempfile.gettempdir()) / "autotune-benchmark-data" / name
    if not folder.is_dir():
        folder.parent.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        try:
            fill(draft)
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another rank was first
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder
