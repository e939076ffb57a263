"""`autotune search`."""

import json
import os
import re
import time
from pathlib import Path
from typing import Any

import click
import psutil

from autotune.cli.options import parsed_by, pin_memory_option, ram_budget_option, threads_option
from autotune.errors import AutotuneError
from autotune.export.catalog import TRAINER_NAMES, find_trainer
from autotune.probe.machine import probe_machine
from autotune.profile.destination import check_writable, refuse_to_replace_other_file
from autotune.profile.validation import START_METHODS
from autotune.report.terminal import print_report
from autotune.search.guard import signals
from autotune.search.launch.target import command_target, model_target
from autotune.search.leading import Finished, Request
from autotune.search.tuning import search_target

# The system's record of our start is coarse, and its clock can be set; starting never takes longer than this.
_MOST_START_UP_SECONDS = 2.0


@click.command(context_settings={"allow_interspersed_args": False}, short_help="Find the fastest safe settings.")
@click.option("--model", metavar="X", help="FILE.py:FUNC, MODULE:FUNC, demo, a torchvision name, timm:NAME or hf:NAME.")
@click.option("--data", type=click.Path(), help="For a named model: an image folder, or a text or JSON Lines file.")
@click.option("--loader", metavar="FILE:LINE", help="Where COMMAND makes its training loader, if we pick another.")
@click.option("--out", type=click.Path(), metavar="FILE", help="[default: profiles/<workload>-<machine>.yaml]")
@click.option(
    "--budget",
    "budget_seconds",
    type=float,
    metavar="SECONDS",
    help="Stop by then. [default: 55, more for slow workloads]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the profile as JSON instead of the report.")
@click.option("--seed", type=int, default=0, metavar="N", help="Seed for the search's proposals.")
@pin_memory_option
@click.option("--start-method", type=click.Choice(START_METHODS), help="How worker processes start.")
@ram_budget_option
@threads_option
@click.option("--cache", is_flag=True, help="Also try keeping samples in shared RAM.")
@click.option("--allow-write", multiple=True, metavar="PATH", help="Let trials change PATH for good. May be repeated.")
@click.option(
    "--for",
    "trainer",
    metavar="TRAINER",
    callback=parsed_by(lambda name: find_trainer(name).name),
    shell_complete=lambda _context, _option, start: [name for name in TRAINER_NAMES if name.startswith(start)],
    help="Search only what this trainer can express; pytorch means torch's own settings.",
)
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")
def search(
    *,
    model: str | None,
    data: str | None,
    loader: str | None,
    out: str | None,
    as_json: bool,
    allow_write: tuple[str, ...],
    command: tuple[str, ...],
    **requested: Any,
) -> None:
    """Time short runs of your real training, and write the fastest safe settings as a profile.

    \b
      autotune search --model demo
      autotune search --model train.py:build
      autotune search -- python train.py --config x.yaml
    """
    began = time.monotonic() - min(max(0, time.time() - psutil.Process().create_time()), _MOST_START_UP_SECONDS)
    _check_usage(model, data, loader, command)
    try:
        request = Request(**requested)
    except AutotuneError as error:
        raise click.UsageError(str(error)) from None
    target = model_target(model, data) if model else command_target(command, loader)
    target = target.allowing(allow_write)
    machine = probe_machine()
    path = out or str(Path("profiles", f"{target.name}-{machine.slug}.yaml"))
    refuse_to_replace_other_file(path)
    check_writable(path)

    with signals.as_interruptions(pass_on=False):  # a scheduler's notice ends the search as Ctrl-C does
        finished = search_target(target, request, machine, began)
        profile = finished.profile
        with signals.held(interrupt_after=False):
            _save(finished, path)
    if as_json:
        click.echo(json.dumps(profile.to_dict(), indent=2))
    else:
        print_report(profile, path, may_be_brief=True)


def _save(finished: Finished, path: str) -> None:
    is_unconfirmed = finished.profile.evidence["verdict"] == "unconfirmed"
    if is_unconfirmed and finished.was_interrupted and os.path.exists(os.path.expanduser(path)):
        raise AutotuneError(f"Interrupted before anything was confirmed, so {path} stays as it was.")
    if finished.is_followers_copy:
        click.echo("The first node has written the profile.", err=True)
    else:
        finished.profile.save(path)


def _check_usage(model: str | None, data: str | None, loader: str | None, command: tuple[str, ...]) -> None:
    if bool(model) == bool(command):
        raise click.UsageError("Give either --model X or a command after --, such as: autotune search --model demo")
    if data and command:
        raise click.UsageError("--data goes with --model. A command reads its own data.")
    if loader and model:
        raise click.UsageError("--loader goes with a command. With --model, the function returns the loader.")
    if loader and not re.fullmatch(r".+:\d+", loader):
        raise click.UsageError(f"--loader is {loader!r}. Write FILE:LINE, such as train.py:42.")
