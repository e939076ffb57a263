"""`autotune show`."""

import os
from pathlib import Path

import click

from autotune.errors import AutotuneError
from autotune.files import write_atomically
from autotune.profile.file import load_profile
from autotune.profile.unvalidated import visible
from autotune.report.page import render_page
from autotune.report.terminal import print_report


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
    content = render_page(profile, path).encode()
    if not _is_replaceable(target, content):
        raise AutotuneError(
            f"{page} exists and is not a page that autotune wrote, so it was left alone.\n"
            "Give --html another name, or delete it."
        )
    write_atomically(target, content)
    click.echo(f"Wrote {visible(page)}")


def _is_replaceable(target: Path, content: bytes) -> bool:
    """Return whether `target` is new, empty or a page of ours, which all begin alike up to the style sheet."""
    if not os.path.isfile(target):
        return True  # or writing says why not
    opening = content.partition(b"<style>")[0]
    try:
        with target.open("rb") as file:
            return file.read(len(opening)) in (b"", opening)
    except OSError:
        return False
