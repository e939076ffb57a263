"""Ratios by workload, under their geometric mean."""

from collections.abc import Collection, Mapping
from statistics import geometric_mean

from benchmarks.arithmetic import Ratio
from benchmarks.plan import WORKLOADS
from benchmarks.reporting.markdown import Table


def ratio_table(
    title: str, columns: Mapping[str, Mapping[str, Ratio | float]], covers: Collection[str] = WORKLOADS
) -> Table:
    """The mean of all workloads leads, and says so if some are missing from it."""
    rows = [[f"**all {len(covers)}**", *(_mean(column, len(covers)) for column in columns.values())]]
    rows += [[name, *(_cell(column.get(name)) for column in columns.values())] for name in covers]
    return title, ["Workload", *columns], rows


def _mean(column: Mapping[str, Ratio | float], wanted: int) -> str:
    if not column:
        return ""
    mean = geometric_mean(one.value if isinstance(one, Ratio) else one for one in column.values())
    return f"**{mean:.2f}**" if len(column) == wanted else f"{mean:.2f} (only {len(column)} measured)"


def _cell(ratio: Ratio | float | None) -> str:
    if isinstance(ratio, Ratio):
        return f"{ratio.value:.2f} ({ratio.low:.2f} to {ratio.high:.2f})"
    return "" if ratio is None else f"{ratio:.2f}"
