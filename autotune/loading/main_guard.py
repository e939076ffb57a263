"""Whether a spawned worker, which imports the script again, would run its training again too."""

import ast
import contextlib
import sys
import threading
import traceback
from pathlib import Path

from autotune.profiler.frames import innermost_frames


def unguarded_script() -> str | None:
    """The script's name, if the line of it that is now running lies outside `if __name__ == "__main__":`."""
    main = sys.modules["__main__"]
    file, name = getattr(main, "__file__", None), getattr(getattr(main, "__spec__", None), "name", "")
    if file is None or name.endswith("__main__"):  # neither is imported again
        return None
    with innermost_frames() as frames:
        stack = traceback.walk_stack(frames[threading.main_thread().ident or 0])
        lines = [line for frame, line in stack if frame.f_globals is vars(main) and frame.f_code.co_name == "<module>"]
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(Path(file).read_bytes())):
            is_guard = isinstance(node, ast.If) and "__name__" in (test := ast.unparse(node.test)) and "!=" not in test
            if is_guard and (not lines or node.lineno <= lines[-1] <= node.body[-1].end_lineno):  # type: ignore[attr-defined]
                return None
    return Path(file).name
