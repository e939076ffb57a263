"""What is measured, and for how long. All of it is fixed before anything is timed."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_SIMULATED_STEP = ("photos", "remote", "genome", "graph", "latents", "clips", "shards", "outliers", "crowded")
WORKLOADS = (*_SIMULATED_STEP, "tokenising", "table", "images", "text", "audio")

# How many steps of the simulated GPU may be queued. With `copy`, a blocking copy comes before each.
QUEUES, USUAL_QUEUE, QUEUE_VARIABLE = ("0", "2", "50", "copy"), "2", "BENCHMARK_QUEUE"

# A table's cells, by their columns' titles.
Row = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """The sizes of the measurements."""

    rounds: int = 4  # even, so that a steady drift cancels
    window_seconds: float = 1.2
    job_seconds: float = 30
    searches: int = 20
    at_once: int = 1
