"""A thread in each process of a launch: it reports progress, says where a hang is, and ends an orphan."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from autotune.profiler.frames import innermost_frames
from autotune.search.mailbox import FOLDER_VARIABLE, Mailbox

_SECONDS_BETWEEN_ROUNDS = 0.25
_NOT_THE_CULPRIT = ("torch", "autotune")

_duties: dict[int, list[Callable[[], None]]] = {}


def launch_mailbox() -> Mailbox:
    return Mailbox(Path(os.environ[FOLDER_VARIABLE]))


def ensure_running(*duties: Callable[[], None]) -> None:
    """Start this process's watchdog if it has none, and have it call `duties` on every round."""
    if os.getpid() not in _duties:
        _duties[os.getpid()] = []
        threading.Thread(target=_watch, name="autotune-watchdog", daemon=True).start()
    _duties[os.getpid()].extend(duties)


def _watch() -> None:
    mailbox = launch_mailbox()
    reaper = Path("/proc", os.environ.get("AUTOTUNE_REAPER", "self"))
    reaper_is_local = reaper.exists()
    while True:
        time.sleep(_SECONDS_BETWEEN_ROUNDS)
        if (reaper_is_local and not reaper.exists()) or not mailbox.folder.exists():
            os._exit(1)
        with contextlib.suppress(OSError):
            if mailbox.has("tell-stacks"):
                mailbox.put(f"stack-{os.getpid()}", _places())
            for duty in _duties[os.getpid()]:
                duty()


def _places() -> list[tuple[bool, str]]:
    """Return, for each thread, whether it is loading a batch, and its innermost line of the user's code."""
    places = []
    with innermost_frames() as frames:
        for innermost in frames.values():
            stack = [frame for frame, _ in traceback.walk_stack(innermost)]
            if own := next(filter(_is_users, stack), None):
                is_loading = any(frame.f_code.co_name == "fetch" for frame in stack)
                file = Path(own.f_code.co_filename).name
                places.append((is_loading, f"{file}:{own.f_lineno} in {own.f_code.co_name}"))
    return places


def _is_users(frame: FrameType) -> bool:
    top = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_library = top in _NOT_THE_CULPRIT or (top in sys.stdlib_module_names and top != "__main__")
    return not is_library and not frame.f_code.co_filename.startswith("<")
