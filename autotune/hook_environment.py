"""The environment that makes a command load the hook."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autotune.errors import AutotuneError

PROFILE_VARIABLE = "AUTOTUNE_PROFILE"
LIVE_VARIABLE = "AUTOTUNE_LIVE"
# The pid of the command itself, as opposed to a process that it starts.
COMMAND_VARIABLE = "AUTOTUNE_COMMAND"
# It holds only sitecustomize.py: our own packages must not shadow those of another interpreter.
SITE_FOLDER = Path(__file__).parent / "hook" / "site"


def hooked_environment(environment: Mapping[str, str], **orders: Mapping[str, Any]) -> dict[str, str]:
    """`orders` are by variable. Without any, the hook searches."""
    folders = [str(SITE_FOLDER), environment.get("PYTHONPATH")]
    hooked = {name: value for name, value in environment.items() if name not in (PROFILE_VARIABLE, LIVE_VARIABLE)}
    hooked["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    for variable, content in orders.items():
        hooked |= {variable: json.dumps(content, default=str, skipkeys=True), COMMAND_VARIABLE: str(os.getpid())}
    return hooked


def find_program(name: str) -> str:
    if program := shutil.which(name):
        return program
    remedy = f"Start it with Python: python {name}" if name.endswith(".py") else "Check its spelling and your PATH."
    raise AutotuneError(f"Cannot run {name!r}: no such program. {remedy}")
