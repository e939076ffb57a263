"""Running each measurement in a process of its own, and leaving none behind."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from click import ClickException

from benchmarks.contenders import speed
from benchmarks.plan import ROOT

_LONGEST_SECONDS = 600
# Imported once, by a server that never computes: a window starts in milliseconds, yet inherits no threads,
# warmed allocator or workers from another. An optimizer would import torch._dynamo.
_PRELOADED = ["benchmarks.processes", "autotune.job.wrap", "torch._dynamo", "scipy.signal", "PIL.Image"]


def isolated_speed(*arguments: Any) -> float:
    """Return `speed(*arguments)` from a fresh process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    ours, theirs = context.Pipe()
    child = context.Process(target=_serve, args=(theirs, arguments))
    child.start()
    theirs.close()
    result = "It hung or died. Check the free memory."
    with ours, contextlib.suppress(EOFError):
        if ours.poll(_LONGEST_SECONDS):
            result = ours.recv()
    _kill_group(child.pid)  # shutting 12 workers down politely takes longer than timing them
    child.join()
    if isinstance(result, str):
        raise ClickException(f"Timing {arguments} failed.\n{result}")
    return result


def _serve(connection: Connection, arguments: tuple[Any, ...]) -> None:
    os.setpgrp()
    # Otherwise loader workers would start as this process did, and not as they do in a user's script.
    multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)
    try:
        result, _running = speed(*arguments)
        connection.send(result)
    except Exception:
        connection.send(traceback.format_exc())
    connection.poll(_LONGEST_SECONDS)


def _kill_group(leader: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        workers = psutil.Process(leader).children(recursive=True)
        os.killpg(leader, signal.SIGKILL)
        # torch names a new segment for its process, and may have been killed before it dropped the name.
        for worker in workers:
            for segment in Path("/dev/shm").glob(f"torch_{worker.pid}_*"):
                segment.unlink(missing_ok=True)


def run_module(*arguments: object, state: str = "", **variables: str) -> subprocess.CompletedProcess[str]:
    """Run `python -m ARGUMENTS` in an empty folder. Autotune remembers nothing, except in the folder `state`."""
    command = [sys.executable, "-m", *map(str, arguments)]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as no_state:
        environment = {**os.environ, "XDG_STATE_HOME": state or no_state, **variables}
        try:
            options = {"cwd": folder, "env": environment, "capture_output": True, "encoding": "utf-8"}
            return subprocess.run(command, check=True, timeout=_LONGEST_SECONDS, **options)
        except subprocess.SubprocessError as error:
            raise ClickException(f"{error}\n{(error.stderr or '')[-2000:]}") from None
