"""Finding the files that a package's native code reads, by the paths that its Python functions are given."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import PosixPath, WindowsPath
from types import FrameType
from typing import Any

from autotune.cache.files import Stamps, is_file, note_read
from autotune.profiler.authors import Author, author_of
from autotune.profiler.blame import package_of

# Tracing slows pure Python, so it ends after this many calls in a row that showed no other file.
_TRACED_CALLS = 8
_LONGEST_PATH, _LONGEST_LIST = 1024, 64
_PATH_TYPES = (str, PosixPath, WindowsPath)


class FileArguments:
    """Traces the real calls of one function or dataset in this process, for as long as that shows more files."""

    def __init__(self) -> None:
        self._calls_left = _TRACED_CALLS

    @contextlib.contextmanager
    def noted(self, stamps: Stamps) -> Iterator[None]:
        """Around one call, within the `files_read` that yielded `stamps`."""
        if not self._calls_left:
            yield
            return
        seen: set[str] = set()
        files: list[str] = []
        outer = sys.gettrace()

        def note_files(frame: FrameType) -> None:
            for text in sorted(_texts_in(list(frame.f_locals.values())) - seen):
                seen.add(text)
                if is_file(text):
                    files.append(os.path.abspath(text))
                    note_read(text)

        def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
            if _enters_a_package(frame):
                with contextlib.suppress(Exception):  # it would be raised in the user's call
                    note_files(frame)
            return outer and outer(frame, event, argument)

        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(outer)
        times_noted = Counter(path for path, _ in stamps)
        self._calls_left -= 1
        if any(times_noted[path] == count for path, count in Counter(files).items()):  # by nothing else
            self._calls_left = _TRACED_CALLS


def _enters_a_package(frame: FrameType) -> bool:
    caller = frame.f_back
    if caller is None or author_of(frame.f_code.co_filename) is not Author.PACKAGE:
        return False
    return package_of(frame) != package_of(caller)


def _texts_in(arguments: list[Any]) -> set[str]:
    """Also those in a short container, such as `*args` or a list of shards. No code of the user's may run here."""
    inner = [one.values() if type(one) is dict else one for one in arguments if type(one) in (dict, list, tuple)]
    values = [*arguments, *(value for one in inner if len(one) <= _LONGEST_LIST for value in one)]
    texts = (str(one) for one in values if type(one) in _PATH_TYPES)
    return {text for text in texts if len(text) <= _LONGEST_PATH}
