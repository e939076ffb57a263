"""Tables of figures, in Markdown."""

from collections.abc import Iterable, Sequence

Row = Sequence[str]
Table = tuple[str, Row, Iterable[Row]]  # title, header, rows


def markdown(tables: Iterable[Table]) -> str:
    return "\n".join(filter(None, (_table(*table) for table in tables)))


def _table(title: str, header: Row, rows: Iterable[Row]) -> str:
    """Without the rows and columns that hold nothing."""
    filled = [row for row in rows if any(row[1:])]
    if not filled:
        return ""
    used = [index for index in range(len(header)) if any(row[index] for row in filled)]
    lines = ["| " + " | ".join(row[index] for index in used) + " |" for row in (header, ["---"] * len(header), *filled)]
    return "\n".join([f"### {title}", "", *lines, ""])
