"""Making threads take turns line by line, so that a race shows at once instead of once an hour."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from autotune.dataset.contents import is_library
from autotune.dataset.generators import Generator

_MOST_TURNS_A_BATCH = 80
# A thread that does not hand over within this is blocked, on the dataset's own lock or on storage.
_BLOCKED_SECONDS = 0.02


class Turns:
    """One thread runs at a time, and the generators' states change hands with it, so each has its own."""

    def __init__(self, generators: list[Generator]) -> None:
        self._generators = generators
        self._changed = threading.Condition()
        self._holder: int | None = None
        self._waiting: list[int] = []
        self._states: dict[int, list[Any]] = {}

    @contextlib.contextmanager
    def taking_turns(self) -> Iterator[None]:
        me = threading.get_ident()
        turns = _MOST_TURNS_A_BATCH

        def on_line(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal turns
            if event == "call" and is_library(frame.f_globals.get("__name__")):
                return None
            turns -= 1
            self._take(me, after_others=turns > 0)
            return on_line

        def on_call(frame: FrameType, event: str, argument: Any) -> None:
            # Library code is not followed line by line, but a seek is where its races are.
            has_sought = event == "c_return" and getattr(argument, "__name__", "") in ("seek", "lseek")
            if has_sought or self._holder != me:
                self._take(me, after_others=has_sought)

        self._take(me, after_others=False)
        with self._changed:  # or a quick batch would be over before the other thread woke
            self._changed.wait_for(lambda: self._waiting or self._holder != me, _BLOCKED_SECONDS / 2)
        self._take(me, after_others=False)
        sys.settrace(on_line)
        sys.setprofile(on_call)
        try:
            yield
        finally:
            sys.setprofile(None)
            sys.settrace(None)
            with self._changed:
                if self._holder == me:
                    self._hand_to(next(iter(self._waiting), None))

    def _take(self, me: int, *, after_others: bool) -> None:
        with self._changed:
            if self._holder == me:
                if not (after_others and self._waiting):
                    return
                self._hand_to(self._waiting[0])
            self._waiting.append(me)
            self._changed.notify_all()
            if self._holder is None or not self._changed.wait_for(lambda: self._holder == me, _BLOCKED_SECONDS):
                self._hand_to(me)

    def _hand_to(self, thread: int | None) -> None:
        if self._holder is not None:
            self._states[self._holder] = [one.get() for one in self._generators]
        self._holder = thread
        if thread is not None:
            # It may have had a turn, and lost it again, before it woke.
            self._waiting = [one for one in self._waiting if one != thread]
            for one, state in zip(self._generators, self._states.get(thread, ()), strict=False):
                one.put(state)
        self._changed.notify_all()
