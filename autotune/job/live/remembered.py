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


def file_for(state_folder: str, *identity: object) -> Path:
    # Not the host's name, which containers and clusters change from run to run.
    machine = platform.system(), platform.machine(), os.cpu_count()
    return Path(state_folder, "runs", f"{mixed(machine, identity):016x}.json")


def recall(file: Path, own: Settings) -> Remembered | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError, AutotuneError):
        stored = json.loads(file.read_bytes())
        if stored["format"] == _FORMAT and 0 < stored["seconds_a_batch"] < math.inf:
            checked = Profile(pipeline=stored["pipeline"])
            return Remembered(own.overlaid({}, checked.pipeline), stored["seconds_a_batch"])
    return None


def has_deadlocked(file: Path) -> bool:
    """Whether a forked worker did in an earlier run."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        return json.loads(file.read_bytes())["fork_deadlocks"] is True
    return False


def remember(file: Path, found: Remembered, *, has_deadlocked: bool = False) -> None:
    """Of jobs that write at once, the last wins."""
    pipeline = None if found.settings.stock else found.settings.section()
    with contextlib.suppress(AutotuneError):
        content = {
            "format": _FORMAT,
            "pipeline": pipeline,
            "seconds_a_batch": found.period,
            "fork_deadlocks": has_deadlocked,
        }
        write_atomically(file, json.dumps(content).encode())
