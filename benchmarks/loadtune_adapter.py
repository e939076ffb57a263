"""Presents the workload that BENCHMARK_WORKLOAD names in loadtune's terms."""

import os
from importlib import import_module

from loadtune import Workload
from torch import nn


def get_workload() -> Workload:
    name = os.environ["BENCHMARK_WORKLOAD"]
    loader, step = import_module(f"benchmarks.workloads.{name}").build()
    # The step owns its model. loadtune would touch that only to compile it, which its defaults never try.
    return Workload(
        name=name,
        make_dataset=lambda: loader.dataset,
        make_model=nn.Identity,
        make_optimizer=lambda _model: None,
        train_step=lambda _model, _optimizer, batch, _device: step(batch),
        default_batch_size=loader.batch_size,
        collate_fn=loader.collate_fn,
    )
