"""`python -m benchmarks.jobs.one_loader WORKLOAD SECONDS [DATALOADER_ARGUMENTS_AS_JSON | ceiling]`."""

import bisect
import itertools
import json
import sys
import time
import warnings
from importlib import import_module

import torch
from torch.utils.data import DataLoader

from benchmarks.window import endless


def main(workload: str, seconds: str, setting: str = "") -> None:
    warnings.filterwarnings("ignore", message="This DataLoader will create")
    module, _, function = workload.partition(":")
    loader, step = getattr(import_module(f"benchmarks.workloads.{module}"), function or "build")()
    if setting and setting != "ceiling":
        kept = {"batch_sampler": loader.batch_sampler, "collate_fn": loader.collate_fn}
        loader = DataLoader(loader.dataset, **kept, **json.loads(setting))
    torch.manual_seed(0)
    batches = itertools.repeat(next(iter(loader))) if setting == "ceiling" else endless(loader)
    ends, ready_at, began = [], time.time(), time.perf_counter()
    for batch in batches:
        step(batch)
        ends.append(time.perf_counter() - began)
        if ends[-1] > float(seconds):
            break
    half = bisect.bisect(ends, ends[-1] / 2)
    second_half = (len(ends) - half) / (ends[-1] - [0, *ends][half])
    figures = {"speed": len(ends) / ends[-1], "second_half": second_half, "first_step_at": ready_at + ends[0]}
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
