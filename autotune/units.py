"""Sizes and durations as people write them. A GB is 10^9 bytes."""

import re

from autotune.errors import AutotuneError

MB = 10**6
GB = 10**9

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*([kmgt])(i?)b?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Return the bytes in a size such as `1.5GB` or `512MiB`."""
    match = _SIZE.fullmatch(text.strip())
    if not match or float(match[1]) == 0:
        raise AutotuneError(f"{text!r} is not a size. Write a positive number and a unit, such as 1.5GB or 512MiB.")
    base = 1024 if match[3] else 1000
    return int(float(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1))


def whole_number(text: str) -> int | None:
    """Return the number that `text` is, or None for anything else, such as `max`, -1 or nothing."""
    if not text.strip().isdecimal():
        return None
    return int(text)


def format_size(size_bytes: float) -> str:
    if size_bytes >= GB:
        return f"{size_bytes / GB:.1f} GB"
    if size_bytes >= MB:
        return f"{size_bytes / MB:.0f} MB"
    return f"{size_bytes / 1000:.0f} kB"


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"


def count_of(number: int, noun: str) -> str:
    """Return words such as `1 worker`, `2 workers` or `3 batches`."""
    if number == 1:
        return f"1 {noun}"
    if noun.endswith(("ch", "s")):
        return f"{number} {noun}es"
    return f"{number} {noun}s"


def format_period(seconds: float) -> str:
    if seconds < 0.1:
        return f"{seconds * 1000:.1f} ms"
    return format_duration(seconds)
