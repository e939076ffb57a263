"""A search from outside: its launches begin and end here."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

from autotune.errors import AutotuneError
from autotune.probe.machine import Machine, probe_machine
from autotune.profile.model import Profile
from autotune.report.progress import Progress
from autotune.search.guard import signals
from autotune.search.guard.leftovers import leftover_journals
from autotune.search.launch.follower import follow
from autotune.search.launch.launch import Watch
from autotune.search.launch.launcher import Launcher
from autotune.search.launch.supervisor import AnotherNodeLeads, Supervisor
from autotune.search.launch.target import Target, function_target
from autotune.search.leading import Finished, Request, lead
from autotune.search.mailbox import FOLDER_VARIABLE, FinishOrder
from autotune.units import MB, parse_size

# Left to the rest of the machine: trials stop there.
_RESERVE_SHARE, _LEAST_RESERVE_BYTES = 0.02, 100 * MB
# Ending the launch and writing the profile come out of the budget too.
_CLOSING_SECONDS = 0.5


def tune(
    build: Callable[[], Any],
    *,
    budget: float | None = None,
    seed: int = 0,
    pin_memory: str = "auto",
    start_method: str | None = None,
    ram_budget: str | None = None,
    threads: bool = False,
    cache: bool = False,
    allow_write: Iterable[str | os.PathLike[str]] = (),
) -> Profile:
    """Search the loader settings of the `(loader, step)` that `build()` returns. The options are `autotune search`'s.

    `build` runs in a child process, so trials never train a model that you hold.
    """
    if FOLDER_VARIABLE in os.environ:
        raise AutotuneError('tune() was called inside its own trial. Call it under `if __name__ == "__main__":`.')
    request = Request(
        budget_seconds=budget,
        seed=seed,
        pin_memory=pin_memory,
        start_method=start_method,
        ram_budget_bytes=None if ram_budget is None else parse_size(str(ram_budget)),
        threads=threads,
        cache=cache,
    )
    machine = probe_machine()
    if isinstance(allow_write, str | os.PathLike):
        allow_write = [allow_write]
    target = function_target(build, start_method or machine.start_method).allowing(allow_write)
    return search_target(target, request, machine).profile


def search_target(target: Target, request: Request, machine: Machine, began: float | None = None) -> Finished:
    began = began or time.monotonic()
    with signals.as_interruptions(pass_on=True), Progress(sys.stderr) as progress, contextlib.ExitStack() as stack:
        reserve_bytes = max(_LEAST_RESERVE_BYTES, int(_RESERVE_SHARE * machine.ram_bytes))
        watch = Watch(
            request.ram_budget_bytes, min(reserve_bytes, machine.ram_available_bytes // 4), machine.slurm_running_tasks
        )
        launcher = Launcher(target, request.start_method, watch, progress.say)
        stack.callback(launcher.close)  # in case a signal lands just as the `finally` below begins
        supervisor = Supervisor(launcher, progress.say)
        supervisor.excuses_slow_steps = not request.budget_seconds
        progress.seconds_left = lambda: supervisor.deadline - supervisor.now()
        if request.budget_seconds:
            supervisor.deadline = began + request.budget_seconds - _CLOSING_SECONDS
        try:
            for sentence in leftover_journals():
                progress.say(sentence)
            progress.say(f"starting {target.name}; its output goes to {launcher.log}")
            launcher.start()
            finished = lead(supervisor, launcher, request, machine, progress, began)
            supervisor.tell_other_nodes(FinishOrder(finished.profile.to_dict()))
        except AnotherNodeLeads:
            progress.say("another node leads this search")
            finished = Finished(follow(launcher, supervisor.launch_seconds), is_followers_copy=True)
        except AutotuneError as error:
            if launcher.current:
                supervisor.tell_other_nodes(FinishOrder(None, str(error)))
            launcher.close(str(error))
            raise
        finally:
            launcher.close()
    return finished
