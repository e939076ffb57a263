"""Progress of a search: lines that stay, and on a terminal a live one with the time left."""

import math
import re
import time
from collections.abc import Callable
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.text import Text

from autotune.units import format_duration

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class _Console(Console):
    """A console that falls silent when its reader has gone, as `tee` does at Ctrl-C. Rich's own ends the program."""

    def on_broken_pipe(self) -> None:
        self.quiet = True


class Progress:
    """Says what a search does. Set `seconds_left` once the search can tell."""

    def __init__(self, stream: TextIO) -> None:
        self.seconds_left: Callable[[], float] = lambda: math.inf
        self._began = time.monotonic()
        self._console = _Console(file=stream, force_jupyter=False, markup=False, emoji=False, highlight=False)
        self._live = None
        if self._console.is_terminal:
            # Once a second: drawing takes CPU time from the trials.
            self._live = Live(
                console=self._console,
                get_renderable=self._status,
                refresh_per_second=1,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )

    def __enter__(self) -> "Progress":
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._live.stop()

    def say(self, text: str) -> None:
        stamp = f"{time.monotonic() - self._began:3.0f} s"
        if not self._live:
            stamp += self._left()
        self._console.print(Text(f"[{stamp}] {_CONTROL.sub(' ', text)}"), soft_wrap=True)

    def _left(self) -> str:
        seconds = self.seconds_left()
        if not math.isfinite(seconds):
            return ""
        if seconds < 120:  # an estimate has no tenths
            return f", about {max(0, seconds):.0f} s left"
        return f", about {format_duration(seconds)} left"

    def _status(self) -> Text:
        return Text(f"searching for {time.monotonic() - self._began:.0f} s{self._left()}; Ctrl-C stops", style="dim")
