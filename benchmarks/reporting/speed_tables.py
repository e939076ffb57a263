"""Training speed with everyone's picks, from the re-timing."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean

from autotune.report.answers import format_rate
from benchmarks.arithmetic import Ratio, paired_ratio
from benchmarks.plan import AGAINST_PEERS, WORKLOADS
from benchmarks.reporting.markdown import Table
from benchmarks.reporting.means import ratio_table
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
# A rule or our own `loader` answer may beat the grid's pick, so the best stock setting is the fastest of them all.
STOCK = ("grid", "default", "cores - 1", "per core", "loader")
_PEERS = ("spdl", "nodes")
_COMPARISONS = {
    "best / best stock": ("best", STOCK),
    "best / torch's default": ("best", ["default"]),
    "best / loadtune": ("best", ["loadtune"]),
    "loader / loadtune (both stock)": ("loader", ["loadtune"]),
    "loader / grid's best": ("loader", ["grid"]),
}
_JOB_SECONDS = {"1 minute": 60, "10 minutes": 600, "1 hour": 3600}


def speed_tables(store: Store) -> Iterator[Table]:
    races = store.load_all("race", WORKLOADS)
    columns = {title: _ratios(races, *sides) for title, sides in _COMPARISONS.items()}
    yield ratio_table("The search's answers: geometric mean, then paired ratios with 95% intervals", columns)
    yield ratio_table(
        "Whole jobs with tuning counted: loadtune's time / ours, by the job's length under torch's default "
        "(derived from the tuners' times and the timed speeds; the jobs were not run)",
        {
            f"{title}, {length}": _whole_jobs(store, races, ours, seconds)
            for ours, title in (("loader", "search, stock"), ("best", "search, best"), ("live", "run"))
            for length, seconds in _JOB_SECONDS.items()
        },
    )
    columns = {
        "--threads / faster peer": _ratios(races, "threads", _PEERS),
        "--threads / ceiling": _ratios(races, "threads", ["ceiling"]),
    }
    yield ratio_table("Threads against SPDL and torchdata.nodes", columns, AGAINST_PEERS)
    rates = [
        [name, *(format_rate(geometric_mean(race["speeds"][key])) if key in race["speeds"] else "" for key in TITLES)]
        for name, race in races.items()
    ]
    yield "Batches per second", ["Workload", *TITLES.values()], rates
    picks = ("loadtune", "grid", "loader", "best", "threads", *_PEERS)
    settings = [[name, *(race["settings"].get(key, "") for key in picks)] for name, race in races.items()]
    yield "Settings picked", ["Workload", *(TITLES[key] for key in picks)], settings


def _ratios(races: Mapping[str, Saved], ours: str, rivals: Sequence[str]) -> dict[str, Ratio]:
    """Against the fastest of `rivals`, on each workload where all of them ran."""
    return {
        name: paired_ratio(speeds[ours], max((speeds[rival] for rival in rivals), key=geometric_mean))
        for name, race in races.items()
        if {ours, *rivals} <= (speeds := race["speeds"]).keys()
    }


def _whole_jobs(store: Store, races: Mapping[str, Saved], ours: str, default_seconds: float) -> dict[str, float]:
    found = {}
    for name, race in races.items():
        speeds = {key: geometric_mean(rounds) for key, rounds in race["speeds"].items()}
        loadtune, own = store.load("loadtune", name), store.load("live" if ours == "live" else "search", name)
        if not (loadtune and own and {"loadtune", "grid" if ours == "live" else ours} <= speeds.keys()):
            continue
        batches = default_seconds * speeds["default"]
        if ours == "live":
            # A first run's speed includes its tuning. It ran beside the grid's pick, which links it to the re-timing.
            seconds = batches / (speeds["grid"] * own["first"]["speed"] / own["stock"]["speed"])
        else:
            seconds = own["seconds"] + batches / speeds[ours]
        found[name] = (loadtune["seconds"] + batches / speeds["loadtune"]) / seconds
    return found
