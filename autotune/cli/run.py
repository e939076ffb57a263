"""`autotune run`."""

import os
import signal
import subprocess
import sys

import click

from autotune.errors import AutotuneError
from autotune.hook_environment import find_program, hooked_environment
from autotune.probe.machine import probe_machine
from autotune.profile.file import load_profile
from autotune.profile.staleness import warn_if_other_machine
from autotune.search.launch.unhooked import skips_the_hook


@click.command(context_settings={"allow_interspersed_args": False}, short_help="Run a command under a profile.")
@click.option("--profile", "path", required=True, type=click.Path(), metavar="PROFILE", help="What to apply.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def run(path: str, command: tuple[str, ...]) -> None:
    """Run an unchanged training command with the profile applied to its training loader.

    Streams, signals and the exit code pass through, and the command writes its files as usual.

    \b
      autotune run --profile profiles/mine.yaml -- python train.py
    """
    profile = load_profile(path)
    program = find_program(command[0])
    if skips_the_hook(command):
        raise AutotuneError("Python's -I, -E and -S keep autotune's hook from loading. Drop that flag.")
    if profile.machine:
        # The command has yet to start its ranks, so assume that it starts as many as it did then.
        warn_if_other_machine(profile, probe_machine().to_dict() | {"ranks": profile.machine.get("ranks")})
    environment = hooked_environment(os.environ, profile)
    try:
        if sys.platform == "win32":
            signal.signal(signal.SIGINT, lambda *_: None)  # the console sends Ctrl-C to the command as well
            sys.exit(subprocess.call([program, *command[1:]], env=environment))
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
            signal.signal(number, signal.SIG_DFL)
        os.execve(program, command, environment)
    except OSError as error:
        raise AutotuneError(f"Cannot run {command[0]!r}: {error.strerror}. Name its interpreter first.") from None
