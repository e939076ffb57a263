"""Replacing stretches of text, and the layout that all three formats share."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.errors import AutotuneError
from autotune.export.keypath import KeyPath, show_path

Changes = Mapping[KeyPath, Any]

_LINE_BREAK = re.compile(r"\r\n?|\n")
_REST_OF_LINE = re.compile(r"[ \t]*(,?)[ \t]*(?:#[^\r\n]*)?(?=[\r\n])")


@dataclass(frozen=True)
class Splice:
    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Entry:
    """Where one `key: value` pair lies in the text."""

    key: str
    start: int
    key_end: int
    value_start: int
    end: int


def spliced(text: str, splices: Iterable[Splice]) -> str:
    """Insertions at one position appear in the order given."""
    parts, position = [], 0
    for splice in sorted(splices, key=lambda splice: (splice.start, splice.end)):
        parts += [text[position : splice.start], splice.text]
        position = splice.end
    return "".join(parts) + text[position:]


def newline_of(text: str) -> str:
    first = _LINE_BREAK.search(text)
    return first[0] if first else "\n"


def line_start(text: str, position: int) -> int:
    after_feed = text.rfind("\n", 0, position) + 1
    return max(after_feed, text.rfind("\r", after_feed, position) + 1)


def line_end(text: str, position: int) -> int:
    found = _LINE_BREAK.search(text, position)
    return found.start() if found else len(text)


def indent_before(text: str, position: int) -> str | None:
    """None unless `position` is the first thing on its line."""
    start = line_start(text, position)
    return None if text[start:position].strip(" \t") else text[start:position]


def lines_after(text: str, position: int, lines: Iterable[str]) -> Splice:
    """New lines below the one at `position`, which keeps its comment. A missing final newline stays missing."""
    end = line_end(text, position)
    newline = newline_of(text[end : end + 2] or text)
    return Splice(end, end, "".join(newline + line for line in lines))


def add_in_braces(text: str, opening: int, entries: Sequence[Entry], pairs: Sequence[str]) -> list[Splice]:
    """Append to `{a: 1}`, on one line or several as its entries are."""
    if not entries:
        return [Splice(opening + 1, opening + 1, ", ".join(pairs))]
    last = entries[-1]
    indent, rest = indent_before(text, last.start), _REST_OF_LINE.match(text, last.end)
    if indent is not None and rest:
        lines = [f"{indent}{pair}," for pair in pairs[:-1]] + [indent + pairs[-1] + rest[1]]
        return [Splice(last.end, last.end, "" if rest[1] else ","), lines_after(text, last.end, lines)]
    if indent is not None:
        gap = newline_of(text) + indent
    else:
        is_compact = text[last.start - 1] == "," if len(entries) > 1 else last.value_start - last.key_end == 1
        gap = "" if is_compact else " "
    return [Splice(last.end, last.end, "".join(f",{gap}{pair}" for pair in pairs))]


def nest(tree: dict[Any, Any], path: KeyPath, value: Any) -> None:
    for step in path[:-1]:
        tree = tree.setdefault(step, {})
    tree[path[-1]] = value


def given_twice(path: KeyPath) -> AutotuneError:
    return AutotuneError(f"`{show_path(path)}` is given twice, so it is unclear which to edit. Remove one.")
