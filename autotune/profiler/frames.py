"""Reading the frames of another thread, which goes on running."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def innermost_frames() -> Iterator[dict[int, FrameType]]:
    """Yield each thread's innermost frame, by its id. Read them, and their callers, only within this block.

    Before Python 3.12 a collection can start inside `f_back` or `f_locals`. It lets the other thread return from
    the frame, and the interpreter then reads freed memory.
    """
    must_pause = sys.version_info < (3, 12) and gc.isenabled()
    if must_pause:
        gc.disable()
    try:
        yield sys._current_frames()
    finally:
        if must_pause:
            gc.enable()
