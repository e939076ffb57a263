"""The page's pictures, as inline SVG. Importing this needs matplotlib."""

import io
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from autotune.profile import unvalidated
from autotune.profile.evidence import RunTimeline, TrialRow
from autotune.report.answers import Column
from autotune.report.summary import TIME_TITLE, Summary, format_ms

# Okabe and Ito's colours, which stay apart for colour-blind readers; the markers differ too.
_FAMILIES = {
    "stock": ("stock loader", "#0072b2", "o"),
    "queue": ("collation queue", "#cc79a7", "D"),
    "pooled": ("pooled workers", "#009e73", "s"),
    "threads": ("threads", "#e69f00", "^"),
    "other": ("other", "#777777", "v"),
}
_RINGS = {"baseline": ("#777777", "o"), "loader": ("#0072b2", "s"), "pipeline": ("#d55e00", "D")}
_STYLE: Any = {
    "text.parse_math": False,  # a user's $x$ is text
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_LONGEST_LABEL = 32
_TIMELINE_TITLE = "The run (dashed lines mark the changes listed below)"


def draw_charts(summary: Summary, stored_trials: Any) -> dict[str, str]:
    """Return the SVG, by title, of each chart that the evidence can fill."""
    charts = {}
    if summary.timeline:
        charts[_TIMELINE_TITLE] = _svg("run", 5.2, partial(_timeline, summary.timeline), rows=3)
    if summary.ms_per_batch:
        height_inches = 0.7 + 0.32 * min(len(summary.ms_per_batch), 30)
        charts[TIME_TITLE] = _svg("time", height_inches, partial(_time, summary.ms_per_batch))
    if not summary.columns:
        return charts
    if trials := _read_trials(stored_trials):
        title = "Speed against workers (bars span a setting's slowest and fastest window)"
        charts[title] = _svg("workers", 3.6, partial(_workers, trials, summary.columns))
    if any(trial.ram_gb for trial in trials):
        charts["Speed against memory"] = _svg("memory", 3.6, partial(_memory, trials, summary.columns))
    return charts


def _read_trials(stored: Any) -> list[TrialRow]:
    trials = []
    for row in unvalidated.rows(stored, "setting"):
        speed, workers = unvalidated.positive(row.get("batches_per_second")), unvalidated.number(row.get("workers"))
        if speed is None or workers is None:
            continue
        family = unvalidated.text(row.get("family"))
        trials.append(
            TrialRow(
                setting=unvalidated.text(row.get("setting")),
                family=family if family in _FAMILIES else "other",
                workers=int(workers),
                batches_per_second=speed,
                slowest=min(speed, unvalidated.positive(row.get("slowest")) or speed),
                fastest=max(speed, unvalidated.positive(row.get("fastest")) or speed),
                ram_gb=unvalidated.positive(row.get("ram_gb")),
            )
        )
    return trials


def _svg(name: str, height_inches: float, draw: Callable[..., None], rows: int = 1) -> str:
    # The salt keeps one chart's ids apart from another's, and the same from run to run.
    with matplotlib.style.context(["default", {**_STYLE, "svg.hashsalt": name}]), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # glyphs that matplotlib lacks: the browser draws the text
        figure = Figure(figsize=(8.5, height_inches), layout="constrained")
        draw(*figure.subplots(rows, sharex=True, squeeze=False).flat)
        drawn = io.StringIO()
        figure.savefig(drawn, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = drawn.getvalue()
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])


