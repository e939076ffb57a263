"""Running each measurement in a process of its own, and leaving none behind."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from autotune.errors import AutotuneError
from benchmarks.plan import ROOT

_LONGEST_SECONDS = 600
# Imported once, by a server that never computes: a window starts in milliseconds, yet inherits no threads,
# warmed allocator or workers from another. An optimizer would import torch._dynamo.
_PRELOADED = [
    "benchmarks.trials",
    "autotune.job.wrap",
    "torch._dynamo",
    "scipy.signal",
    "PIL.Image",
    "spdl.pipeline",
    "torchdata.nodes",
]


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_bytes: int  # resident, of the tuner and the trial that it launched, without that trial's workers
    output: str


def isolated(trial: str, *arguments: Any) -> Any:
    """The result of a function in `benchmarks.trials`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    ours, theirs = context.Pipe()
    child = context.Process(target=_serve, args=(theirs, trial, arguments))
    child.start()
    theirs.close()
    try:
        failure, result = ours.recv() if ours.poll(_LONGEST_SECONDS) else ("It hung.", None)
    except EOFError:
        failure, result = "Its process died. Check the free memory.", None
    finally:
        if child.is_alive():
            _kill_family(child.pid)
        child.join()
        ours.close()
    if failure:
        raise AutotuneError(f"The trial `{trial}` failed with {arguments}.\n{failure}")
    return result


def _serve(connection: Connection, trial: str, arguments: tuple[Any, ...]) -> None:
    # Otherwise loader workers would start as this process did, and not as they do in a user's script.
    multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)
    try:
        # Left suspended and then killed: shutting 16 workers down politely takes longer than timing them.
        running = getattr(import_module("benchmarks.trials"), trial)(*arguments)
        connection.send((None, next(running)))
    except Exception:
        connection.send((traceback.format_exc(), None))
    connection.poll(_LONGEST_SECONDS)


def _kill_family(pid: int) -> None:
    family = []
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    for act in (psutil.Process.suspend, psutil.Process.kill):  # so that none reports another's death
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                act(process)
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.005)
        # torch names a new segment for its process, and may have been killed before it dropped the name.
        for segment in Path("/dev/shm").glob(f"torch_{process.pid}_*"):
            segment.unlink(missing_ok=True)


def _without_workers(tuner: psutil.Process) -> list[psutil.Process]:
    """A forked worker has its parent's command line."""
    return [tuner, *(each for each in tuner.children(recursive=True) if each.cmdline() != each.parent().cmdline())]


def run_tuner(arguments: Sequence[str], log: Path, variables: Mapping[str, str]) -> Finished:
    """Run `python -m ARGUMENTS` in the log's folder, as a user would from a shell."""
    log.parent.mkdir(parents=True, exist_ok=True)
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    start, peak_bytes, output = time.perf_counter(), 0, None
    with (
        log.open("w") as progress,
        psutil.Popen(
            [sys.executable, "-m", *arguments],
            cwd=log.parent,
            env={**os.environ, "PYTHONPATH": search_path, **variables},
            stdout=subprocess.PIPE,
            stderr=progress,
            encoding="utf-8",
        ) as tuner,
    ):
        try:
            while output is None and time.perf_counter() - start < _LONGEST_SECONDS:
                with contextlib.suppress(psutil.NoSuchProcess, AttributeError):  # a parent may be gone by now
                    peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in _without_workers(tuner)))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    output, _ = tuner.communicate(timeout=0.25)
        finally:
            if output is None:
                _kill_family(tuner.pid)
        seconds = time.perf_counter() - start
        progress.write(output or "")
    if output is None or tuner.returncode:
        raise AutotuneError(f"`{arguments[0]}` failed or hung. Read {log}.")
    return Finished(seconds, peak_bytes, output)
