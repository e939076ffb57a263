"""`autotune run` on the simulated GPU, whose true idle time is known. These jobs only sleep, so they run together."""

import itertools
import math
import re
from concurrent.futures import ThreadPoolExecutor

from benchmarks.parts.live import run_job
from benchmarks.plan import QUEUES, Plan, Row

STEPS_A_LOAD = ("0.5", "1.2", "4", "8")
_SEEDS = (0, 1, 2)
_IDLE_NOW = re.compile(r"The GPU waited for data (?:\d+% of the time, and now )?(\d+)%")


def idle_share(plan: Plan, steps_a_load: str) -> Row:
    """The worst of all queues and seeds. With enough fixed workers the device would never be idle."""
    commands = [
        f"on_simulated_gpu {steps_a_load} {queue} {seed} {plan.job_seconds}"
        for seed, queue in itertools.product(_SEEDS, QUEUES)
    ]
    with ThreadPoolExecutor(plan.at_once) as pool:
        runs = list(pool.map(lambda command: run_job(command, ()), commands))
    errors = [abs(int(_IDLE_NOW.findall(run["said"])[-1]) - 100 * run["idle"]) for run in runs]
    return {
        "idle in the second half, %": 100 * max(run["idle"] for run in runs),
        "error of the report, points": max(errors),
        "workers": str(max(run["workers"] for run in runs)),
        "needed": str(math.floor(float(steps_a_load)) + 1),
    }


def giving_back(plan: Plan, queue: str) -> Row:
    """Half-way through, loading falls from 8 steps a batch to 1.2."""
    run = run_job(f"on_simulated_gpu 8 {queue} 0 {2 * plan.job_seconds} 1.2", ())
    return {"workers before": str(run["workers_at_half"]), "at the end": str(run["workers"])}
