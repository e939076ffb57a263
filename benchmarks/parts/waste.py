"""Waste inside workers: `autotune run` with no flag against the cure made by hand, and what naming the line costs."""

import tempfile
import time
from statistics import median

from autotune.profiler.line_profile import LineProfile
from autotune.profiler.stack_samples import Samples
from autotune.report.answers import format_rate
from benchmarks.arithmetic import alternating, paired_ratio
from benchmarks.parts.live import run_job
from benchmarks.plan import Plan
from benchmarks.reporting.markdown import Table
from benchmarks.store import Saved, Store

WASTEFUL = ("blas_threads", "collector_pauses")
_PAIRS, _JOB_SECONDS, _PLAIN_SECONDS = 2, 10, 3


def against_cure(store: Store, _plan: Plan, name: str) -> None:
    def measure() -> Saved:
        runs: Saved = {"cured": [], "run": []}
        for _, side in alternating(list(runs), _PAIRS):
            with tempfile.TemporaryDirectory() as state:
                workload = f"wasteful:{name}" if side == "run" else f"wasteful:{name}_cured"
                runs[side].append(run_job("one_loader", workload, _JOB_SECONDS, state=state if side == "run" else None))
        return {**runs, "plain": run_job("one_loader", f"wasteful:{name}", _PLAIN_SECONDS)}

    store.keep("waste", name, measure)


def cure_table(store: Store) -> Table:
    def row(name: str, runs: Saved) -> list[str]:
        speeds = [runs["plain"]["speed"], *(median(one["speed"] for one in runs[side]) for side in ("cured", "run"))]
        ratios = [
            paired_ratio(*([one[figure] for one in runs[side]] for side in ("run", "cured"))).value
            for figure in ("speed", "second_half")
        ]
        return [name, *map(format_rate, speeds), *(f"{ratio:.0%}" for ratio in ratios)]

    header = ["Workload", "Plain", "Cured by hand", "First run", "Run / cured", "In the second half"]
    rows = [row(name, runs) for name in WASTEFUL if (runs := store.load("waste", name))]
    return "Waste inside workers, in batches per second", header, rows


def _batch() -> int:
    return sum(number * number for number in range(200_000))


def line_cost(store: Store, _plan: Plan, name: str) -> None:
    """The worst case: a job that only loads, in Python. Noise would hide 1%, so sampled batches are timed apart."""

    def measure() -> Saved:
        stage, seconds, began = LineProfile().loading, {True: [], False: []}, time.perf_counter()
        while (now := time.perf_counter()) < began + _JOB_SECONDS:
            samples = Samples() if stage.wants_samples() else None
            samples.of(_batch) if samples else _batch()
            seconds[bool(samples)].append(taken := time.perf_counter() - now)
            stage.count(taken, samples)
        delay = len(seconds[True]) * (median(seconds[True]) - median(seconds[False]))
        return {
            "sampled": len(seconds[True]),
            "batches": sum(map(len, seconds.values())),
            "share": delay / _JOB_SECONDS,
        }

    store.keep("line-cost", name, measure)


def line_cost_table(store: Store) -> Table:
    saved = store.load("line-cost", "python")
    rows = [["python", f"{saved['sampled']} of {saved['batches']}", f"{saved['share']:.2%}"]] if saved else []
    return f"Naming the costly line, over a job's first {_JOB_SECONDS} s", ["Loading", "Batches sampled", "Delay"], rows
