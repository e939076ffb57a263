"""What is measured, and for how long. All of it is fixed before anything is timed."""

import os
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

AGAINST_PEERS = ("photos", "remote", "genome", "graph", "latents")
LARGE_BATCHES = ("photos", "genome", "latents", "clips")
WITH_PROMISES = (*AGAINST_PEERS, "clips")
WORKLOADS = (*AGAINST_PEERS, "table", "clips", "shards", "images", "text", "audio", "outliers", "crowded")


@dataclass(frozen=True)
class Plan:
    rounds: int = 4  # even, so that a steady drift cancels
    window_seconds: float = 1.2
    screen_seconds: float = 0.6
    finalists: int = 3
    promise_seconds: float = 30  # for each side of a promised gain: ten times the 6 half-second windows of a race
    job_seconds: float = 60
    idle_searches: int = 20
    scale_pairs: int = 4
    soak_batches: int = 20_000
