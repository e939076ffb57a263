"""The report as one web page that loads nothing."""

from collections.abc import Iterable, Iterator
from html import escape

from autotune.errors import AutotuneError
from autotune.profile import unvalidated
from autotune.profile.evidence import Rejection
from autotune.profile.model import Profile
from autotune.report.summary import FAULTS_TITLE, Summary, problem_of, remedy_of, summarise

_HEAD = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 54rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: break-word; }
h1 { font-size: 1.35rem; line-height: 1.35; }
h2 { font-size: 1.05rem; margin: 2rem 0 .5rem; }
h1, .faults { padding: .8rem 1rem; border-left: 5px solid #777; background: #f4f4f4; }
h1.gain { border-color: #009e73; background: #ebf8f3; }
h1.fault, .faults { border-color: #c62828; background: #fdf0ef; }
.faults h2 { margin-top: 0; }
.wide { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: .35rem .7rem; border-bottom: 1px solid #ddd; }
th[scope=row] { white-space: nowrap; }
svg { width: 100%; min-width: 34rem; height: auto; }
li { margin: .3rem 0; }
pre { background: #f4f4f4; padding: .6rem 1rem; white-space: pre-wrap; }
</style>"""


def render_page(profile: Profile, path: str) -> str:
    try:
        from autotune.report.charts import draw_charts
    except ImportError as error:
        raise AutotuneError(
            f'The page needs matplotlib ({error}). Install it: pip install "autotune-dataloader[html]"'
        ) from None
    summary = summarise(profile, path)
    charts = draw_charts(summary, unvalidated.mapping(profile.evidence).get("trials"))
    title = _tag("title", f"autotune: {unvalidated.visible(path)}")
    return "\n".join([_HEAD, title, "</head>", "<body>", *_body(summary, charts), "</body>", "</html>", ""])


def _body(summary: Summary, charts: dict[str, str]) -> Iterator[str]:
    if summary.faults:
        yield f'<section class="faults">{_tag("h2", FAULTS_TITLE)}{_rejections(summary.faults)}</section>'
    yield _tag("h1", summary.headline.sentence, f' class="{summary.headline.tone}"')
    yield from (_tag("p", line) for line in summary.about)
    if summary.table:
        yield _table(summary.table)
    yield from (_tag("p", line) for line in summary.remarks)
    for title, svg in charts.items():
        yield f'{_tag("h2", title)}<div class="wide" role="img" aria-label="{escape(title)}">{svg}</div>'
    if summary.rejections:
        yield _tag("h2", "Rejected") + _rejections(summary.rejections)
    for title, lines in summary.lists.items():
        yield f"{_tag('h2', title)}<ul>{''.join(_tag('li', line) for line in lines)}</ul>"
    yield _tag("h2", summary.next_title)
    for purpose, line in summary.next_steps:
        yield _tag("p", purpose) + _tag("pre", line)
    yield _tag("h2", "Record") + _tag("pre", "\n".join(summary.records))


def _tag(name: str, content: str, attributes: str = "") -> str:
    return f"<{name}{attributes}>{escape(content)}</{name}>"


def _rejections(rejections: Iterable[Rejection]) -> str:
    items = (f"<li>{escape(problem_of(each))}<br>{_tag('em', remedy_of(each))}</li>" for each in rejections)
    return f"<ul>{''.join(items)}</ul>"


def _table(table: list[list[str]]) -> str:
    rows = ["".join(_tag("th", title, ' scope="col"') for title in table[0])]
    for label, *cells in table[1:]:
        rows.append(_tag("th", label, ' scope="row"') + "".join(_tag("td", cell) for cell in cells))
    return '<div class="wide"><table>' + "".join(f"<tr>{row}</tr>" for row in rows) + "</table></div>"
