"""Caution must not cost the gain: `autotune run` on datasets with a harmless trait, against workers set by hand."""

import json
import tempfile
from statistics import median

from autotune.report.answers import format_rate
from benchmarks.arithmetic import alternating, paired_ratio
from benchmarks.parts.live import run_job
from benchmarks.plan import Plan
from benchmarks.reporting.markdown import Table
from benchmarks.store import Saved, Store

TRAITS = ("memo", "lazy_handle", "debug_logging", "frame", "records")
_BY_HAND = json.dumps({"num_workers": 8})  # twice as many as keep the step fed
_PAIRS, _JOB_SECONDS = 2, 10


def against_hand(store: Store, _plan: Plan, name: str) -> None:
    def measure() -> Saved:
        runs: Saved = {"hand": [], "run": []}
        for _, side in alternating(list(runs), _PAIRS):
            with tempfile.TemporaryDirectory() as state:
                setting, folder = ("", state) if side == "run" else (_BY_HAND, None)
                runs[side].append(run_job("one_loader", f"harmless:{name}", _JOB_SECONDS, setting, state=folder))
        return runs

    store.keep("harmless", name, measure)


def table(store: Store) -> Table:
    def row(name: str, runs: Saved) -> list[str]:
        speeds = {side: [one["speed"] for one in runs[side]] for side in ("hand", "run")}
        ratio = paired_ratio(speeds["run"], speeds["hand"]).value
        return [name, *(format_rate(median(each)) for each in speeds.values()), f"{ratio:.0%}"]

    rows = [row(name, runs) for name in TRAITS if (runs := store.load("harmless", name))]
    return "Live, with a harmless trait, in batches per second", ["Trait", "By hand", "First run", "Run / hand"], rows
