"""Keeping our threads off the device while a CUDA graph is captured. A pinned allocation there would spoil it."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from autotune import patches


class _Gate:
    """Counts the captures that are under way, and our threads that are using the device."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.captures = self.users = 0


_gate = _Gate()


@functools.cache
def follow() -> None:
    """Call it before a thread of ours first pins or copies. A thread cannot see another's capture by itself."""
    patches.surround(torch.cuda.CUDAGraph, "capture_begin", _begin)
    patches.surround(torch.cuda.CUDAGraph, "capture_end", _end)


def _begin(original: Any, /, *arguments: Any, **options: Any) -> Any:
    with _gate.changed:
        _gate.captures += 1
        _gate.changed.wait_for(lambda: not _gate.users)
    try:
        return original(*arguments, **options)
    except BaseException:
        _count_end()
        raise


def _end(original: Any, /, *arguments: Any, **options: Any) -> Any:
    try:
        return original(*arguments, **options)
    finally:
        _count_end()


def _count_end() -> None:
    with _gate.changed:
        _gate.captures = max(0, _gate.captures - 1)


@contextlib.contextmanager
def unless_capturing() -> Iterator[bool]:
    """Yields whether the device may be used. If so, no capture begins meanwhile."""
    with _gate.changed:
        is_clear = not _gate.captures
        _gate.users += is_clear
    try:
        yield is_clear
    finally:
        with _gate.changed:
            _gate.users -= is_clear
            _gate.changed.notify_all()
