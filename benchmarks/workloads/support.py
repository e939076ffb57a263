"""Steps and generated files for the workloads."""

import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

Step = Callable[[Any], None]
Workload = tuple[DataLoader[Any], Step]


def paced(ms: float) -> Step:
    """A simulated accelerator step: it takes `ms` and leaves the cores free."""
    return lambda _batch: time.sleep(ms / 1000)


def launching(ms: float, kernels: int = 1500) -> Step:
    """As `paced`, with a host side: each launch gives up the GIL."""
    cell = torch.zeros(1)

    def step(_batch: Any) -> None:
        end = time.perf_counter() + ms / 1000
        for _ in range(kernels):
            cell.add_(1)
        time.sleep(max(0, end - time.perf_counter()))

    return step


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
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder
