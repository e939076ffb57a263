"""The hook's start in every Python process of a command. Nothing here may import torch: launchers run it too."""

import json
import os
import re
import sys
import time
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from autotune.imports import when_imported

_OLDEST_TORCH = (2, 6)
_REAPER = ("search", "launch", "reaper.py")  # it starts the command, and is no part of it
# A sweep starts many processes, each with a start-up of its own.
_BEGAN = time.time()


def start() -> None:
    if "AUTOTUNE_PROFILE" in os.environ or "AUTOTUNE_LIVE" in os.environ:
        when_imported("torch", _join_the_job)
    elif "AUTOTUNE_LAUNCH" in os.environ and not any(Path(word).parts[-3:] == _REAPER for word in sys.orig_argv[:4]):
        _start_search()


def _torch_complaint(torch: ModuleType) -> str | None:
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) >= _OLDEST_TORCH:
        return None
    return f"autotune needs torch 2.6 or newer, and {sys.executable} has {torch.__version__}. Upgrade it there."


def _join_the_job(torch: ModuleType) -> None:
    outcome = "the profile is not applied" if "AUTOTUNE_PROFILE" in os.environ else "nothing is tuned"
    if complaint := _torch_complaint(torch):
        print(f"autotune: {outcome}: {complaint}", file=sys.stderr)
        return
    try:
        if "AUTOTUNE_PROFILE" in os.environ:
            profile = import_module("autotune.profile.model").Profile(**json.loads(os.environ["AUTOTUNE_PROFILE"]))
            import_module("autotune.job.applying").install(profile)
        else:
            _tune_live(json.loads(os.environ["AUTOTUNE_LIVE"]))
    except Exception as error:  # it would surface from the script's `import torch`
        print(f"autotune: {outcome}: {type(error).__name__}: {error}", file=sys.stderr)


def _tune_live(orders: dict[str, Any]) -> None:
    importing_since = time.time()
    job = import_module("autotune.job.live.job")
    start_seconds = orders.get("start_seconds", 0) + time.time() - importing_since
    job.install(job.Options(**orders | {"began": _BEGAN, "start_seconds": start_seconds}), every_loader=True)


def _start_search() -> None:
    from autotune.search.guard import inside as guard
    from autotune.search.mailbox import Ending
    from autotune.search.trial import watchdog
    from autotune.search.trial.link import end_launch

    def stop(action: str) -> NoReturn:
        # A save in `finally` after a crash is that crash, not a checkpoint falling due.
        error = sys.exc_info()[1]
        if isinstance(error, RuntimeError) and re.search("DataLoader worker|out of memory", str(error)):
            end_launch(Ending("failed", f"{type(error).__name__}: {error}"))
        if observer := sys.modules.get("autotune.search.trial.observer"):
            end_launch(Ending("stopped", action, observer.delivered()))
        end_launch(Ending("stopped", action, min(mailbox.all("delivered-"), default=0)))

    def on_torch(torch: ModuleType) -> None:
        if complaint := _torch_complaint(torch):
            end_launch(Ending("refused", complaint))
        watchdog.ensure_running()
        import_module("autotune.search.trial.observer").install(briefing)

    mailbox = watchdog.launch_mailbox()
    briefing = mailbox.get("briefing")
    guard.install(Path(briefing.journal), mailbox.folder.parent, stop)
    mailbox.put("hooked")
    if briefing.model is None and briefing.pickled_build is None:
        when_imported("torch", on_torch)
    else:  # our own loop runs the workload, so there is no loader to find
        mailbox.put("stepped")
