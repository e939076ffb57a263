"""`python -m benchmarks`."""

import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import click

from autotune.errors import AutotuneError
from autotune.files import write_atomically
from benchmarks.parts import (
    caching,
    commands,
    forecast,
    grids,
    harmless,
    live,
    memory,
    restraint,
    retiming,
    simulated,
    tuners,
    waste,
)
from benchmarks.plan import AGAINST_PEERS, LARGE_BATCHES, ROOT, WITH_PROMISES, WORKLOADS, Plan
from benchmarks.reporting.live_tables import live_tables
from benchmarks.reporting.markdown import Table, markdown
from benchmarks.reporting.memory_tables import memory_tables
from benchmarks.reporting.search_tables import search_tables
from benchmarks.reporting.speed_tables import speed_tables
from benchmarks.store import Store
from benchmarks.version import code_version


class Part(NamedTuple):
    measure: Callable[[Store, Plan, str], None]
    names: Collection[str]  # of the workloads that it covers
    purpose: str
    table: Callable[[Store], Table] | None = None  # unless its figures appear beside other parts'


# In the order in which they run.
_PARTS = {
    "grid": Part(grids.grid, WORKLOADS, "the best stock setting"),
    "live": Part(live.against_stock, WORKLOADS, "whole jobs under `autotune run`, against that setting"),
    "live-storage": Part(live.against_ceiling, live.SLOW_STORAGE, "the same on slow storage, against the ceiling"),
    "live-shapes": Part(live.against_hand, live.SHAPES, "the same with several loaders, against tuning by hand"),
    "live-cost": Part(live.against_plain, live.NOTHING_TO_GAIN, "the same with nothing to gain, against the plain run"),
    "harmless": Part(
        harmless.against_hand,
        harmless.TRAITS,
        "the same with a harmless trait, against workers by hand",
        harmless.table,
    ),
    "waste": Part(
        waste.against_cure, waste.WASTEFUL, "the same with waste in workers, against its cure", waste.cure_table
    ),
    "line-cost": Part(waste.line_cost, ("python",), "what naming the costly line costs", waste.line_cost_table),
    "loadtune": Part(tuners.loadtune, WORKLOADS, "loadtune's pick and time"),
    "peers": Part(grids.peers, AGAINST_PEERS, "the best thread counts for SPDL and torchdata.nodes"),
    "search": Part(tuners.search, WORKLOADS, "autotune's answers and time"),
    "threads": Part(tuners.threads, AGAINST_PEERS, "the same with --threads"),
    "race": Part(retiming.race, WORKLOADS, "re-time all the saved picks, the rules of thumb and the ceiling"),
    "promises": Part(retiming.promises, WITH_PROMISES, "re-time the promised gains at length"),
    "cache": Part(memory.cache, ("shards",), "search with --cache, and time the second epoch"),
    "caching": Part(caching.against_stock, caching.WORKLOADS, "--cache against the best stock setting", caching.table),
    "cache-copies": Part(memory.cache_copies, ("shards",), "the cache's memory at 2 and at 8 workers"),
    "soak": Part(memory.soak, ("ragged",), "memory and descriptors over a long run"),
    "slow-step": Part(restraint.slow_step, ("slow_step",), "steps to a verdict when each takes 2 s"),
    "false-gains": Part(restraint.false_gains, restraint.CANNOT_GAIN, "searches of loops that wait and cannot gain"),
    "scale": Part(restraint.scale, ("photos",), "a search on ten times the data"),
    "forecast": Part(forecast.forecast, LARGE_BATCHES, "forecast memory against a real run's peak"),
    "commands": Part(commands.commands, commands.SCRIPTS, "search and run real training scripts"),
    "overhead": Part(commands.overhead, ("plain",), "what `autotune run --profile` costs by itself"),
    "simulate": Part(simulated.simulate, ("machines",), "the policy, Optuna and both, on simulated machines"),
    "calibrate": Part(simulated.calibrate, ("photos", "remote", "genome", "graph", "clips"), "the simulation's error"),
}
_PURPOSES = {name: part.purpose for name, part in _PARTS.items()} | {"report": "print the tables, and draw the chart"}
_EPILOG = "\b\n" + "\n".join(f"{name:14}{purpose}" for name, purpose in _PURPOSES.items())
_QUICK_PARTS = ("grid", "loadtune", "search", "race", "report")
_QUICK_WORKLOADS = ("graph", "latents")
_OUT = ROOT / "benchmarks" / "out"
_SECONDS = click.FloatRange(0, 300, min_open=True)


