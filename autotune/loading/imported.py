"""The files that a worker which is not forked read as it imported the script. A new one would read them again."""

import os
import pathlib
import sys
import traceback
from typing import Any

from autotune import patches
from autotune.profiler.authors import Author, author_of
from autotune.stamps import Stamp, stamp_of

# The child unpickles its name before it has the parent's `sys.path`, so it may not find us yet.
_BEGIN = """
try:
    from autotune.loading.imported import begin
except ImportError:
    pass
else:
    begin()
"""

files: dict[str, Stamp | None] = {}


class NotingName(str):
    """A process's name is the first thing that its child unpickles, before the script is imported."""

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, ("exec(begin) or name", {"begin": _BEGIN, "name": str.__str__(self)})


class _Listener:
    """Hears of reads until `end`. An audit hook cannot be removed."""

    is_on = False


def begin() -> None:
    _Listener.is_on = True
    listener = _Listener  # the hook outlives this module's globals

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        is_a_read = listener.is_on and event in ("open", "os.listdir", "os.scandir")
        if is_a_read and not sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):
            _note(arguments[0])

    sys.addaudithook(on_event)
    for owner, name in ((os.path, "exists"), (os.path, "isfile"), (pathlib.Path, "exists"), (pathlib.Path, "is_file")):
        patches.precede(owner, name, _note)


def end() -> None:
    _Listener.is_on = False


def _note(path: Any = None, *_: Any, **__: Any) -> None:
    if _Listener.is_on and isinstance(path, str | bytes | os.PathLike) and is_the_scripts_doing():
        name = os.path.abspath(os.fsdecode(path))
        if not name.startswith(("/proc/", "/sys/")):
            files.setdefault(name, stamp_of(name))


def is_the_scripts_doing() -> bool:
    """A package may prepare its caches as it is imported, in every process."""
    names = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>"]
    innermost = next((name for name in names if not name.startswith("<")), None)
    return innermost is not None and author_of(innermost) is Author.USER
