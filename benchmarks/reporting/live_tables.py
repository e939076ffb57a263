"""The figures for `autotune run`."""

import re
from collections.abc import Iterator
from statistics import median

from autotune.report.answers import format_rate
from benchmarks.arithmetic import paired_ratio
from benchmarks.parts.live import NOTHING_TO_GAIN, SHAPES, SLOW_STORAGE
from benchmarks.plan import WORKLOADS
from benchmarks.reporting.markdown import Row, Table
from benchmarks.reporting.means import ratio_table
from benchmarks.store import Saved, Store


def live_tables(store: Store) -> Iterator[Table]:
    results = store.load_all("live", WORKLOADS)
    # The grid's short windows can pick a setting that loses to the workload's own.
    rivals = {"best stock": ("plain", "stock"), "plain": ("plain",)}
    columns = {
        f"{run.title()} run / {title}": {
            name: runs[run]["speed"] / max(runs[side]["speed"] for side in sides) for name, runs in results.items()
        }
        for title, sides in rivals.items()
        for run in ("first", "second")
    }
    yield ratio_table("Live, with tuning counted: geometric mean, then each workload", columns)
    header = ["Workload", "Plain", "Grid's pick", "First run", "Second run", "Kept"]
    yield "Live, in batches per second", header, [[name, *_speeds(runs)] for name, runs in results.items()]
    rows = [
        [name, f"{one['run']['second_half'] / one['ceiling']['speed']:.0%} of the ceiling, in its second half"]
        for name, one in store.load_all("live-storage", SLOW_STORAGE).items()
    ]
    rows += [
        [name, f"{one['run']['speed'] / one['hand']['speed']:.0%} of the speed when tuned by hand"]
        for name, one in store.load_all("live-shapes", SHAPES).items()
    ]
    yield "Live, on other jobs", ["Job", "First run"], rows
    rows = [[name, *_cost(one)] for name, one in store.load_all("live-cost", NOTHING_TO_GAIN).items()]
    yield "Live, with nothing to gain", ["Job", "Speed / plain (95% interval)", "Start", "Gains claimed"], rows


def _speeds(runs: Saved) -> Row:
    kept = re.search(r"at first, .*? with (.*)", runs["second"]["said"])
    speeds = [format_rate(runs[run]["speed"]) for run in ("plain", "stock", "first", "second")]
    return [*speeds, kept[1] if kept else "own"]


def _cost(runs: Saved) -> list[str]:
    ratio = paired_ratio(*([run["speed"] for run in runs[side]] for side in ("run", "plain")))
    start = median(a["start_seconds"] - b["start_seconds"] for a, b in zip(runs["run"], runs["plain"], strict=True))
    claims = sum("a batch before" in run["said"] for run in runs["run"])
    interval = f"{ratio.value:.3f} ({ratio.low:.3f} to {ratio.high:.3f})"
    return [interval, f"{start:+.2f} s", f"{claims} in {len(runs['run'])}"]
