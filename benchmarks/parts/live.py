"""Whole jobs under `autotune run`, from each workload's own settings, with the tuning counted."""

import json
import sys
import tempfile
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

from click import ClickException

from benchmarks.contenders import CEILING
from benchmarks.gpu_check import CLAIM
from benchmarks.plan import CORES, Plan, Row
from benchmarks.processes import isolated_speed, run_module
from benchmarks.racing import alternating, finalists, paired_ratio, race


class Job(NamedTuple):
    """Two commands of `benchmarks.jobs`: the one that `autotune run` tunes, and the rival that runs plainly."""

    tuned: str
    rival: str
    pairs: int = 2
    figure: str = "speed"


def _job(workload: str, seconds: int, rival: str = "", **others: object) -> Job:
    command = f"one_loader {workload} {seconds}"
    return Job(command, f"{command} {rival}", **others)


_BY_HAND = '{"num_workers":8}'  # twice as many as keep the step fed
_ONE_A_CORE = f'{{"num_workers":{CORES},"persistent_workers":true}}'
_SHAPES = "slow_validation", "two_loaders", "inference"
_TRAITS = "memo", "lazy_handle", "debug_logging", "frame", "records"
_WASTES = "blas_threads", "collector_pauses"
JOBS = {
    **{name: _job(f"slow_storage:{name}", 60, "ceiling", figure="second_half") for name in ("shifting", "objects")},
    **{name: Job(f"other_shapes {name}", f"other_shapes {name} by-hand") for name in _SHAPES},
    **{name: _job(f"harmless:{name}", 10, _BY_HAND) for name in _TRAITS},
    **{name: Job(f"one_loader wasteful:{name} 10", f"one_loader wasteful:{name}_cured 10") for name in _WASTES},
    **{name: _job(name, 30, _ONE_A_CORE, figure="second_half") for name in ("folder", "tiles")},
    **{name: _job(f"nothing_to_gain:{name}", 5, pairs=4) for name in ("step_1ms", "step_10ms", "step_10ms_workers")},
    **{name: _job(name, 15) for name in ("behind", "slow_step")},
    "table": _job("table", 4, pairs=6),
}


def run_job(command: str, run_options: tuple[str, ...] | None = None, state: str = "") -> Row:
    """Return the job's figures. With `run_options`, even none, it runs under `autotune run`."""
    arguments = f"benchmarks.jobs.{command}".split()
    if run_options is not None:
        arguments = ["autotune", "run", *run_options, "--", sys.executable, "-m", *arguments]
    done = run_module(*arguments, state=state)
    return {**json.loads(done.stdout), "claims_a_gain": CLAIM in done.stderr, "said": done.stderr}


def against_stock(plan: Plan, workload: str) -> Row:
    """The grid's pick runs between the two tuned runs, so that each has a neighbour to be compared with."""
    timer, command = partial(isolated_speed, workload), f"one_loader {workload} {plan.job_seconds}"
    speeds = race(timer, finalists(timer, plan), 2, plan.window_seconds / 2)
    pick = max(speeds, key=lambda contender: geometric_mean(speeds[contender]))
    with tempfile.TemporaryDirectory() as state:
        plain = run_job(f"one_loader {workload} {plan.job_seconds / 4}")["speed"]
        first = run_job(command, (), state)["speed"]
        stock = max(plain, run_job(f"{command} {json.dumps(pick.arguments, separators=(',', ':'))}")["speed"])
        second = run_job(command, (), state)["speed"]
    return {
        "first / best stock": first / stock,
        "second / best stock": second / stock,
        "first / plain": first / plain,
        "first / ceiling": first / timer(CEILING, plan.window_seconds, 0),
    }


def against_rival(_plan: Plan, name: str) -> Row:
    if (job := JOBS.get(name)) is None:
        raise ClickException(f"There is no job `{name}`. Choose from: {', '.join(JOBS)}.")
    sides = {"tuned": partial(run_job, job.tuned, ()), "rival": partial(run_job, job.rival)}
    runs: dict[str, list[Row]] = {side: [] for side in sides}
    for _, side in alternating(list(sides), job.pairs):
        runs[side].append(sides[side]())
    return {
        "run / rival": paired_ratio(*([run[job.figure] for run in runs[side]] for side in sides)),
        "gains claimed": f"{sum(run['claims_a_gain'] for run in runs['tuned'])} in {job.pairs}",
    }
