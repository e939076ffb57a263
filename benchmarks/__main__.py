"""`python -m benchmarks`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from autotune.errors import AutotuneError
from autotune.files import write_atomically
from benchmarks.parts import commands, forecast, grids, live, memory, restraint, retiming, simulated, tuners
from benchmarks.plan import AGAINST_PEERS, LARGE_BATCHES, ROOT, WITH_PROMISES, WORKLOADS, Plan
from benchmarks.reporting.other_targets import saved_for
from benchmarks.reporting.tables import markdown
from benchmarks.store import Store

# In the order in which they run, each with the workloads that it covers.
_PARTS: dict[str, tuple[Callable[[Store, Plan, str], None], tuple[str, ...]]] = {
    "grid": (grids.grid, WORKLOADS),
    "live": (live.against_stock, WORKLOADS),
    "live-storage": (live.against_ceiling, live.SLOW_STORAGE),
    "live-shapes": (live.against_hand, live.SHAPES),
    "live-cost": (live.against_plain, tuple(live.NOTHING_TO_GAIN)),
    "loadtune": (tuners.loadtune, WORKLOADS),
    "peers": (grids.peers, AGAINST_PEERS),
    "search": (tuners.search, WORKLOADS),
    "threads": (tuners.threads, AGAINST_PEERS),
    "race": (retiming.race, WORKLOADS),
    "promises": (retiming.promises, WITH_PROMISES),
    "cache": (memory.cache, ("shards",)),
    "cache-copies": (memory.cache_copies, ("shards",)),
    "soak": (memory.soak, ("ragged",)),
    "slow-step": (restraint.slow_step, ("slow_step",)),
    "false-gains": (restraint.false_gains, ("fed",)),
    "scale": (restraint.scale, ("photos",)),
    "forecast": (forecast.forecast, LARGE_BATCHES),
    "commands": (commands.commands, commands.SCRIPTS),
    "overhead": (commands.overhead, ("plain",)),
    "simulate": (simulated.simulate, ("machines",)),
    "calibrate": (simulated.calibrate, ("photos", "remote", "genome", "graph", "clips")),
}
_QUICK_PARTS = ("grid", "loadtune", "search", "race", "report")
_QUICK_WORKLOADS = ("graph", "latents")
_OUT = ROOT / "benchmarks" / "out"
_SECONDS = click.FloatRange(0, 300, min_open=True)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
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
    """Run the named parts, or all, on a quiet Linux machine. Results are saved in benchmarks/out and reused.

    \b
    grid          the best stock setting
    live          whole jobs under `autotune run`, against that setting
    live-storage  the same on slow and shifting storage, against the ceiling
    live-shapes   the same with several loaders, against tuning by hand
    live-cost     the same with nothing to gain, against the plain run
    loadtune      loadtune's pick and time
    peers         the best thread counts for SPDL and torchdata.nodes
    search        autotune's answers and time
    threads       the same with --threads
    race          re-time all the saved picks, the rules of thumb and the ceiling
    promises      re-time the promised gains at length
    cache         search with --cache, and time the second epoch
    cache-copies  the cache's memory at 2 and at 8 workers
    soak          memory and descriptors over a long run
    slow-step     steps to a verdict when each takes 2 s
    false-gains   searches with nothing to gain
    scale         a search on ten times the data
    forecast      forecast memory against a real run's peak
    commands      search and run real training scripts
    overhead      what `autotune run` costs by itself
    simulate      the search, TPE and random search on simulated large machines
    calibrate     the simulation against this machine's grid
    report        print the tables, and draw docs/benchmarks.svg
    """
    parts = parts or (_QUICK_PARTS if quick else (*_PARTS, "report"))
    chosen = _chosen_workloads(workloads) or (_QUICK_WORKLOADS if quick else ())
    store = Store((out or (_OUT / "quick" if quick else _OUT)).resolve(), fresh)
    jobs = [
        (part, name)
        for part, (_, names) in _PARTS.items()
        for name in names
        if part in parts and (name in chosen or not chosen)
    ]
    if not jobs and "report" not in parts:
        raise click.UsageError("Those parts cover none of those workloads. Leave out --workloads.")
    if jobs and sys.platform != "linux":
        raise click.ClickException("The benchmarks read Linux's memory accounting. Run them on Linux or WSL.")
    failed = [job for job in jobs if not _attempt(*job, store, Plan(**sizes))]
    if "report" in parts:
        _report(store)
    if failed:
        raise click.ClickException(f"These failed, as shown above: {', '.join(map(' '.join, failed))}.")


def _chosen_workloads(names: str) -> tuple[str, ...]:
    chosen = tuple(filter(None, names.split(",")))
    for name in chosen:
        if not any(name in names for _, names in _PARTS.values()):
            raise click.UsageError(f"There is no workload `{name}`. Choose from: {', '.join(WORKLOADS)}.")
    return chosen


def _attempt(part: str, workload: str, store: Store, plan: Plan) -> bool:
    """One failure must not waste the rest of a long run."""
    try:
        _PARTS[part][0](store, plan, workload)
    except AutotuneError as error:
        click.echo(error, err=True)
        return False
    return True


def _report(store: Store) -> None:
    try:
        click.echo(markdown(store))
        if races := saved_for(store, "race"):
            from benchmarks.reporting.chart import chart

            path = (ROOT / "docs" if store.folder == _OUT else store.folder) / "benchmarks.svg"
            write_atomically(path, chart(races))
            click.echo(f"Drew {path}", err=True)
    except AutotuneError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
