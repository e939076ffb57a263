"""`python -m benchmarks.jobs.decoding TASK [by-hand | MOST_EPOCHS]`: a whole job, whose step is a sleep."""

import json
import os
import random
import sys
import time
import zlib

import torch
import torch.distributed as dist

from benchmarks.workloads.decoding import TASKS


def train(name: str, variant: str) -> None:
    torch.manual_seed(0)
    random.seed(0)
    task = TASKS[name](variant == "by-hand")
    ends, digests, began = [], [], time.perf_counter()
    for index in task.held:
        task.train.dataset.load(index)
    for epoch in range(int(variant) if variant.isdigit() else task.epochs):
        digest = 0
        if dist.is_initialized():
            task.train.sampler.set_epoch(epoch)
        for batch in task.train:
            digest = zlib.crc32(batch.flatten()[::61].numpy().tobytes(), digest)
            gradient = torch.ones(1, requires_grad=True)
            gradient.sum().backward()
            if dist.is_initialized():
                dist.all_reduce(gradient.grad)
            time.sleep(task.step_seconds)
        with torch.no_grad():
            for batch in task.validation or ():
                digest = zlib.crc32(batch.flatten()[::61].numpy().tobytes(), digest)
        ends.append(time.perf_counter() - began)
        digests.append(digest)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps({"ends": ends, "digests": digests}))


def main(name: str, variant: str = "") -> None:
    if "RANK" not in os.environ:
        train(name, variant)
        return
    dist.init_process_group("gloo")
    train(name, variant)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
