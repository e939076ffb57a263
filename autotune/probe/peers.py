"""The processes that were started together with this one, such as a launcher's other ranks. Only Linux shows them."""

import contextlib
import functools
import os
import sys
from pathlib import Path

# A launcher may start each rank through a script, which starts another.
_MOST_GENERATIONS = 3


def peers() -> list[int]:
    """Return this process, and those that run the same program at the same depth below its launcher."""
    return _peers_of(os.getpid())  # a rank may be a fork of its launcher


@functools.cache
def _peers_of(own: int) -> list[int]:
    ancestor = own
    with contextlib.suppress(OSError):
        for depth in range(1, _MOST_GENERATIONS + 1):
            ancestor = _parent(ancestor)
            found = [pid for pid in _descendants(ancestor, depth) if _program(pid) == _program(own)]
            if len(found) > 1:
                return found
    return [own]


def ranks_on_these_cores(ranks: int) -> int:
    """Return how many of so many ranks may run on this one's cores. A rank that is not seen bound elsewhere may."""
    if ranks == 1 or sys.platform != "linux" or len(found := peers()) < ranks:
        return ranks
    own, elsewhere = os.sched_getaffinity(0), 0
    for pid in found:
        with contextlib.suppress(OSError):
            elsewhere += own.isdisjoint(os.sched_getaffinity(pid))
    return max(1, ranks - elsewhere)


def launcher_cpu_seconds() -> float:
    """Return what this process's parent has used. A launcher does little but start up, however many jobs it runs."""
    try:
        user, system = _status(os.getppid())[11:13]
    except OSError:
        return 0
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _parent(pid: int) -> int:
    return int(_status(pid)[1])


def _status(pid: int) -> list[bytes]:
    """Return the fields of its `stat` that follow its name."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _descendants(pid: int, depth: int) -> list[int]:
    if not depth:
        return [pid]
    found: list[int] = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):  # that thread has just ended
            for child in listing.read_text().split():
                found += _descendants(int(child), depth - 1)
    return found


def _program(pid: int) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/exe")
    except OSError:
        return None
