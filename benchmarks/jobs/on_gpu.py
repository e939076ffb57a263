"""`python -m benchmarks.jobs.on_gpu KIND SECONDS`: a small CNN on JPEGs, on a real GPU, or the CPU to try it."""

import contextlib
import json
import os
import sys
import tempfile
import time
from itertools import pairwise

import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.plan import CORES
from benchmarks.window import endless
from benchmarks.workloads.photos import Photos


def main(kind: str, seconds: float) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in pairwise((3, 128, 256, 512))
    ]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)).to(device)
    if kind == "nccl":
        store = f"file://{tempfile.mkdtemp()}/store"
        torch.distributed.init_process_group(
            torch.distributed.get_default_backend_for_device(device), store, rank=0, world_size=1
        )
        model = nn.parallel.DistributedDataParallel(model)
    elif kind == "compiled":
        model = torch.compile(model)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.GradScaler(device, enabled=kind == "amp")
    loader = DataLoader(Photos(copies=400), 32, shuffle=True)
    if kind == "gpu-bound":
        loader = DataLoader(loader.dataset, 4, shuffle=True)
    elif kind == "by-hand":
        loader = DataLoader(loader.dataset, 32, shuffle=True, num_workers=CORES - 1, pin_memory=True)
    elif kind == "pinned-epochs":
        loader = DataLoader(Photos(copies=1), 32, shuffle=True, num_workers=4, pin_memory=True)
    ends, idle, descriptors, began = [], [], [], None
    for images, classes in endless(loader):
        images, classes = images.to(device), classes.to(device)
        with torch.autocast(device, enabled=kind == "amp"):
            loss = nn.functional.cross_entropy(model(images), classes)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if kind == "gpu-bound" and device == "cuda":
            torch.cuda._sleep(200_000_000)  # about 0.1 s of kernel, which runs behind the host
        began = began or time.perf_counter()
        ends.append(time.perf_counter() - began)
        if ends[-1] > seconds / 2 and len(descriptors) < 10 * (ends[-1] - seconds / 2):
            descriptors.append(len(os.listdir("/dev/fd")))
            with contextlib.suppress(Exception):  # without NVML it is unknown
                idle.append(1 - torch.cuda.utilization() / 100)
        if ends[-1] > seconds:
            break
    figures = {
        "batches": len(ends),
        "late_batches_a_second": round(sum(end > seconds / 2 for end in ends) / (ends[-1] - seconds / 2), 1),
        "late_idle_share": round(sum(idle) / len(idle), 2) if idle else None,
        "late_descriptors": [min(descriptors), descriptors[-1]],
    }
    print(json.dumps(figures))
    if kind == "nccl":
        torch.distributed.destroy_process_group()
    sys.exit(not torch.isfinite(loss))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
