"""`autotune export`."""

import os
from collections.abc import Iterable
from pathlib import Path

import click

from autotune.cli.options import parsed_by
from autotune.errors import AutotuneError
from autotune.export.catalog import TRAINER_NAMES, find_trainer
from autotune.export.description import Places, Trainer
from autotune.export.from_command import trainer_of
from autotune.export.into import Outcome, export_into
from autotune.export.keypath import parse_path
from autotune.export.known.frameworks import PYTORCH, UNDESCRIBED
from autotune.export.plan import NAMEABLE_SETTINGS
from autotune.export.snippet import snippet_for
from autotune.probe.machine import probe_machine
from autotune.profile.file import load_profile
from autotune.profile.model import Profile, other_loaders
from autotune.profile.staleness import warn_if_other_machine
from autotune.profile.unvalidated import text
from autotune.tuning.settings import Settings

_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def _parse_keys(pairs: tuple[str, ...]) -> Places:
    named: Places = {}
    for pair in pairs:
        setting, equals, path = (part.strip() for part in pair.partition("="))
        if not equals or setting not in NAMEABLE_SETTINGS:
            raise AutotuneError(f"{pair!r} is not SETTING=PATH. The settings are: {', '.join(NAMEABLE_SETTINGS)}.")
        named.setdefault(setting, []).append(parse_path(path))
    return named


@click.command(epilog=f"Trainers: {', '.join(TRAINER_NAMES)}.")
@click.argument("profile_path", metavar="PROFILE")
@click.option(
    "--for",
    "trainer",
    metavar="TRAINER",
    callback=parsed_by(find_trainer),
    help="The trainer; --into usually recognises it.",
)
@click.option("--into", "config_path", metavar="CONFIG", help="The YAML, JSON or TOML file to edit.")
@click.option(
    "--key",
    "named",
    metavar="SETTING=PATH",
    multiple=True,
    callback=parsed_by(_parse_keys),
    help="Where a setting goes in CONFIG.",
)
@click.option("--dry-run", is_flag=True, help="Show the diff and write nothing.")
def export(profile_path: str, trainer: Trainer | None, config_path: str | None, named: Places, dry_run: bool) -> None:
    """Put a profile's settings into a trainer's config, or print them.

    \b
    autotune export mine.yaml --into train.yaml
    autotune export mine.yaml --into my.toml --key num_workers=data.workers
    autotune export mine.yaml --for hf-trainer
    """
    for option, is_given in (("--key", named), ("--dry-run", dry_run)):
        if is_given and config_path is None:
            raise click.UsageError(f"{option} needs --into CONFIG, the file to edit.")
    profile = load_profile(profile_path)
    if profile.machine:
        warn_if_other_machine(profile, probe_machine().to_dict())
    for other in other_loaders(profile).values():
        place, settings = text(other.workload.get("loader")), Settings().overlaid(other.loader, None).describe()
        click.echo(f"Warning: This leaves out the loader at {place or 'another place'}. Give it {settings}.", err=True)
    if config_path is None:
        _print_snippet(profile, profile_path, trainer or trainer_of(profile.workload) or PYTORCH)
        return
    path = Path(os.path.expanduser(config_path))
    outcome = export_into(profile, profile_path, path, trainer=trainer, named=named, dry_run=dry_run)
    _print_outcome(outcome, path, dry_run=dry_run)


def _print_outcome(outcome: Outcome, path: Path, *, dry_run: bool) -> None:
    subject = str(path)
    if outcome.trainer is not UNDESCRIBED:
        subject += f" ({outcome.trainer.name})"
    for line in filter(None, outcome.diff.split("\n")):
        click.secho(line, fg=_DIFF_COLOURS.get(line[0]))
    if not outcome.diff:
        click.echo(f"{subject} already has these settings. Nothing changed.")
    elif dry_run:
        click.echo(f"\nWould update {subject}. Nothing was written.")
    else:
        click.echo(f"\nUpdated {subject}.")
    _print_advice(outcome.notes, outcome.left_out, err=False)


def _print_snippet(profile: Profile, profile_path: str, trainer: Trainer) -> None:
    """Print the text to paste. Only that goes to standard output, so that a shell can substitute it."""
    snippet = snippet_for(profile, profile_path, trainer)
    click.echo(f"{trainer.paste_where}:", err=True)
    click.echo(snippet.text)
    _print_advice(snippet.notes, snippet.left_out, err=True)


def _print_advice(notes: Iterable[str], left_out: str, *, err: bool) -> None:
    for note in notes:
        click.echo(f"Warning: {note}", err=err)
    if left_out:
        click.echo(f"\n{left_out}", err=err)
