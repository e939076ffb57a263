"""`autotune run`."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import click
from click.core import ParameterSource

from autotune.cache import place
from autotune.cli.options import pin_memory_option, ram_budget_option, threads_option
from autotune.errors import AutotuneError
from autotune.hook_environment import LIVE_VARIABLE, PROFILE_VARIABLE, find_program, hooked_environment
from autotune.job.live.options import Options
from autotune.probe.machine import probe_machine
from autotune.profile.destination import check_writable, refuse_to_replace_other_file
from autotune.profile.file import load_profile
from autotune.profile.staleness import warn_if_other_machine
from autotune.search.launch.unhooked import skips_the_hook
from autotune.state import state_folder


@click.command(context_settings={"allow_interspersed_args": False}, short_help="Tune a command while it runs.")
@click.option("--profile", "path", type=click.Path(), metavar="PROFILE", help="Apply these fixed settings instead.")
@click.option("--out", type=click.Path(), metavar="FILE", help="Also write what was found as a profile.")
@click.option("--exact", is_flag=True, help="Only make changes that keep every random draw of the plain run.")
@click.option("--watch", is_flag=True, help="Change nothing; only report where the time goes.")
@click.option("--fresh", is_flag=True, help="Ignore what earlier runs found.")
@ram_budget_option
@pin_memory_option
@threads_option
@click.option("--cache", is_flag=True, help="Also keep whole samples, and the results of the dataset's own functions.")
@click.option("--no-cache", is_flag=True, help="Keep nothing, and patch no library.")
@click.option("--cache-dir", type=click.Path(), metavar="DIR", help="Keep what can be kept between runs, there.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def run(path: str | None, command: tuple[str, ...], **live: Any) -> None:
    """Run an unchanged training command, and tune its loaders as it goes.

    Streams, signals and the exit code pass through, and the command writes its files as usual.

    \b
      autotune run -- python train.py
      autotune run --profile profiles/mine.yaml -- python train.py
    """
    caching = {}
    if path is None:
        caching = _cache_variables(live["cache"], live.pop("no_cache"), live.pop("cache_dir"))
        orders = {LIVE_VARIABLE: _live_options(**live)}
    else:
        _refuse_live_options(live)
        orders = {PROFILE_VARIABLE: _fixed_settings(path)}
    program = find_program(command[0])
    if skips_the_hook(command):
        raise AutotuneError("Python's -I, -E and -S keep autotune's hook from loading. Drop that flag.")
    environment = hooked_environment(os.environ, **orders) | caching
    place.sweep()
    try:
        if sys.platform == "win32":
            signal.signal(signal.SIGINT, lambda *_: None)  # the console sends Ctrl-C to the command as well
            sys.exit(subprocess.call([program, *command[1:]], env=environment))
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
            signal.signal(number, signal.SIG_DFL)
        os.execve(program, command, environment)
    except OSError as error:
        raise AutotuneError(f"Cannot run {command[0]!r}: {error.strerror}. Name its interpreter first.") from None


def _refuse_live_options(names: Collection[str]) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in names and context.get_parameter_source(str(option.name)) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"{option.opts[0]} is for tuning while it runs. Drop it, or --profile.")


def _cache_variables(cache: bool, no_cache: bool, directory: str | None) -> dict[str, str]:
    """`autotune.cached` reads these too, in processes that have no loader."""
    if no_cache and (cache or directory is not None):
        raise click.UsageError("--no-cache keeps nothing. Drop it, or --cache and --cache-dir.")
    if no_cache:
        return {place.OFF_VARIABLE: "1"}
    if directory is None:
        return {}
    directory = os.path.abspath(os.path.expanduser(directory))
    try:
        place.lasting_folder(directory)
    except OSError as error:
        raise AutotuneError(f"Cannot keep a cache in {directory}: {error}. Name a folder of your own.") from None
    return {place.DIRECTORY_VARIABLE: directory}


def _live_options(*, out: str | None, **flags: Any) -> dict[str, Any]:
    if out is not None:
        refuse_to_replace_other_file(out)
        check_writable(out)
        flags |= {"out": os.path.abspath(os.path.expanduser(out)), "machine": probe_machine().to_dict()}
    flags["start_seconds"] = time.process_time()
    return asdict(Options(began=time.time(), command_began=time.time(), state_folder=str(state_folder()), **flags))


def _fixed_settings(path: str) -> dict[str, Any]:
    profile = load_profile(path)
    if profile.machine:
        # The command has yet to start its ranks, so assume that it starts as many as it did then.
        warn_if_other_machine(profile, probe_machine().to_dict() | {"ranks": profile.machine.get("ranks")})
    return {name: getattr(profile, name) for name in ("loader", "pipeline", "options", "workload")}
