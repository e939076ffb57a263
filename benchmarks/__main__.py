"""`python -m benchmarks`."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

import click

from benchmarks.parts import cures, device, live, search
from benchmarks.plan import QUEUE_VARIABLE, QUEUES, USUAL_QUEUE, WORKLOADS, Plan, Row


class Part(NamedTuple):
    """One table, and the workloads that it covers unless others are named."""

    measure: Callable[[Plan, str], Row]
    workloads: Sequence[str]


PARTS = {
    "search": Part(search.against_stock, WORKLOADS),
    "false-gains": Part(search.false_gains, ("one_lane", "behind")),
    "loadtune": Part(search.against_loadtune, WORKLOADS),
    "live": Part(live.against_stock, WORKLOADS),
    "jobs": Part(live.against_rival, tuple(live.JOBS)),
    "cures": Part(cures.against_cure, cures.NAMES),
    "device": Part(device.idle_share, device.STEPS_A_LOAD),
    "giving-back": Part(device.giving_back, QUEUES),
}
_SECONDS = click.FloatRange(0, 300, min_open=True)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("-w", "--workloads", default="", help="Only these, with commas between.")
@click.option("--quick", is_flag=True, help="The same as `search -w graph,latents`.")
@click.option("--rounds", type=click.IntRange(2), default=Plan.rounds, help="Alternating rounds in a race.")
@click.option("--window-seconds", type=_SECONDS, default=Plan.window_seconds, help="A window of a race.")
@click.option("--job-seconds", type=_SECONDS, default=Plan.job_seconds, help="A whole job, for live.")
@click.option("--searches", type=click.IntRange(1), default=Plan.searches, help="Of each workload, for false-gains.")
@click.option("--at-once", type=click.IntRange(1), default=Plan.at_once, help="Jobs of false-gains or device.")
@click.option("--queue", type=click.Choice(QUEUES), default=USUAL_QUEUE, help="Steps that the simulated GPU queues.")
def main(parts: tuple[str, ...], workloads: str, quick: bool, queue: str, **sizes: Any) -> None:
    """Run the named parts, or all, on a quiet Linux machine, and print each row as it is measured."""
    os.environ[QUEUE_VARIABLE] = queue
    if quick:
        parts, workloads = ("search",), "graph,latents"
    chosen, failed = list(filter(None, workloads.split(","))), []
    for name in parts or PARTS:
        click.echo(f"\n### {name}\n")
        for line in table(PARTS[name], Plan(**sizes), chosen or PARTS[name].workloads, failed):
            click.echo(line)
    if failed:
        sys.exit(f"These failed, as shown above: {', '.join(failed)}.")


def table(part: Part, plan: Plan, workloads: Sequence[str], failed: list[str]) -> Iterator[str]:
    """Yield Markdown lines. Workloads that fail join `failed`, so that one does not waste the rest of a long run."""
    rows: list[Row] = []
    for workload in workloads:
        try:
            rows.append(part.measure(plan, workload))
        except click.ClickException as error:
            error.show()
            failed.append(workload)
            continue
        if len(rows) == 1:
            yield from (_line("", *rows[0]), _line(*["---"] * (1 + len(rows[0]))))
        yield _line(workload, *rows[-1].values())
    if len(rows) > 1 and part.workloads in (WORKLOADS, cures.NAMES):
        columns = [[row[title] for row in rows] for title in rows[0]]
        means = ["" if isinstance(cells[0], str) else geometric_mean(map(float, cells)) for cells in columns]
        yield _line(f"geometric mean of these {len(rows)}", *means)


def _line(*cells: Any) -> str:
    return "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |"


if __name__ == "__main__":
    main()
