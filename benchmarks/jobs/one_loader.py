"""`python -m benchmarks.jobs.one_loader WORKLOAD SECONDS [DATALOADER_ARGUMENTS_AS_JSON | ceiling]`."""

import bisect
import itertools
import json
import sys
import time

import torch

from benchmarks.contenders import build
from benchmarks.window import endless


def main(workload: str, seconds: str, setting: str = "{}") -> None:
    if setting == "ceiling":
        loader, step = build(workload)
        loader = itertools.repeat(next(iter(loader)))
    else:
        loader, step = build(workload, json.loads(setting))
    torch.manual_seed(0)
    ends, began = [], time.perf_counter()
    for batch in endless(loader):
        step(batch)
        ends.append(time.perf_counter() - began)
        if ends[-1] > float(seconds):
            break
    half = bisect.bisect(ends, ends[-1] / 2)
    second_half = (len(ends) - half) / (ends[-1] - [0, *ends][half])
    print(json.dumps({"speed": len(ends) / ends[-1], "second_half": second_half}))


if __name__ == "__main__":
    main(*sys.argv[1:])
