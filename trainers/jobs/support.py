"""What the jobs share. None of them knows of autotune. Each reads `data/` and writes `out/`, in the working folder."""

import hashlib
import json
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

EPOCHS = int(sys.argv[1])
BATCH_SIZE = 8
T = TypeVar("T")

_steps: list[None] = []
register_optimizer_step_post_hook(lambda *_: _steps.append(None))


def slowly(sample: T, count: int = 1) -> T:
    """Simulated slow storage, which leaves something to gain on any number of cores."""
    time.sleep(0.015 * count)
    return sample


def classifier() -> torch.nn.Module:
    layers = [torch.nn.Conv2d(3, 4, 3, 4), torch.nn.Dropout(0.1), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(4, 2))


def classify(loader: Any) -> None:
    """A loop for the libraries that only load. Batches are pixels and the samples' numbers."""
    model, seen = classifier(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(EPOCHS):
        for pixels, numbers in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(pixels.permute(0, 3, 1, 2) / 255), numbers % 2).backward()
            optimizer.step()
            seen += numbers.tolist()
    save({"model": model.state_dict(), "loader": loader.state_dict() if hasattr(loader, "state_dict") else None})
    report(model, seen)


def save(state: Any) -> None:
    Path("out").mkdir(exist_ok=True)
    torch.save(state, "out/last.pt")


def report(model: torch.nn.Module, seen: Iterable[int] = ()) -> None:
    """Equal weights mean equal batches, in the same order, and equal draws in the model."""
    weights = torch.cat([each.detach().flatten().float() for each in model.parameters()])
    assert weights.isfinite().all()
    digests = {"weights": weights.numpy().tobytes(), "samples": str(sorted(seen)).encode()}
    result = {name: hashlib.sha256(content).hexdigest()[:16] for name, content in digests.items()}
    print("\nRESULT", json.dumps({**result, "steps": len(_steps)}))
