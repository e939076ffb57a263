"""`autotune probe`."""

import json

import click

from autotune.probe.machine import probe_machine
from autotune.probe.table import machine_table


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print every figure as JSON.")
def probe(as_json: bool) -> None:
    """Show the GPUs, cores and memory that this process may use."""
    machine = probe_machine()
    if as_json:
        click.echo(json.dumps(machine.to_full_dict(), indent=2))
    else:
        click.echo(machine_table(machine))
