"""Keeping forked guessers from one epoch for the next, which spares a short epoch their start."""

import os
import threading
from dataclasses import dataclass

from autotune.guess.checking import Checker
from autotune.guess.own import InTrainer
from autotune.guess.state import parts
from autotune.guess.state.baseline import Baseline
from autotune.guess.state.opaque import Native
from autotune.loading.processes import Workers

# After a longer pause, a new start costs little in comparison. And the script may be waiting for all its children.
_KEPT_SECONDS = 5.0


@dataclass
class Kept:
    """Idle workers, with what they were started from."""

    workers: Workers
    own: InTrainer
    baseline: Baseline
    checker: Checker

    def fits(self, own: InTrainer) -> bool:
        """Whether workers that started now would be the same."""
        is_same_loader = own.recipe.is_same(self.own.recipe) and own.plan.cache is self.own.plan.cache
        is_alive = all(one.process.is_alive() for one in self.workers.active)
        return is_same_loader and is_alive and own.indices.is_harmless and not self.checker.why_stale()

    def close(self) -> None:
        self.workers.close(lambda: None)


def shows_every_change(baseline: Baseline) -> bool:
    """Where a change may go unseen, the new workers of each epoch are what picks it up."""
    reach = baseline.reach
    return not (reach.very_large or any(reach.of_type(Native)) or any(reach.of_type(parts.Memo)))


class Shelf:
    """Holds one loader's workers for a few seconds. Whichever thread takes them first has them."""

    def __init__(self, *, is_of_use: bool) -> None:
        self.is_of_use = is_of_use  # as far as the last epoch has shown
        self._kept: list[tuple[Kept, threading.Timer]] = []
        self._is_closed = False
        self._pid = os.getpid()

    def put(self, kept: Kept) -> None:
        self.clear()
        if self._is_closed:
            kept.close()
            return
        timer = threading.Timer(_KEPT_SECONDS, self.clear)
        timer.name, timer.daemon = "autotune shelf", True
        self._kept.append((kept, timer))
        timer.start()

    def take(self, own: InTrainer) -> Kept | None:
        """Return the workers, if they can serve this epoch."""
        kept = self._pop()
        if kept is None:
            return None
        self.is_of_use = kept.fits(own)
        if not self.is_of_use:
            kept.close()
            return None
        return kept

    def clear(self) -> None:
        if kept := self._pop():
            kept.close()

    def close(self) -> None:
        """The loader is gone, though an iterator of it may go on."""
        self._is_closed = True
        self.clear()

    def _pop(self) -> Kept | None:
        if os.getpid() != self._pid:
            return None
        try:
            kept, timer = self._kept.pop()
        except IndexError:
            return None
        timer.cancel()
        return kept
