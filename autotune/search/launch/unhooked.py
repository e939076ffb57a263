"""Spotting a Python that runs without our hook, and so without the file guard."""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil

from autotune.hook_environment import SITE_FOLDER

HOOK_DID_NOT_LOAD = (
    "autotune's hook did not load in this command, so nothing was measured. "
    "It needs a Python 3.10+ that reads PYTHONPATH: drop -I, -E and -S, keep PYTHONPATH's old value when you set it "
    '(PYTHONPATH="$PYTHONPATH:src"), put no sitecustomize.py before it, '
    "and run autotune inside the container if there is one."
)
_PYTHON = re.compile(r"python[\d.]*t?w?(\.exe)?", re.IGNORECASE)


def is_python(command: Sequence[str]) -> bool:
    return bool(command and _PYTHON.fullmatch(Path(command[0]).name))


def skips_the_hook(command: Sequence[str]) -> bool:
    """Return whether it is a Python with a flag that ignores PYTHONPATH or sitecustomize."""
    if not is_python(command):
        return False
    words = iter(command[1:])
    for word in words:
        flags = re.match(r"-([A-Za-z]*?)(?:([WXcm])(.*))?$", word)
        if flags is None:
            break
        if set(flags[1]) & set("IES"):
            return True
        if flags[2] in ("c", "m"):
            break
        if flags[2] and not flags[3]:
            next(words, None)
    return False


def unhooked_pids(processes: Iterable[psutil.Process]) -> set[int]:
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            command = process.cmdline()
            if not (is_python(command) and (environment := process.environ())):
                continue
            if skips_the_hook(command) or not _finds_the_hook(environment.get("PYTHONPATH", ""), process.cwd()):
                found.add(process.pid)
    return found


def _finds_the_hook(search_path: str, cwd: str) -> bool:
    """Return whether ours is the first sitecustomize on the path, since Python loads only that."""
    for entry in search_path.split(os.pathsep):
        if entry == str(SITE_FOLDER):
            return True
        if Path(cwd, entry, "sitecustomize.py").exists():
            break
    return False
