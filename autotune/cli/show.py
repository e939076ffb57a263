"""`autotune show`."""

import os
from pathlib import Path

import click

from autotune.errors import AutotuneError
from autotune.files import write_atomically
from autotune.profile.file import load_profile
from autotune.report.page import render_page
from autotune.report.terminal import print_report
from autotune.report.unvalidated import visible


@click.command()
@click.argument("path", metavar="PROFILE", type=click.Path(readable=False))
@click.option(
    "--html",
    "page",
    metavar="FILE",
    type=click.Path(readable=False),
    help="Write one self-contained web page with charts instead.",
)
def show(path: str, page: str | None) -> None:
    """Explain a profile: the verdict, the figures and what to do next."""
    profile = load_profile(path)
    path = os.path.expanduser(path)
    if page is None:
        print_report(profile, path)
        return
    target = Path(os.path.expanduser(page))
    if os.path.exists(target) and target.samefile(path):
        raise AutotuneError(f"{page} is the profile itself. Give --html another name, such as report.html.")
    write_atomically(target, render_page(profile, path).encode())
    click.echo(f"Wrote {visible(page)}")
