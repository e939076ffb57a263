"""The environment that makes a command load the hook."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autotune.errors import AutotuneError
from autotune.loading.native_threads import THREADPOOLCTL_VARIABLE, threadpoolctl_file

PROFILE_VARIABLE = "AUTOTUNE_PROFILE"
LIVE_VARIABLE = "AUTOTUNE_LIVE"
# The pid of the command itself, as opposed to a process that it starts.
COMMAND_VARIABLE = "AUTOTUNE_COMMAND"
# It holds only sitecustomize.py: our own packages must not shadow those of another interpreter.
SITE_FOLDER = Path(__file__).parent / "hook" / "site"


def hooked_environment(environment: Mapping[str, str], **orders: Mapping[str, Any]) -> dict[str, str]:
    """Return `environment` with the hook in it. `orders` are by variable; without any, the hook searches."""
    folders = [str(SITE_FOLDER), environment.get("PYTHONPATH")]
    hooked = {name: value for name, value in environment.items() if name not in (PROFILE_VARIABLE, LIVE_VARIABLE)}
    hooked["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    hooked[THREADPOOLCTL_VARIABLE] = threadpoolctl_file()
    for variable, content in orders.items():
        hooked[variable] = json.dumps(content, default=str, skipkeys=True)
        hooked[COMMAND_VARIABLE] = str(os.getpid())
    return hooked


def find_program(name: str) -> str:
    """Return the file that a shell would run for `name`."""
    if program := shutil.which(name):
        return program
    remedy = "Check its spelling and your PATH."
    if name.endswith(".py"):
        remedy = f"Start it with Python: python {name}"
    raise AutotuneError(f"Cannot run {name!r}: no such program. {remedy}")
