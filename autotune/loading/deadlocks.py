"""Seeing from outside that a forked worker waits for a lock or a pool whose thread stayed behind in the trainer."""

import os
import platform
import sys
from pathlib import Path

_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(platform.machine())


def sleeping_for_good(pid: int) -> list[str] | None:
    """Return what its threads wait for, if only another of them could wake them. One, which takes orders, may poll."""
    if sys.platform != "linux":
        return None
    try:
        threads = [Path(f"/proc/{pid}/task", one) for one in sorted(os.listdir(f"/proc/{pid}/task"), key=int)]
        calls = {thread: (thread / "syscall").read_text().split() for thread in threads}
        stuck = [thread for thread, call in calls.items() if call[0] == _FUTEX and call[4] == "0x0"]  # no timeout
        if len(stuck) < len(threads) - 1 or Path(f"/proc/{pid}/task/{pid}") not in stuck:
            return None
        statuses = {thread: (thread / "status").read_text() for thread in threads}
        if not all("State:\tS" in status for status in statuses.values()):  # stopped, or in line for a core
            return None
        return [statuses[thread].partition("voluntary_ctxt")[2] for thread in stuck]  # how often it has gone to sleep
    except OSError:
        return None
