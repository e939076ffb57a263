"""What earlier runs found: one small file for each loader of a job on a kind of machine."""

import contextlib
import json
import math
import os
import platform
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.files import write_atomically
from autotune.loading.seeding import mixed
from autotune.profile.model import Profile
from autotune.tuning.controller import Remembered
from autotune.tuning.settings import Settings

_FORMAT = 1
# A file that is missing or damaged is no error: the job just tunes afresh.
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, RecursionError, AutotuneError)


def file_for(state_folder: str, *identity: object) -> Path:
    """Return the file of the loader with this identity, on this kind of machine."""
    # Not the host's name, which containers and clusters change from run to run.
    machine = platform.system(), platform.machine(), os.cpu_count()
    return Path(state_folder, "runs", f"{mixed(machine, identity):016x}.json")


def recall(file: Path, own: Settings) -> Remembered | None:
    """Return what the last run kept, or None if that is unknown."""
    with contextlib.suppress(*_UNREADABLE):
        stored = json.loads(file.read_bytes())
        if stored["format"] == _FORMAT and 0 < stored["seconds_a_batch"] < math.inf:
            checked = Profile(pipeline=stored["pipeline"])
            return Remembered(own.overlaid({}, checked.pipeline), stored["seconds_a_batch"])
    return None


def has_deadlocked(file: Path) -> bool:
    """Return whether a forked worker deadlocked in an earlier run."""
    with contextlib.suppress(*_UNREADABLE):
        return json.loads(file.read_bytes())["fork_deadlocks"] is True
    return False


def remember(file: Path, found: Remembered, *, has_deadlocked: bool = False) -> None:
    """Store what this run keeps, if the file can be written. Of jobs that write at once, the last wins."""
    content = {
        "format": _FORMAT,
        "pipeline": None if found.settings.stock else found.settings.section(),
        "seconds_a_batch": found.period,
        "fork_deadlocks": has_deadlocked,
    }
    with contextlib.suppress(AutotuneError):
        write_atomically(file, json.dumps(content).encode())
