"""Editing TOML in place.

A library parses it. The splicing is ours, since a round trip through tomlkit can move tables and mix line ends.
"""

import json
import re
import sys
from dataclasses import dataclass, field
from typing import Any

from autotune.errors import AutotuneError
from autotune.export.formats.splice import (
    Changes,
    Entry,
    Splice,
    add_in_braces,
    indent_before,
    line_end,
    line_start,
    lines_after,
    newline_of,
    spliced,
)
from autotune.export.keypath import MISSING, KeyPath, is_same

_STRING = r""""{3}(?:\\.|[^\\])*?"{3,5}|'{3}.*?'{3,5}|"(?:\\.|[^"\\])*"|'[^']*\'"""
_NAME = r"""[\w-]+|"(?:\\.|[^"\\])*"|'[^']*'"""
_KEY = re.compile(rf"(?:{_NAME})(?:[ \t]*\.[ \t]*(?:{_NAME}))*")
_SCALAR = re.compile(rf"{_STRING}|[^\s,\]}}#]+(?: \d[^\s,\]}}#]*)?", re.DOTALL)  # a date may hold a space
_FILLER = re.compile(r"(?:[\s,]|#[^\n]*)*")
_EQUALS = re.compile(r"[ \t]*=[ \t]*")
_BRACKETS = re.compile(r"[ \t]*(?:\[\[?|\]\]?)[ \t]*")


def read(text: str) -> Any:
    try:
        if sys.version_info >= (3, 11):
            import tomllib

            return tomllib.loads(text)
        else:  # noqa: RET505 (type checkers need the branch)
            import tomlkit

            return tomlkit.parse(text).unwrap()
    except RecursionError:
        raise
    except Exception as error:  # tomlkit's errors share no base with tomllib's
        raise AutotuneError(f"invalid TOML: {error}. Correct it.") from None


def edit(text: str, changes: Changes) -> str:
    """Return `text` with the changes made. TOML has no null: a key whose new value is MISSING is removed."""
    for path in [path for path, value in changes.items() if value is MISSING]:
        text = _without(text, path)
    layout = _Layout(text)
    splices: list[Splice] = []
    additions: dict[KeyPath, dict[KeyPath, Any]] = {}
    for path, value in changes.items():
        if entry := layout.entries.get(path):
            old = text[entry.value_start : entry.end]
            if not is_same(read(f"value = {old}")["value"], value):
                splices.append(Splice(entry.value_start, entry.end, _spell(value, old)))
        elif value is not MISSING:
            table = next(path[:length] for length in reversed(range(len(path))) if path[:length] in layout.tables)
            additions.setdefault(table, {})[path[len(table) :]] = value
    new_tables: list[Splice] = []
    for table, values in additions.items():
        keys, tables = _additions(layout, table, values, changes)
        splices += keys
        new_tables += tables
    return spliced(text, splices + new_tables)


@dataclass(frozen=True)
class _Table:
    """Where one table and its own keys lie in the text."""

    start: int  # of its header or opening brace
    is_inline: bool = False
    entries: dict[KeyPath, Entry] = field(default_factory=dict)


