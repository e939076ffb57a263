"""What the named models share: the device, the loader and the step."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

Step = Callable[[Any], Any]
Workload = tuple[DataLoader[Any], Step]


def best_device() -> torch.device:
    for name, backend in (("cuda", torch.cuda), ("xpu", torch.xpu), ("mps", torch.backends.mps)):
        if backend.is_available():
            return torch.device(name)
    return torch.device("cpu")


def plain_loader(dataset: Dataset[Any], samples: int, batch_size: int) -> DataLoader[Any]:
    """Return a loader with torch's defaults for all that is tuned."""
    # A last batch of one sample would break batch normalisation.
    return DataLoader(dataset, batch_size=batch_size, shuffle=True, drop_last=samples > batch_size)


def training_step(optimizer: torch.optim.Optimizer, device: torch.device, loss_of: Callable[..., torch.Tensor]) -> Step:
    """Return a step that never waits for the device, as that overlap is tuned. `loss_of` takes a batch's tensors."""

    def step(batch: Any) -> torch.Tensor:
        # Only CUDA and XPU keep the source alive for an asynchronous copy.
        loss = loss_of(*(tensor.to(device, non_blocking=device.type != "mps") for tensor in batch))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
