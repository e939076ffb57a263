"""Whole jobs under `autotune run`, from each workload's own settings."""

import json
import os
import subprocess
import sys
import tempfile
import time

from autotune.errors import AutotuneError
from benchmarks.arithmetic import alternating
from benchmarks.contenders import Contender
from benchmarks.plan import ROOT, Plan
from benchmarks.store import Saved, Store

SLOW_STORAGE = ("shifting", "objects")
SHAPES = ("slow_validation", "two_loaders", "inference")
# Each with its job's seconds and its pairs.
NOTHING_TO_GAIN = {
    "step_1ms": ("nothing_to_gain:step_1ms", 4, 4),
    "step_10ms": ("nothing_to_gain:step_10ms", 5, 4),
    "step_10ms_workers": ("nothing_to_gain:step_10ms_workers", 5, 4),
    "behind": ("behind", 15, 2),
    "step_2s": ("slow_step", 15, 2),
    "table": ("table", 4, 6),
}


def run_job(module: str, *arguments: object, state: str | None = None) -> Saved:
    """With a `state` folder, under `autotune run`."""
    prefix = [sys.executable, "-m", "autotune", "run", "--"] if state else []
    command = [*prefix, sys.executable, "-m", f"benchmarks.jobs.{module}", *map(str, arguments)]
    began = time.time()
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, "XDG_STATE_HOME": state or ""}, capture_output=True, text=True
    )
    if done.returncode:
        raise AutotuneError(f"`{' '.join(command)}` failed:\n{done.stderr[-2000:]}")
    figures = json.loads(done.stdout)
    return {**figures, "start_seconds": figures.get("first_step_at", began) - began, "said": done.stderr}


def against_stock(store: Store, plan: Plan, workload: str) -> None:
    """The best stock setting runs between the two tuned runs, so that each has a neighbour to be compared with."""
    best, seconds = Contender.from_saved(store.need("grid", workload)["pick"]).settings, plan.job_seconds

    def measure() -> Saved:
        with tempfile.TemporaryDirectory() as state:
            runs = {"plain": run_job("one_loader", workload, seconds / 4)} if best.num_workers else {}
            runs["first"] = run_job("one_loader", workload, seconds, state=state)
            runs["stock"] = run_job("one_loader", workload, seconds, json.dumps(best.section()))
            runs["second"] = run_job("one_loader", workload, seconds, state=state)
        return {"plain": runs["stock"], **runs}

    store.keep("live", workload, measure, [best.describe(), seconds])


def against_ceiling(store: Store, _plan: Plan, name: str) -> None:
    def measure() -> Saved:
        with tempfile.TemporaryDirectory() as state:
            run = run_job("one_loader", f"slow_storage:{name}", 60, state=state)
        return {"run": run, "ceiling": run_job("one_loader", f"slow_storage:{name}", 5, "ceiling")}

    store.keep("live-storage", name, measure)


def against_hand(store: Store, _plan: Plan, shape: str) -> None:
    def measure() -> Saved:
        with tempfile.TemporaryDirectory() as state:
            return {
                "run": run_job("other_shapes", shape, state=state),
                "hand": run_job("other_shapes", shape, "by-hand"),
            }

    store.keep("live-shapes", shape, measure)


def against_plain(store: Store, _plan: Plan, name: str) -> None:
    workload, seconds, pairs = NOTHING_TO_GAIN[name]

    def measure() -> Saved:
        runs: Saved = {"plain": [], "run": []}
        for _, side in alternating(list(runs), pairs):
            with tempfile.TemporaryDirectory() as state:
                runs[side].append(run_job("one_loader", workload, seconds, state=state if side == "run" else None))
        return runs

    store.keep("live-cost", name, measure)
