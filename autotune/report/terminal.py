"""The closing screen."""

import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping

from rich import box
from rich.console import Console, RenderableType
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from autotune.profile.evidence import Rejection
from autotune.profile.model import Profile
from autotune.report.commands import as_argument, shell_line
from autotune.report.summary import FAULTS_TITLE, TIME_TITLE, Summary, format_ms, problem_of, remedy_of, summarise

_TONES = {"gain": "bold green", "keep": "bold", "fault": "bold red", "unknown": "bold yellow"}
_ROW_STYLES = {"Gain": "bold"}
_WIDEST = 100
_NARROWEST = 40
_PIPED_WIDTH = 80
_BAR_WIDTH = 30
_BRIEF_LINES = 10
_IN_BRIEF = ("Advice", "Not checked")
# Our own characters are all ASCII, which every code page has.
_RULE_UNDER_TITLES = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


def print_report(profile: Profile, path: str, *, may_be_brief: bool = False) -> None:
    """Print what `profile`, which is stored at `path`, found and what to do next."""
    summary = summarise(profile, path)
    console = Console(markup=False, emoji=False, highlight=False, force_jupyter=False)
    console.width = _width_for(console)
    if may_be_brief and summary.headline.tone == "keep":
        for line in _in_brief(summary, console.width):
            console.print(_text(line), soft_wrap=True)
        console.print(_text(f"For the rest: {shell_line(['autotune', 'show', as_argument(path)])}"), soft_wrap=True)
        return
    for section in _sections(summary):
        for part in section:
            _print_trimmed(console, part)
        console.print()
    # Paths and commands are left for the terminal to wrap, so that they can be copied whole.
    for line in summary.records:
        console.print(_text(line), soft_wrap=True)
    console.print()
    console.print(_text(summary.next_title, "bold"))
    for purpose, line in summary.next_steps:
        console.print(_text(f"  {purpose}"))
        console.print(_text(f"    {line}", "cyan"), soft_wrap=True)


def _width_for(console: Console) -> int:
    if not console.is_terminal:
        return _PIPED_WIDTH
    return max(_NARROWEST, min(console.width, _WIDEST))


def _in_brief(summary: Summary, width: int) -> list[str]:
    """Return the verdict, and as much of what matters most as fits."""
    speeds = [
        f"{column.title}: {column.batches_per_second:.1f} batches/s."
        for key, column in summary.columns.items()
        if key in ("baseline", "ceiling") and column.batches_per_second
    ]
    rejections = sorted(summary.rejections, key=lambda one: -(one.would_unlock or 1))
    blocked = [f"Ruled out, {problem_of(one)}. {remedy_of(one)}" for one in rejections if (one.would_unlock or 1) > 1.1]
    lines = textwrap.wrap(summary.headline.sentence, width)
    details = (line for title in _IN_BRIEF for line in summary.lists.get(title, ())[:2])
    costly = [f"Most of the loading: {line}" for line in summary.lists.get("Costliest lines of loading", ())[:1]]
    for text in (" ".join(speeds), *blocked[:1], *details, *costly):
        if len(lines) + len(more := textwrap.wrap(text, width, break_on_hyphens=False)) <= _BRIEF_LINES:
            lines += more
    return lines


def _sections(summary: Summary) -> Iterator[list[RenderableType]]:
    if summary.faults:
        yield [_text(FAULTS_TITLE, "bold red"), _bullets(map(_rejection, summary.faults))]
    yield [_text(summary.headline.sentence, _TONES[summary.headline.tone]), *map(_text, summary.about)]
    if summary.table:
        yield [_comparison(summary.table)]
    if summary.remarks:
        yield [*map(_text, summary.remarks)]
    if summary.ms_per_batch:
        yield [_text(TIME_TITLE, "bold"), _bars(summary.ms_per_batch)]
    if summary.rejections:
        yield [_text("Rejected", "bold"), _bullets(map(_rejection, summary.rejections))]
    for title, lines in summary.lists.items():
        yield [_text(title, "bold"), _bullets(lines)]


def _text(content: str, style: str = "") -> Text:
    """Return text that is never read as markup, and is spelled out where the output's encoding lacks a character."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return Text(content.encode(encoding, "backslashreplace").decode(encoding), style, overflow="fold")


def _print_trimmed(console: Console, part: RenderableType) -> None:
    for line in console.render_lines(part, pad=False):
        width = Segment.get_line_length(line)
        plain = "".join(segment.text for segment in line)
        trimmed = Segment.adjust_line_length(line, width - (len(plain) - len(plain.rstrip(" "))))
        console.print(Segments([*trimmed, Segment.line()]), end="")


def _rejection(rejection: Rejection) -> str:
    return "\n".join(filter(None, (problem_of(rejection), remedy_of(rejection))))


def _bullets(lines: Iterable[str]) -> Table:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(width=3, no_wrap=True)
    for line in lines:
        grid.add_row("  -", _text(line))
    return grid


def _comparison(rows: list[list[str]]) -> Table:
    table = Table(box=_RULE_UNDER_TITLES, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for title in rows[0]:
        table.add_column(_text(title.replace(" ", "\n")), no_wrap=not title, overflow="fold")
    for label, *cells in rows[1:]:
        if label == "Setting":
            cells = [cell.replace(", ", "\n").replace("costs ", "costs\n") for cell in cells]
        table.add_row(_text(label), *map(_text, cells), style=_ROW_STYLES.get(label))
    return table


def _bars(ms_per_batch: Mapping[str, float]) -> Table:
    longest = max(ms_per_batch.values())
    grid = Table.grid(padding=(0, 2))
    grid.add_column()
    grid.add_column(justify="right")
    for stage, ms in ms_per_batch.items():
        grid.add_row(_text(f"  {stage}"), format_ms(ms), _text("#" * round(_BAR_WIDTH * ms / longest), "cyan"))
    return grid
