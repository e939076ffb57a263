"""Telling whether a file has changed, without reading it."""

import os
import stat
import sys
import time
from typing import Any

# A file system's clock ticks, and two writes within a tick leave the same time: a jiffy, or up to two whole seconds.
TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.02

# Device, inode, size, and the times of the last write and of the last change of any kind.
Stamp = tuple[int, int, int, int, int]

_stat = os.stat  # before anything stands in for it


def stamp_of(file: Any) -> Stamp | None:
    """Return the stamp of a file or a folder, or None if there is neither."""
    try:
        status = _stat(file)
    except (OSError, ValueError):
        return None
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_settled(stamp: Stamp) -> bool:
    """Whether any later write would change it."""
    changed, now = max(stamp[3:]) if sys.platform == "win32" else stamp[4], time.time_ns()
    return abs(now - changed) > 1e9 * (TICK_SECONDS if changed % 10**7 else _COARSE_TICK_SECONDS)