class _Layout:
    """Where the tables and values of a text that is known to be valid lie."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tables: dict[KeyPath, _Table] = {(): _Table(0)}
        self.entries: dict[KeyPath, Entry] = {}
        self._array_lengths: dict[KeyPath, int] = {}
        self._position = 0
        table: KeyPath = ()
        while next_character := self._peek():
            if next_character == "[":
                table = self._header()
            else:
                self._pair(table)

    def _take(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self.text, self._position)
        if not found:
            line = self.text.count("\n", 0, self._position) + 1
            raise AutotuneError(f"line {line} is TOML that autotune cannot edit. Paste what --for prints instead.")
        self._position = found.end()
        return found[0]

    def _peek(self) -> str:
        self._take(_FILLER)
        return self.text[self._position : self._position + 1]

    def _key(self) -> KeyPath:
        names = re.findall(_NAME, self._take(_KEY))
        return tuple(read(f"name = {name}")["name"] if name[0] in "\"'" else name for name in names)

    def _header(self) -> KeyPath:
        start, is_array = self._position, "[[" in self._take(_BRACKETS)
        path: KeyPath = ()
        for name in self._key():
            if path in self._array_lengths:  # the name is below the array's latest table
                path += (self._array_lengths[path] - 1,)
            path += (name,)
        if is_array:
            self._array_lengths[path] = self._array_lengths.get(path, 0) + 1
            path += (self._array_lengths[path] - 1,)
        self._take(_BRACKETS)
        self.tables[path] = _Table(start)
        return path

    def _pair(self, table: KeyPath) -> None:
        start, path, key_end = self._position, table + self._key(), self._position
        self._take(_EQUALS)
        value_start = self._position
        self._value(path)
        entry = Entry(str(path[-1]), start, key_end, value_start, self._position)
        self.entries[path] = self.tables[table].entries[path] = entry

    def _value(self, path: KeyPath) -> None:
        opening = self._peek()
        if opening not in "[{":
            self._take(_SCALAR)
            return
        if opening == "{":
            self.tables[path] = _Table(self._position, is_inline=True)
        self._position += 1
        index = 0
        while self._peek() not in "]}":
            if opening == "{":
                self._pair(path)
            else:
                start, item = self._position, (*path, index)
                self._value(item)
                self.entries[item] = Entry(str(index), start, start, start, self._position)
                index += 1
        self._position += 1


def _additions(
    layout: _Layout, path: KeyPath, values: dict[KeyPath, Any], changes: Changes
) -> tuple[list[Splice], list[Splice]]:
    """Return the splices for new keys of this table, and those for new tables below it."""
    text, table = layout.text, layout.tables[path]
    entries = list(table.entries.values())
    beside = next((entry for key, entry in reversed(table.entries.items()) if key in changes), None)
    # New keys imitate an old one, and follow it.
    equals, model_start, model_end, table_end = " = ", table.start, table.start, table.start
    if entries:
        model = beside or entries[-1]
        equals = re.sub(r"[ \t]+", " ", text[model.key_end : model.value_start])
        model_start, model_end, table_end = model.start, model.end, entries[-1].end

    def pair(key: KeyPath, value: Any) -> str:
        return _spell_key(key) + equals + _spell(value, "")

    if table.is_inline:
        return add_in_braces(text, table.start, entries, [pair(*item) for item in values.items()]), []
    indent = indent_before(text, model_start) or ""
    lines: list[str] = []
    sections: dict[KeyPath, list[str]] = {}
    for key, value in values.items():
        # A table that dotted keys began cannot be given a header as well.
        if len(key) == 1 or any(other[len(path)] == key[0] for other in table.entries):
            lines.append(indent + pair(key, value))
        else:
            sections.setdefault(key[:-1], []).append(indent + pair(key[-1:], value))
    header_indent = indent_before(text, table.start) or ""
    blocks = [
        line for key, body in sections.items() for line in ("", f"{header_indent}[{_spell_key(path + key)}]", *body)
    ]
    if not entries and not path:
        at_the_top = Splice(0, 0, "".join(line + newline_of(text) for line in lines))
        return [at_the_top], [lines_after(text, len(text.rstrip()), blocks)]
    return [lines_after(text, model_end, lines)], [lines_after(text, table_end, blocks)]


def _without(text: str, path: KeyPath) -> str:
    layout = _Layout(text)
    table = next((table for table in layout.tables.values() if path in table.entries), None)
    if table is None:
        return text
    start, end = table.entries[path].start, table.entries[path].end
    if table.is_inline:
        if comma := re.match(r"[ \t]*,[ \t]*", text[end:]):
            return text[:start] + text[end + comma.end() :]
        return text[:start].rstrip(" \t").removesuffix(",") + text[end:]
    stop = line_end(text, end)
    if comment := text[end:stop].lstrip():
        return text[:start] + comment + text[stop:]
    return text[: line_start(text, start)] + text[stop:].removeprefix("\r").removeprefix("\n")


def _spell_key(path: KeyPath) -> str:
    names = [step for step in path if isinstance(step, str)]
    return ".".join(name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _spell(name, "") for name in names)


def _spell(value: Any, old: str) -> str:
    if isinstance(value, str) and old.startswith("'") and value.isalnum():
        return f"'{value}'"
    return json.dumps(value, ensure_ascii=False)
