"""The environment that makes a command load the hook."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.profile.model import Profile

PROFILE_VARIABLE = "AUTOTUNE_PROFILE"
# The pid of the command itself, as opposed to a process that it starts.
COMMAND_VARIABLE = "AUTOTUNE_COMMAND"
# It holds only sitecustomize.py: our own packages must not shadow those of another interpreter.
SITE_FOLDER = Path(__file__).parent / "hook" / "site"


def hooked_environment(environment: Mapping[str, str], profile: Profile | None = None) -> dict[str, str]:
    """With a profile the hook applies it; without, it searches."""
    folders = [str(SITE_FOLDER), environment.get("PYTHONPATH")]
    hooked = {**environment, "PYTHONPATH": os.pathsep.join(filter(None, folders))}
    hooked.pop(PROFILE_VARIABLE, None)
    if profile is not None:
        sections = {name: getattr(profile, name) for name in ("loader", "pipeline", "options", "workload")}
        hooked[PROFILE_VARIABLE] = json.dumps(sections, default=str, skipkeys=True)
        hooked[COMMAND_VARIABLE] = str(os.getpid())
    return hooked


def find_program(name: str) -> str:
    if program := shutil.which(name):
        return program
    remedy = f"Start it with Python: python {name}" if name.endswith(".py") else "Check its spelling and your PATH."
    raise AutotuneError(f"Cannot run {name!r}: no such program. {remedy}")
