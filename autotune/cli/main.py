"""The `autotune` command."""

import io
import sys
import warnings
from importlib import import_module
from typing import Any

import click

from autotune import __version__
from autotune.errors import AutotuneError

_COMMANDS = ("run", "search", "show", "export", "probe", "suggest")


class _Commands(click.Group):
    """Imports only the command that was asked for, which keeps `probe` and `run` quick."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"autotune.cli.{cmd_name}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except AutotuneError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="autotune")
def cli() -> None:
    """Find the fastest safe DataLoader settings by timing your real training.

    \b
    Tune a job while it trains:  autotune run -- python train.py
    Find settings beforehand:    autotune search -- python train.py
    """


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a legacy code page must not crash a report
    warnings.formatwarning = lambda message, *_: f"Warning: {message}\n"
    cli(prog_name="autotune")