@click.command(epilog=_EPILOG, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.argument("parts", nargs=-1, type=click.Choice([*_PARTS, "report"]), metavar="[PART]...")
@click.option("-w", "--workloads", default="", help=f"Only these, with commas between: {', '.join(WORKLOADS)}.")
@click.option("--fresh", is_flag=True, help="Measure the chosen parts again, even where results are saved.")
@click.option("--quick", is_flag=True, help="Two workloads and the main parts, saved apart.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Keep results and the chart here.")
@click.option("--rounds", type=click.IntRange(2), default=Plan.rounds, help="Alternating rounds in a re-timing.")
@click.option("--window-seconds", type=_SECONDS, default=Plan.window_seconds, help="A window of the race.")
@click.option("--screen-seconds", type=_SECONDS, default=Plan.screen_seconds, help="A window of a grid.")
@click.option("--promise-seconds", type=_SECONDS, default=Plan.promise_seconds, help="Each side of a promised gain.")
@click.option("--job-seconds", type=_SECONDS, default=Plan.job_seconds, help="A whole job, for live.")
@click.option("--idle-searches", type=click.IntRange(1), default=Plan.idle_searches, help="For false-gains.")
@click.option("--scale-pairs", type=click.IntRange(1), default=Plan.scale_pairs, help="For scale.")
@click.option("--soak-batches", type=click.IntRange(40), default=Plan.soak_batches, help="For soak.")
def main(parts: tuple[str, ...], workloads: str, fresh: bool, quick: bool, out: Path | None, **sizes: Any) -> None:
    """Run the named parts, or all, on a quiet Linux machine.

    Results are saved in benchmarks/out, and reused until the code or torch changes.
    """
    parts = parts or (_QUICK_PARTS if quick else (*_PARTS, "report"))
    chosen = _chosen_workloads(workloads) or (_QUICK_WORKLOADS if quick else ())
    folder = (out or (_OUT / "quick" if quick else _OUT)).resolve()
    store = Store(folder / code_version(), fresh)
    jobs = [
        (part, name)
        for part in _PARTS
        for name in _PARTS[part].names
        if part in parts and (name in chosen or not chosen)
    ]
    if not jobs and "report" not in parts:
        raise click.UsageError("Those parts cover none of those workloads. Leave out --workloads.")
    if jobs and sys.platform != "linux":
        raise click.ClickException("The benchmarks read Linux's memory accounting. Run them on Linux or WSL.")
    failed = [job for job in jobs if not _attempt(*job, store, Plan(**sizes))]
    if "report" in parts:
        _report(store, (ROOT / "docs" if folder == _OUT else folder) / "benchmarks.svg")
    if failed:
        raise click.ClickException(f"These failed, as shown above: {', '.join(map(' '.join, failed))}.")


def _chosen_workloads(names: str) -> tuple[str, ...]:
    chosen = tuple(filter(None, names.split(",")))
    for name in chosen:
        if not any(name in part.names for part in _PARTS.values()):
            raise click.UsageError(f"There is no workload `{name}`. Choose from: {', '.join(WORKLOADS)}.")
    return chosen


def _attempt(part: str, workload: str, store: Store, plan: Plan) -> bool:
    """One failure must not waste the rest of a long run."""
    try:
        _PARTS[part].measure(store, plan, workload)
    except AutotuneError as error:
        click.echo(error, err=True)
        return False
    return True


def _report(store: Store, chart_path: Path) -> None:
    try:
        tables = [*live_tables(store), *speed_tables(store), *search_tables(store), *memory_tables(store)]
        tables += [part.table(store) for part in _PARTS.values() if part.table]
        click.echo(markdown(tables) or f"Nothing has been measured with this version of the code, {store.folder.name}.")
        if races := store.load_all("race", WORKLOADS):
            from benchmarks.reporting.chart import chart

            write_atomically(chart_path, chart(races))
            click.echo(f"Drew {chart_path}", err=True)
    except AutotuneError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
