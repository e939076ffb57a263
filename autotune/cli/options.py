"""The options that several commands take."""

from collections.abc import Callable
from typing import Any

import click

from autotune.errors import AutotuneError
from autotune.profile.validation import PIN_CHOICES
from autotune.units import parse_size


def parsed_by(parse: Callable[[Any], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """Return a callback that parses an option's value, if it was given, and reports a bad one as wrong usage."""

    def callback(_context: click.Context, _option: click.Parameter, value: Any) -> Any:
        if value is None:
            return None
        try:
            return parse(value)
        except AutotuneError as error:
            raise click.BadParameter(str(error)) from None

    return callback


pin_memory_option = click.option(
    "--pin-memory",
    type=click.Choice(PIN_CHOICES),
    default="auto",
    help="auto tries it with CUDA, on Windows and WSL only with 15% of VRAM free; allow lifts that rule.",
)
ram_budget_option = click.option(
    "--ram-budget",
    "ram_budget_bytes",
    metavar="SIZE",
    callback=parsed_by(parse_size),
    help="The most RAM that training may use on this node, such as 24GB.",
)
threads_option = click.option(
    "--threads", is_flag=True, help="Also try thread workers. The dataset must be thread-safe."
)
