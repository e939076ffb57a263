"""Which line of a stack its owner would want named."""

import functools
import os
from pathlib import PurePath
from types import FrameType

from autotune.profiler.authors import Author, author_of
from autotune.profiler.costly_lines import Place

# These only pass calls on.
_TORCHS_PLUMBING = ("torch.utils.data._utils.fetch", "torch.utils.data.dataloader")
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
Stack = list[tuple[FrameType, int]]  # with each frame's line, outermost first


def blame(stack: Stack) -> Place | None:
    """Return the user's innermost line, or else that of the library which the dataset comes from. Never one of ours."""
    stack = without_plumbing(stack)
    if not stack:
        return None
    frames = [frame for frame, _ in stack]
    blamed = [at for at, frame in enumerate(frames) if _author(frame) is Author.USER]
    if not blamed:
        if transform := _transform(frames):
            return transform
        package = package_of(next(filter(_is_third_party, frames), frames[0]))
        blamed = [at for at, frame in enumerate(frames) if package_of(frame) == package]
    callers, called = frames[: blamed[-1] + 1], frames[blamed[-1] + 1 :]
    line = where(*stack[blamed[-1]])
    if transform := _transform(called):
        return Place(transform.what, line)
    return Place(_name(called, callers), line)


def where(frame: FrameType, line: int) -> str:
    if _author(frame) is Author.USER:
        return f"{_from_working_folder(frame.f_code.co_filename)}:{line}"
    return f"{module_of(frame).replace('.', '/')}.py:{line}"


def _transform(frames: list[FrameType]) -> Place | None:
    """Return the innermost transform, since the outer ones are containers such as `Compose`."""
    for frame in reversed(frames):
        is_call = frame.f_code.co_name in ("__call__", "forward") and _is_third_party(frame)
        if is_call and (called := frame.f_locals.get("self")) is not None:
            return Place(type(called).__name__, package_of(frame))
    return None


def _name(called: list[FrameType], callers: list[FrameType]) -> str:
    """Return the first public function that the line calls, or else the one that it is in."""
    names = [frame.f_code.co_name for frame in called if frame.f_code.co_name[0].isalpha()]
    names += [frame.f_code.co_name for frame in reversed(callers) if frame.f_code.co_name not in _COMPREHENSIONS]
    return next(iter(names), callers[-1].f_code.co_name)


def _author(frame: FrameType) -> Author:
    return author_of(frame.f_code.co_filename)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def package_of(frame: FrameType) -> str:
    return module_of(frame).partition(".")[0]


def without_plumbing(stack: Stack) -> Stack:
    """Leave out torch's fetcher, our own code, and the standard library where it works for us."""
    kept, is_ours = [], False
    for frame, line in stack:
        if _author(frame) is not Author.PYTHON:
            is_ours = _author(frame) is Author.AUTOTUNE
        if not is_ours and module_of(frame) not in _TORCHS_PLUMBING:
            kept.append((frame, line))
    return kept


def _is_third_party(frame: FrameType) -> bool:
    return _author(frame) is Author.PACKAGE and package_of(frame) != "torch"


@functools.cache
def _from_working_folder(file: str) -> str:
    path = PurePath(file)
    if path.is_relative_to(here := os.getcwd()):
        path = path.relative_to(here)
    return path.as_posix()
