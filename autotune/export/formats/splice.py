"""Replacing stretches of text, and the layout that all three formats share."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.errors import AutotuneError
from autotune.export.keypath import KeyPath, show_path

Changes = Mapping[KeyPath, Any]
SWITCH_WORDS = (("false", "true"), ("no", "yes"), ("off", "on"))

_LINE_BREAK = re.compile(r"\r\n?|\n")
_REST_OF_LINE = re.compile(r"[ \t]*(,?)[ \t]*(?:#[^\r\n]*)?(?=[\r\n])")


@dataclass(frozen=True)
class Splice:
    """New text for one stretch of the old."""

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
    """Return `text` with the splices made. Insertions at one position appear in the order given."""
    parts, position = [], 0
    for splice in sorted(splices, key=lambda splice: (splice.start, splice.end)):
        parts += [text[position : splice.start], splice.text]
        position = splice.end
    return "".join(parts) + text[position:]


def newline_of(text: str) -> str:
    if first := _LINE_BREAK.search(text):
        return first[0]
    return "\n"


def line_start(text: str, position: int) -> int:
    after_feed = text.rfind("\n", 0, position) + 1
    return max(after_feed, text.rfind("\r", after_feed, position) + 1)


def line_end(text: str, position: int) -> int:
    if found := _LINE_BREAK.search(text, position):
        return found.start()
    return len(text)


def indent_before(text: str, position: int) -> str | None:
    """Return the indentation, or None unless `position` is the first thing on its line."""
    before = text[line_start(text, position) : position]
    if before.strip(" \t"):
        return None
    return before


def lines_after(text: str, position: int, lines: Iterable[str]) -> Splice:
    """Add lines below the one at `position`, which keeps its comment. A missing final newline stays missing."""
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
        if rest[1]:  # the last entry has its comma
            return [lines_after(text, last.end, lines)]
        return [Splice(last.end, last.end, ","), lines_after(text, last.end, lines)]
    gap = " "
    if indent is not None:
        gap = newline_of(text) + indent
    elif _is_compact(text, entries):
        gap = ""
    return [Splice(last.end, last.end, "".join(f",{gap}{pair}" for pair in pairs))]


def _is_compact(text: str, entries: Sequence[Entry]) -> bool:
    last = entries[-1]
    if len(entries) > 1:
        return text[last.start - 1] == ","
    return last.value_start - last.key_end == 1


def switch_like(old: str, is_on: bool, vocabulary: Iterable[tuple[str, str]] = SWITCH_WORDS) -> str | None:
    """Return the word for `is_on` in the manner of `old`, as `YES` for `NO`, or None if `old` is no such word."""
    words = next((words for words in vocabulary if old.lower() in words), None)
    if words is None:
        return None
    if old.isupper():
        return words[is_on].upper()
    if old.istitle():
        return words[is_on].title()
    return words[is_on]


def nest(tree: dict[Any, Any], path: KeyPath, value: Any) -> None:
    for step in path[:-1]:
        tree = tree.setdefault(step, {})
    tree[path[-1]] = value


def given_twice(path: KeyPath) -> AutotuneError:
    return AutotuneError(f"`{show_path(path)}` is given twice, so it is unclear which to edit. Remove one.")
