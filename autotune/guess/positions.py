"""Seeing that a batch reads on in a file where the last one stopped, as each worker would from its own position."""

import io
from typing import Any

from autotune.guess.state.aliases import mutable_parts


def positions_in(holders: dict[str, Any]) -> set[tuple[str, int, object]]:
    """Return the path, identity and position of each file that they hold and read."""
    files = ((path, one) for path, value in holders.items() for one in mutable_parts(value))
    return {(path, id(one), _position(one)) for path, one in files if issubclass(type(one), io.IOBase)}


def _position(file: Any) -> object:
    try:
        return file.readable() and file.tell()
    except Exception:  # it is closed, or is being iterated over
        return None
