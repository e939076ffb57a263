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
    """One safe line, or "" for what is not text."""
    if value is None or isinstance(value, bool | Mapping | list | tuple | set | bytes):
        return ""
    if isinstance(value, int) and abs(value) > _LARGEST:  # Python refuses to print the longest ones
        return ""
    return visible(" ".join(str(value).split()))


def texts(value: Any) -> tuple[str, ...]:
    lines = []
    for item in _items(value):
        # In YAML, an unquoted `- Tip: do this` is a mapping.
        pairs = item.items() if isinstance(item, Mapping) else [(None, item)]
        lines += [": ".join(filter(None, map(text, pair))) for pair in pairs]
    return tuple(filter(None, lines))


def number(value: Any) -> float | None:
    """A figure of 0 or more."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return float(value) if is_number and 0 <= value <= _LARGEST else None


def positive(value: Any) -> float | None:
    figure = number(value)
    return figure if figure is not None and figure >= 1 / _LARGEST else None


def mapping(value: Any) -> Mapping[Any, Any]:
    return value if isinstance(value, Mapping) else {}


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def rows(value: Any, text_key: str) -> list[Mapping[Any, Any]]:
    """The rows of a table; a bare line of text becomes a row that holds it under `text_key`."""
    return [item if isinstance(item, Mapping) else {text_key: item} for item in _items(value) if item]
