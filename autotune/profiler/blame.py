"""Which line of a stack its owner would want named."""

import functools
import os
import sys
from pathlib import PurePath
from types import FrameType

from autotune.profiler.costly_lines import Place

_STANDARD_FOLDER = os.path.dirname(os.__file__)
# These only pass calls on.
_PLUMBING = ("autotune.", "torch.utils.data._utils.fetch", "torch.utils.data.dataloader")
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
Stack = list[tuple[FrameType, int]]  # with each frame's line, outermost first


def blame(stack: Stack) -> Place | None:
    """The user's innermost line. Without one, that of the library which the dataset comes from."""
    stack = [(frame, line) for frame, line in stack if not _module(frame).startswith(_PLUMBING)]
    frames = [frame for frame, _ in stack]
    owned = [at for at, frame in enumerate(frames) if not _is_installed(frame.f_code.co_filename)]
    if owned:
        frame, line = stack[owned[-1]]
        called = frames[owned[-1] + 1 :]
        transform = _transform(called)
        return Place(transform.what if transform else _name(called, frames[: owned[-1] + 1]), where(frame, line))
    if (transform := _transform(frames)) or not frames:
        return transform
    package = _package(next(filter(_is_third_party, frames), frames[0]))
    last = max(at for at, frame in enumerate(frames) if _package(frame) == package)
    frame, line = stack[last]
    return Place(_name(frames[last + 1 :], frames[: last + 1]), where(frame, line))


def where(frame: FrameType, line: int) -> str:
    file = frame.f_code.co_filename
    shown = f"{_module(frame).replace('.', '/')}.py" if _is_installed(file) else _from_working_folder(file)
    return f"{shown}:{line}"


def _transform(frames: list[FrameType]) -> Place | None:
    """The innermost, since the outer ones are containers such as `Compose`."""
    for frame in reversed(frames):
        is_call = frame.f_code.co_name in ("__call__", "forward") and _is_third_party(frame)
        if is_call and (called := frame.f_locals.get("self")) is not None:
            return Place(type(called).__name__, _package(frame))
    return None


def _name(called: list[FrameType], callers: list[FrameType]) -> str:
    """The first public function that the line calls, or else the one that it is in."""
    names = [frame.f_code.co_name for frame in called if frame.f_code.co_name[0].isalpha()]
    names += [frame.f_code.co_name for frame in reversed(callers) if frame.f_code.co_name not in _COMPREHENSIONS]
    return names[0] if names else callers[-1].f_code.co_name


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def _is_third_party(frame: FrameType) -> bool:
    return (package := _package(frame)) != "torch" and package not in sys.stdlib_module_names


@functools.cache
def _is_installed(file: str) -> bool:
    is_standard = file.startswith((_STANDARD_FOLDER + os.sep, "<frozen ", "<__array_function__"))
    return is_standard or not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)


@functools.cache
def _from_working_folder(file: str) -> str:
    path, here = PurePath(file), os.getcwd()
    return (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()
