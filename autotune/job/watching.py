"""Seeing every loader of a command before its first batch, without ever failing the command."""

import atexit
import contextlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import get_worker_info

from autotune import patches
from autotune.findings.finding import Finding
from autotune.hook_environment import COMMAND_VARIABLE
from autotune.job import origins, stateful
from autotune.job.support import why_unchangeable
from autotune.loading.seeding import rank

# A script may take a few steps to size its batches before it makes a loader.
STEPS_WITHOUT_A_LOADER = 10
_said: set[str] = set()


def say(text: str) -> None:
    """Once, from the first rank."""
    if rank() == 0:
        say_from_any_rank(text)


def say_from_any_rank(text: str) -> None:
    if text not in _said:
        _said.add(text)
        whose = f"rank {rank()}: " if rank() else ""
        with contextlib.suppress(OSError, ValueError, AttributeError):  # a closed stream is no reason to end the job
            sys.stderr.write(f"autotune: {whose}{text}\n")
            sys.stderr.flush()


def is_inside_loading() -> bool:
    """A loader that a dataset uses is part of that dataset."""
    return get_worker_info() is not None or threading.current_thread().name.startswith("autotune")


def watch_loaders(consider: Callable[[Any], None]) -> None:
    """`consider` may be called more than once for an epoch."""
    seen: list[bool] = []

    def consider_safely(loader: Any) -> None:
        seen[:] = [True]
        try:
            if not is_inside_loading():
                consider(loader)
        except Exception as error:
            say(f"a loader is left as it is: {Finding('own_error', error=f'{type(error).__name__}: {error}')}")

    def consider_first(go_on: Any, loader: Any) -> Any:
        consider_safely(loader)
        return go_on(loader)

    def say_none_is_seen() -> None:
        if not (seen or origins.made):
            say(str(Finding("no_loader")))

    def consider_if_unchangeable(_iterator: Any, loader: Any) -> None:
        if why_unchangeable(loader):
            consider_safely(loader)

    def count_step(steps: int) -> None:
        if steps == STEPS_WITHOUT_A_LOADER:
            say_none_is_seen()

    def at_exit() -> None:
        # A launcher has no loader either, but it has had children.
        is_the_command = os.environ.get(COMMAND_VARIABLE) == str(os.getpid()) and not multiprocessing.parent_process()
        if is_the_command and not os.times().children_user:
            say_none_is_seen()

    origins.record_origins()
    patches.around_iter(consider_first)
    patches.around_new_iterator(consider_first)
    stateful.around_new_iterator(consider_first)
    patches.after_torch_makes_an_iterator(consider_if_unchangeable)
    on_steps_without_a_loader(count_step)
    atexit.register(at_exit)


def on_steps_without_a_loader(notice: Callable[[int], object]) -> None:
    """`notice` gets the count of optimizer steps, until a DataLoader is made."""
    steps = 0

    def count(*_: Any) -> None:
        nonlocal steps
        steps += 1
        notice(steps)

    hook = register_optimizer_step_post_hook(count)
    patches.after_loader_is_made(lambda _: hook.remove())
