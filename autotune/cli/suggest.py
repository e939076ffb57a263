"""`autotune suggest`."""

import textwrap

import click

from autotune.probe.machine import probe_machine
from autotune.profile.destination import refuse_to_replace_other_file
from autotune.profile.file import profile_text
from autotune.suggest.choose import suggest_profile
from autotune.suggest.presets import PRESETS
from autotune.tuning.settings import Settings


@click.command()
@click.option(
    "--preset",
    metavar="NAME",
    type=click.Choice(PRESETS, case_sensitive=False),
    help=f"Start from this preset, not the one that suits this machine: {', '.join(PRESETS)}.",
)
@click.option("--out", metavar="FILE", help="Write the profile here instead of printing it.")
def suggest(preset: str | None, out: str | None) -> None:
    """Give a starting profile at once, without measuring anything."""
    profile = suggest_profile(probe_machine(), preset)
    if out is None:
        click.echo(profile_text(profile, width=64), nl=False)
        return
    refuse_to_replace_other_file(out)
    profile.save(out)
    click.echo(f"Wrote {out}: {Settings().updated(**profile.loader).describe()}.")
    notes = " ".join(profile.evidence["notes"])
    click.echo(textwrap.fill(f"{notes} `autotune search` measures your training.", 80))
