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
    """The worst of all queues and seeds. The fixed setting is stock torch, with two workers more than it needs."""
    needed = math.floor(float(steps_a_load)) + 1

    def run(queue: str, seed: int, workers: int, options: tuple[str, ...] | None) -> Row:
        return run_job(f"on_simulated_gpu {steps_a_load} {queue} {seed} {plan.job_seconds} {workers}", options)

    with ThreadPoolExecutor(plan.at_once) as pool:
        fixed = {queue: pool.submit(run, queue, 0, needed + 2, None) for queue in QUEUES}
        tuned = [(queue, pool.submit(run, queue, seed, 0, ())) for seed, queue in itertools.product(_SEEDS, QUEUES)]
    runs = [job.result() for _, job in tuned]
    excess = [job.result()["idle"] - fixed[queue].result()["idle"] for queue, job in tuned]
    errors = [abs(int(_IDLE_NOW.findall(run["said"])[-1]) - 100 * run["idle"]) for run in runs]
    return {
        "idle in the second half, %": 100 * max(run["idle"] for run in runs),
        "over a fixed setting, points": 100 * max(excess),
        "error of the report, points": max(errors),
        "workers": str(max(run["workers"] for run in runs)),
        "needed": str(needed),
    }


def giving_back(plan: Plan, queue: str) -> Row:
    """Half-way through, loading falls from 8 steps a batch to 1.2."""
    run = run_job(f"on_simulated_gpu 8 {queue} 0 {2 * plan.job_seconds} 0 1.2", ())
    return {"workers before": str(run["workers_at_half"]), "at the end": str(run["workers"])}
