"""Telling when a loop makes a new dataset for every pass, and is through each before its probation could pay."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

_LEAST_DATASETS = 8
# Probation takes some 15 ms, and a rehearsal and the first workers ten times that.
_MOST_PASS_SECONDS = 0.25


class FleetingDatasets:
    """Such a pass is left to torch's own iterator, and only timed.

    Which passes those are depends on the machine's speed, and a seeded run must repeat. So after a few new datasets
    that drew nothing, all later ones keep the plain run's draws, whoever loads them.
    """

    def __init__(self) -> None:
        self.is_present = False  # the pass that is under way is one
        self.keeps_plain_draws = False
        self._in_a_row = 0
        self._last: Callable[[], Any] = lambda: None

    def note(self, dataset: Any, *, is_known: bool, last_drew: bool, pass_seconds: float) -> None:
        """A pass begins, and is expected to take that long."""
        if is_known or last_drew or self._last() is dataset:
            self._in_a_row = 0
        else:
            self._in_a_row += 1
        self.keeps_plain_draws |= self._in_a_row > _LEAST_DATASETS
        self.is_present = self._in_a_row > _LEAST_DATASETS and pass_seconds < _MOST_PASS_SECONDS
        with contextlib.suppress(TypeError):
            self._last = weakref.ref(dataset)
