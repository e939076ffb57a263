"""`--cache` against the best stock setting: the first epoch, the later ones, and with room for half the data."""

from collections.abc import Iterator
from statistics import fmean

from autotune.units import GB, MB
from benchmarks.arithmetic import alternating, paired_ratio
from benchmarks.contenders import CEILING, Contender, stock
from benchmarks.plan import CORES, Plan
from benchmarks.processes import isolated
from benchmarks.reporting.markdown import Row, Table
from benchmarks.store import Saved, Store

WORKLOADS = ("folder", "tiles", "shards", "images")
# `images` lists each of its files 40 times, and would take most of a minute an epoch.
_MOST_BATCHES = 100
_ROOMY_GB = 2
_EPOCHS = {"stock": 2, "fixed": 4, "live": 7, "half": 2, "ceiling": 2}


def against_stock(store: Store, plan: Plan, workload: str) -> None:
    rounds = max(2, plan.rounds // 2)

    def run(contender: Contender, epochs: int, seed: int = 0) -> Saved:
        return isolated("epochs", workload, contender, epochs, _MOST_BATCHES, seed)

    def measure() -> Saved:
        isolated("prepare", workload)
        if grid := store.load("grid", workload):
            best = Contender.from_saved(grid["pick"])
        else:  # the cores are the limit in all of these, so the best count is near theirs
            counts = {CORES - 1, CORES, 2 * CORES} | ({0} if workload == "images" else set())
            best = min((stock(count, persistent=True) for count in counts), key=lambda one: run(one, 1)["seconds"])

        def cached(gigabytes: float) -> Contender:
            return Contender("wrap", best.settings.updated(stock=False, cache_ram_gb=gigabytes))

        runs: dict[str, list[Saved]] = {name: [] for name in _EPOCHS}
        for number, name in alternating(list(runs), rounds):
            contenders = {"stock": best, "fixed": cached(_ROOMY_GB), "live": Contender("live"), "ceiling": CEILING}
            contender = contenders.get(name) or cached(runs["fixed"][0]["cached_bytes"] / 2 / GB)
            runs[name].append(run(contender, _EPOCHS[name], number))
        return {"setting": best.describe(), "runs": runs}

    store.keep("caching", workload, measure, rounds)


def table(store: Store) -> Table:
    header = ["Workload", "Best stock setting", "Later epochs: `run --cache`", "Of the ceiling"]
    header += ["Later epochs: stock's workers with a cache", "Their first epoch", "With half the room", "Cached"]
    return "`--cache`: speed against the best stock setting", header, _rows(store)


def _rows(store: Store) -> Iterator[Row]:
    for workload in WORKLOADS:
        if saved := store.load("caching", workload):
            runs = saved["runs"]
            ratios = [_ratio(runs, "live"), _ratio(runs, "live", "ceiling"), _ratio(runs, "fixed")]
            ratios += [_ratio(runs, "fixed", epochs=slice(1)), _ratio(runs, "half")]
            yield [workload, saved["setting"], *ratios, f"{runs['fixed'][0]['cached_bytes'] / MB:.0f} MB"]


def _ratio(runs: Saved, name: str, against: str = "stock", epochs: slice = slice(1, None)) -> str:
    ours, theirs = ([1 / fmean(run["seconds"][epochs]) for run in runs[side]] for side in (name, against))
    return f"{paired_ratio(ours, theirs).value:.2f}"
