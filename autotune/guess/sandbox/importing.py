"""A spawned worker imports the script again. What that would do to the world, the plain run does only once."""

import contextlib
import os
from typing import Any

from autotune.guess.sandbox import calls
from autotune.loading import imported
from autotune.seccomp import WRITING

EXIT_CODE = 86
_OTHER_EFFECTS = ("subprocess.Popen", "os.system", "socket.connect")


class GuardedName(str):
    """As a `NotingName`, and its process also ends if the import has an effect."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _guard_the_import, (str.__str__(self),)


def _guard_the_import(name: str) -> str:
    with open(os.devnull, "wb") as nowhere:
        for descriptor in (1, 2):
            with contextlib.suppress(OSError):
                os.dup2(nowhere.fileno(), descriptor)
    imported.begin()
    calls.listen_in_all_threads(_on_event)
    return name


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _has_effect(event, arguments) and imported.is_the_scripts_doing():
        os._exit(EXIT_CODE)


def _has_effect(event: str, arguments: tuple[Any, ...]) -> bool:
    if (call := calls.call_for(event, arguments)) is None:
        return event in _OTHER_EFFECTS
    path = call.paths[-1]
    if call.action == "open":
        return bool(call.number & WRITING) and path != os.devnull and "__pycache__" not in path
    return "__pycache__" not in path and not (call.action == "mkdir" and os.path.exists(path))
