"""The figures for `autotune run`."""

import re
from collections.abc import Iterator
from statistics import geometric_mean, median

from autotune.report.answers import format_rate
from benchmarks.arithmetic import paired_ratio
from benchmarks.parts.live import NOTHING_TO_GAIN, SHAPES, SLOW_STORAGE
from benchmarks.plan import HEAVY_HAND_OVER, WORKLOADS
from benchmarks.store import Saved, Store

Table = tuple[str, list[str], list[list[str]]]


def live_tables(store: Store) -> Iterator[Table]:
    def saved(part: str, names: tuple[str, ...]) -> dict[str, Saved]:
        return {name: result for name in names if (result := store.load(part, name))}

    header = ["Workload", "Plain", "Grid's pick", "First run", "Second run"]
    header += ["First / best stock", "Second / best stock", "Kept"]
    yield "Live, in batches per second", header, _against_stock(saved("live", WORKLOADS))
    rows = [
        [name, f"{one['run']['second_half'] / one['ceiling']['speed']:.0%} of the ceiling, in its second half"]
        for name, one in saved("live-storage", SLOW_STORAGE).items()
    ]
    rows += [
        [name, f"{one['run']['speed'] / one['hand']['speed']:.0%} of the speed when tuned by hand"]
        for name, one in saved("live-shapes", SHAPES).items()
    ]
    yield "Live, on other jobs", ["Job", "First run"], rows
    rows = [[name, *_cost(one)] for name, one in saved("live-cost", tuple(NOTHING_TO_GAIN)).items()]
    yield "Live, with nothing to gain", ["Job", "Speed / plain (95% interval)", "Start", "Gains claimed"], rows


def _against_stock(results: dict[str, Saved]) -> list[list[str]]:
    def best(name: str) -> float:
        """The grid's short windows can pick a setting that loses to the workload's own."""
        return max(results[name][run]["speed"] for run in ("plain", "stock"))

    def ratio(names: list[str], run: str) -> str:
        return f"{geometric_mean(results[name][run]['speed'] / best(name) for name in names):.2f}"

    rows = []
    for name, runs in results.items():
        speeds = [format_rate(runs[run]["speed"]) for run in ("plain", "stock", "first", "second")]
        kept = re.search(r"at first, .*? with (.*)", runs["second"]["said"])
        rows.append([name, *speeds, ratio([name], "first"), ratio([name], "second"), kept[1] if kept else "own"])
    heavy = [name for name in HEAVY_HAND_OVER if name in results]
    for label, names in ((f"all {len(results)}", list(results)), (", ".join(heavy), heavy)):
        if names:
            rows.append([f"**{label}**", "", "", "", "", ratio(names, "first"), ratio(names, "second"), ""])
    return rows


def _cost(runs: Saved) -> list[str]:
    ratio = paired_ratio(*([run["speed"] for run in runs[side]] for side in ("run", "plain")))
    start = median(a["start_seconds"] - b["start_seconds"] for a, b in zip(runs["run"], runs["plain"], strict=True))
    claims = sum("a batch before" in run["said"] for run in runs["run"])
    interval = f"{ratio.value:.3f} ({ratio.low:.3f} to {ratio.high:.3f})"
    return [interval, f"{start:+.2f} s", f"{claims} in {len(runs['run'])}"]
