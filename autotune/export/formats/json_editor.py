"""Editing JSON in place."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from autotune.errors import AutotuneError
from autotune.export.formats.splice import (
    Changes,
    Entry,
    Splice,
    add_in_braces,
    given_twice,
    indent_before,
    nest,
    newline_of,
    spliced,
)
from autotune.export.keypath import KeyPath

_PUNCTUATION = re.compile(r"[\s,:]+")
_DECODER = json.JSONDecoder()


def read(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise AutotuneError(
            f"invalid JSON on line {error.lineno}: {error.msg}. Correct it; JSON takes no comments or trailing commas."
        ) from None
    except ValueError:
        raise AutotuneError("it holds a number too long to read. Put it in quotes.") from None


def edit(text: str, changes: Changes) -> str:
    entries_at = functools.cache(lambda opening: list(_entries(text, opening)))
    splices: list[Splice] = []
    additions: dict[int, dict[str, Any]] = {}
    named_ends: set[int] = set()
    for path, value in changes.items():
        start, end = _skip(text, 0), len(text)
        rest: KeyPath = path
        while rest and (found := [entry for entry in entries_at(start) if entry.key == str(rest[0])]):
            rest = rest[1:]
            if len(found) > 1:
                raise given_twice(path[: len(path) - len(rest)])
            start, end = found[0].value_start, found[0].end
        if rest:
            nest(additions.setdefault(start, {}), rest, value)
            continue
        named_ends.add(end)
        if json.dumps(json.loads(text[start:end])) != json.dumps(value):
            splices.append(Splice(start, end, json.dumps(value)))
    for start, tree in additions.items():
        if text.startswith("null", start):
            splices.append(Splice(start, start + len("null"), json.dumps(tree, ensure_ascii=False)))
            continue
        # New keys go next to the loader keys that are already there, if any.
        entries = entries_at(start)
        stop = max((index + 1 for index, entry in enumerate(entries) if entry.end in named_ends), default=None)
        splices += add_in_braces(text, start, entries[:stop], _pairs(text, entries[:stop], tree))
    return spliced(text, splices)


def _skip(text: str, position: int) -> int:
    if found := _PUNCTUATION.match(text, position):
        return found.end()
    return position


def _entries(text: str, opening: int) -> Iterator[Entry]:
    """Yield the members of an object, or the items of an array under their indices."""
    if text[opening] not in "{[":
        return
    position, index = _skip(text, opening + 1), 0
    while text[position] not in "}]":
        key, key_end = str(index), position
        if text[opening] == "{":
            key, key_end = _DECODER.raw_decode(text, position)
        value_start = _skip(text, key_end)
        end = _DECODER.raw_decode(text, value_start)[1]
        yield Entry(key, position, key_end, value_start, end)
        position, index = _skip(text, end), index + 1


def _pairs(text: str, siblings: list[Entry], tree: dict[str, Any]) -> list[str]:
    colon, indent = ": ", None
    if siblings:
        last = siblings[-1]
        colon = re.sub(r"\s+", " ", text[last.key_end : last.value_start])
        indent = indent_before(text, last.start)
    step = None
    if indent and (first_indent := re.search(r'[\r\n]([ \t]+)"', text)):
        step = first_indent[1]
    comma = "," if step or colon == ":" else ", "

    def spell(value: Any) -> str:
        block = json.dumps(value, ensure_ascii=False, indent=step, separators=(comma, colon))
        return block.replace("\n", newline_of(text) + (indent or ""))

    return [spell(key) + colon + spell(value) for key, value in tree.items()]
