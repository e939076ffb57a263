"""Keeping forked guessers from one epoch for the next, which spares a short epoch their start.

A worker of the user's that has loaded a batch may differ from a new one in ways that nothing shows. So where those are
restarted each epoch, stand-ins do all the loading, and the user's own wait unused in case a guess is wrong.
"""

import io
import os
import threading
from dataclasses import dataclass
from typing import Any

from autotune.dataset.raw import is_array
from autotune.guess.checking import Checker
from autotune.guess.guessers import Guessers
from autotune.guess.own import InTrainer
from autotune.guess.own_workers import InOwnWorkers
from autotune.guess.state import natives, parts
from autotune.guess.state.baseline import Baseline
from autotune.guess.state.opaque import Native
from autotune.loading.indices import is_harmless_to_copy

# After a longer pause, a new start costs little in comparison. And the script may be waiting for all its children.
_KEPT_SECONDS = 5.0


@dataclass
class Kept:
    """An earlier epoch's guessers, with what they were started from."""

    guessers: Guessers
    own: InTrainer | InOwnWorkers
    checker: Checker

    def fits(self, own: InTrainer | InOwnWorkers) -> bool:
        """Whether workers that started now would be the same."""
        is_same_loader = own.recipe.is_same(self.own.recipe) and own.plan.cache is self.own.plan.cache
        if not (is_same_loader and is_harmless_to_copy(own.recipe.tickets)) or self.checker.why_stale():
            return False
        if not self.guessers.drop_leftovers():
            return False
        if isinstance(self.own, InOwnWorkers):
            return not own.recipe.worker_init_fn and self.own.is_as_at_its_start
        return own.indices.is_harmless

    def close(self) -> None:
        self.guessers.close()
        self.own.close()


def _shows_every_change(baseline: Baseline, checker: Checker) -> bool:
    """Where a change may go unseen, the new workers of each epoch are what picks it up."""
    reach = baseline.reach
    # Clearing a memo that only the workers have filled leaves no sign in the trainer.
    may_have_filled_a_memo = checker.has_changed_the_guessers and any(reach.of_type(parts.Memo))
    has_natives = any(reach.of_type(Native)) or any(map(_hides_its_state, reach.handles.values()))
    return not (reach.very_large or has_natives or may_have_filled_a_memo)


def _hides_its_state(handle: Any) -> bool:
    return not (isinstance(handle, (io.IOBase, *natives.LOCKS)) or is_array(handle) or natives.reader_of(handle))


class Shelf:
    """Holds one loader's workers for a few seconds. Whichever thread takes them first has them."""

    def __init__(self, *, is_of_use: bool) -> None:
        self.is_of_use = is_of_use  # as far as the last epoch has shown
        self._kept: list[tuple[Kept, threading.Timer]] = []
        self._is_closed = False
        self._pid = os.getpid()

    @property
    def is_empty(self) -> bool:
        return not self._kept

    def offer(self, guessers: Guessers, own: InTrainer | InOwnWorkers, checker: Checker) -> bool:
        """Keep them if a later epoch could use them, and return whether they were taken."""
        baseline = guessers.baseline
        is_like_new = isinstance(own, InTrainer) or not (checker.has_changed_the_guessers or baseline.reach.handles)
        if not (is_like_new and own.indices.is_harmless and _shows_every_change(baseline, checker)):
            self.is_of_use = False
            return False
        if own.method != "fork" or not guessers.may_stay:
            return False
        kept_own = own if isinstance(own, InTrainer) else own.set_aside_unused()
        if kept_own:
            self._put(Kept(guessers, kept_own, checker))
        return kept_own is not None

    def _put(self, kept: Kept) -> None:
        self.clear()
        if self._is_closed:
            kept.close()
            return
        timer = threading.Timer(_KEPT_SECONDS, self.clear)
        timer.name, timer.daemon = "autotune shelf", True
        self._kept.append((kept, timer))
        timer.start()

    def take(self, own: InTrainer | InOwnWorkers) -> Kept | None:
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
