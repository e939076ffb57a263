"""The results in Markdown."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import geometric_mean

from autotune.report.answers import format_rate
from autotune.units import format_size
from benchmarks.plan import WORKLOADS
from benchmarks.reporting.further_targets import forecast_rows, further_outcomes, simulation_table
from benchmarks.reporting.live_tables import live_tables
from benchmarks.reporting.other_targets import other_outcomes, retimed_promises, saved_for
from benchmarks.reporting.speed_targets import PEERS, STOCK, ratios, speed_outcomes
from benchmarks.store import Saved, Store

TITLES = {
    "default": "torch's default",
    "cores - 1": "cores minus one",
    "per core": "one per core",
    "loadtune": "loadtune",
    "grid": "grid's best",
    "loader": "autotune loader",
    "best": "autotune best",
    "threads": "autotune --threads",
    "spdl": "SPDL",
    "nodes": "torchdata.nodes",
    "ceiling": "ceiling",
}
_COMPARISONS = {
    "loader / grid's best": ("loader", ["grid"]),
    "best / best stock": ("best", STOCK),
    "best / loadtune": ("best", ["loadtune"]),
    "--threads / faster peer": ("threads", PEERS),
}
_Row = Sequence[str]


def markdown(store: Store) -> str:
    races = saved_for(store, "race")
    outcomes = [*speed_outcomes(races), *other_outcomes(store), *further_outcomes(store)]
    picks = ("loadtune", "grid", "loader", "best", "threads", *PEERS)
    sections = [
        *(_table(*table) for table in live_tables(store)),
        _table(
            "Targets (means are geometric)",
            ["Target", "Measured", "Result"],
            ([outcome.target, outcome.measured, outcome.status] for outcome in outcomes),
        ),
        _table("Batches per second", ["Workload", *TITLES.values()], _speeds(races)),
        _table("Paired ratios, with 95% intervals", ["Workload", *_COMPARISONS], _ratios(races)),
        _table(
            "Settings picked",
            ["Workload", *(TITLES[key] for key in picks)],
            ([name, *(race["settings"].get(key, "") for key in picks)] for name, race in races.items()),
        ),
        _table(
            "The tuners' time and peak memory, without loader workers",
            ["Workload", "loadtune", "autotune", "autotune --threads"],
            _costs(store),
        ),
        _table(
            "Promised gains",
            ["Answer", "Promised", "Re-timed"],
            (
                [name, f"{gain['ratio']:.2f}x ({gain['low']:.2f} to {gain['high']:.2f})", f"{retimed:.2f}x"]
                for name, gain, retimed in retimed_promises(saved_for(store, "promises"))
            ),
        ),
        _table("Peak memory in MB", ["Workload", "Setting", "Forecast", "Measured"], forecast_rows(store)),
        _table("Simulated: share of the optimum", *simulation_table(store)),
    ]
    return "\n".join(filter(None, sections))


def _table(title: str, header: _Row, rows: Iterable[_Row]) -> str:
    """Without the rows and columns that hold nothing."""
    filled = [row for row in rows if any(row[1:])]
    if not filled:
        return ""
    used = [index for index in range(len(header)) if any(row[index] for row in filled)]
    lines = ["| " + " | ".join(row[index] for index in used) + " |" for row in (header, ["---"] * len(header), *filled)]
    return "\n".join([f"### {title}", "", *lines, ""])


def _speeds(races: Mapping[str, Saved]) -> Iterator[_Row]:
    for name, race in races.items():
        speeds = race["speeds"]
        yield [name, *(format_rate(geometric_mean(speeds[key])) if key in speeds else "" for key in TITLES)]


def _ratios(races: Mapping[str, Saved]) -> Iterator[_Row]:
    columns = [ratios(races, WORKLOADS, ours, rivals) for ours, rivals in _COMPARISONS.values()]
    for name in races:
        found = (column.get(name) for column in columns)
        yield [name, *(f"{each.value:.2f} ({each.low:.2f} to {each.high:.2f})" if each else "" for each in found)]


def _costs(store: Store) -> Iterator[_Row]:
    for name in WORKLOADS:
        runs = (store.load(part, name) for part in ("loadtune", "search", "threads"))
        yield [name, *(f"{run['seconds']:.0f} s, {format_size(run['peak_bytes'])}" if run else "" for run in runs)]
