"""Reading the sections of a profile that nothing validates. What cannot be understood is unknown."""

import unicodedata
from collections.abc import Mapping
from typing import Any

# Beyond any real figure, and small enough that no ratio or axis overflows.
_LARGEST = 1e12
# Controls, bidirectional overrides, lone surrogates, unassigned code points and line separators.
_INVISIBLE = ("Cc", "Cf", "Cs", "Cn", "Zl", "Zp")


def visible(raw: str) -> str:
    """Spell out each character that a terminal or a browser would obey instead of showing."""
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in _INVISIBLE else char for char in raw)


def text(value: Any) -> str:
    """Return one safe line, or "" for what is not text."""
    if value is None or isinstance(value, bool | Mapping | list | tuple | set | bytes):
        return ""
    if isinstance(value, int) and abs(value) > _LARGEST:  # Python refuses to print the longest ones
        return ""
    return visible(" ".join(str(value).split()))


def texts(value: Any) -> tuple[str, ...]:
    """Return the safe lines of a list."""
    lines = []
    for item in _items(value):
        lines.append(text(item))
        # In YAML, an unquoted `- Tip: do this` is a mapping.
        lines += [": ".join(filter(None, map(text, pair))) for pair in mapping(item).items()]
    return tuple(filter(None, lines))


def number(value: Any) -> float | None:
    """Return a figure of 0 or more, or None."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= _LARGEST:
        return None
    return float(value)


def positive(value: Any) -> float | None:
    """Return a figure that is safe to divide by, or None."""
    figure = number(value)
    if figure is None or figure < 1 / _LARGEST:
        return None
    return figure


def mapping(value: Any) -> Mapping[Any, Any]:
    """Return a section, which is empty if `value` is none."""
    return value if isinstance(value, Mapping) else {}


def rows(value: Any, text_key: str) -> list[Mapping[Any, Any]]:
    """Return the rows of a table. A bare line of text becomes a row that holds it under `text_key`."""
    return [mapping(item) or {text_key: item} for item in _items(value) if item]


def _items(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [value]