def _timeline(timeline: RunTimeline, idle: Axes, workers: Axes, memory: Axes) -> None:
    stretches = timeline.stretches
    unit, unit_seconds = _unit_for(stretches[-1].seconds)
    edges = [0, *(one.seconds / unit_seconds for one in stretches)]
    idle.stairs([one.idle for one in stretches], edges, fill=True, color="#d55e00")
    idle.set(ylabel="waiting for data", ylim=(0, 1), xlim=(0, edges[-1]))
    idle.yaxis.set_major_formatter(PercentFormatter(1))
    workers.stairs(
        [one.workers for one in stretches], edges, baseline=None, color="#0072b2", linewidth=2, clip_on=False
    )
    workers.set(ylabel="workers", ylim=(0, 1.15 * max(1, *(one.workers for one in stretches))))
    workers.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    counted = {one.seconds / unit_seconds: one.ram_gb for one in stretches if one.ram_gb}
    memory.plot(list(counted), list(counted.values()), ".-", color="#009e73", markersize=3)
    memory.set(ylabel="RAM (GB)", xlabel=unit, ylim=(0, 1.15 * max(counted.values(), default=1)))
    numbered_at = -math.inf
    for number, change in enumerate(timeline.changes, 1):
        place = change.seconds / unit_seconds
        for axes in (idle, workers, memory):
            axes.axvline(place, color="#444444", linestyle="--", linewidth=0.8)
        if place - numbered_at > edges[-1] / 40:  # or the numbers would overlap
            idle.annotate(str(number), (place, 1), (0, 4), textcoords="offset points", ha="center")
            numbered_at = place
    for axes in (idle, workers, memory):
        axes.grid(axis="y", alpha=0.25)


def _unit_for(seconds: float) -> tuple[str, int]:
    if seconds < 120:
        return "seconds", 1
    if seconds < 7200:
        return "minutes", 60
    return "hours", 3600


def _time(ms_per_batch: Mapping[str, float], axes: Axes) -> None:
    colours = ["#777777" if stage == "training step" else "#0072b2" for stage in ms_per_batch]
    labels = [stage[:_LONGEST_LABEL] for stage in ms_per_batch]
    bars = axes.barh(range(len(labels)), list(ms_per_batch.values()), color=colours, tick_label=labels)
    axes.bar_label(bars, [format_ms(ms) for ms in ms_per_batch.values()], padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("ms a batch")


def _workers(trials: Sequence[TrialRow], columns: Mapping[str, Column], axes: Axes) -> None:
    # Evenly spaced, since counts such as 0, 1, 2 and 64 share the axis.
    counts = sorted({trial.workers for trial in trials})
    families = [family for family in _FAMILIES if any(trial.family == family for trial in trials)]
    for index, family in enumerate(families):
        label, colour, marker = _FAMILIES[family]
        rows = sorted((trial for trial in trials if trial.family == family), key=lambda row: row.batches_per_second)
        nudge = 0.06 * (index - (len(families) - 1) / 2)
        places = [counts.index(row.workers) + nudge for row in rows]
        speeds = [row.batches_per_second for row in rows]
        below = [row.batches_per_second - row.slowest for row in rows]
        above = [row.fastest - row.batches_per_second for row in rows]
        axes.errorbar(places, speeds, [below, above], fmt=marker, color=colour, capsize=3, label=label)
        fastest = dict(zip(places, speeds, strict=True))
        axes.plot(sorted(fastest), [fastest[place] for place in sorted(fastest)], color=colour, alpha=0.4)
    axes.set_xticks(range(len(counts)), [str(count) for count in counts])
    axes.set_xlabel("workers")
    _finish_speed_axis(columns, axes)


def _memory(trials: Sequence[TrialRow], columns: Mapping[str, Column], axes: Axes) -> None:
    for family, (label, colour, marker) in _FAMILIES.items():
        points = [(row.ram_gb, row.batches_per_second) for row in trials if row.family == family and row.ram_gb]
        if points:
            axes.plot(*zip(*points, strict=True), marker, color=colour, label=label)
    for key, (colour, marker) in _RINGS.items():
        column = columns.get(key)
        if column and column.ram_gb and column.batches_per_second:
            point = (column.ram_gb, column.batches_per_second)
            axes.plot(*point, marker, color=colour, markersize=13, fillstyle="none", label=column.title.lower())
    axes.set_xlabel("RAM of the trainer and its workers (GB)")
    _finish_speed_axis(columns, axes)


def _finish_speed_axis(columns: Mapping[str, Column], axes: Axes) -> None:
    if "ceiling" in columns and (ceiling := columns["ceiling"].batches_per_second):
        axes.axhline(ceiling, color="#444444", linestyle="--", linewidth=1, label="ceiling")
    axes.set_ylim(0, axes.dataLim.ymax * 1.1)
    axes.set_ylabel("batches a second")
    axes.grid(axis="y", alpha=0.25)
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), labelspacing=1)
