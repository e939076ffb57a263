"""What a search does when there is nothing to gain, or ten times the data."""

from functools import partial

from benchmarks.arithmetic import alternating
from benchmarks.parts.tuners import run_search
from benchmarks.plan import Plan
from benchmarks.store import Saved, Store

CANNOT_GAIN = ("one_lane", "behind")


def slow_step(store: Store, _plan: Plan, workload: str) -> None:
    def measure() -> Saved:
        tally = store.path("slow-step", workload, ".tally")
        tally.unlink(missing_ok=True)
        out, variables = tally.with_suffix(".yaml"), {"STEP_TALLY": str(tally)}
        saved = run_search(workload, out, "--allow-write", str(tally), variables=variables)
        return {**saved, "steps": tally.stat().st_size}

    store.keep("slow-step", workload, measure)


def false_gains(store: Store, plan: Plan, workload: str) -> None:
    def measure() -> Saved:
        runs = [
            run_search(workload, store.path("false-gains", f"{workload}-{seed}", ".yaml"), "--seed", str(seed))
            for seed in range(plan.idle_searches)
        ]
        return {"verdicts": [run["profile"]["evidence"]["verdict"] for run in runs]}

    store.keep("false-gains", workload, measure, plan.idle_searches)


def scale(store: Store, plan: Plan, workload: str) -> None:
    store.keep("scale", workload, partial(_both_sizes, store, plan, workload), plan.scale_pairs)


def _both_sizes(store: Store, plan: Plan, workload: str) -> Saved:
    names = {"small": workload, "large": f"{workload}_large"}
    runs: Saved = {size: [] for size in names}
    for number, size in alternating(list(names), plan.scale_pairs):
        run = run_search(names[size], store.path("scale", f"{names[size]}-{number}", ".yaml"))
        runs[size].append({key: run[key] for key in ("seconds", "peak_bytes")})
    return runs
