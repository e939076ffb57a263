"""How much slower a load is while its calls are followed. That is the cache's cost, and not the plain run's."""

import time
from collections.abc import Callable

from autotune.cache.effects import SECONDS_A_CALL, Conduct
from autotune.dataset.contents import Opaque

_NOTABLE_SHARE = 0.05


class Slowdown(Opaque):
    """Measures it for one function or dataset in this process, by loading once more without watching."""

    def __init__(self) -> None:
        self._loads = self._due = 0
        self._plain_share = 1.0

    def watching_seconds(
        self, conduct: Conduct, load: Callable[[], object], may_repeat: Callable[[], bool] = lambda: True
    ) -> float:
        """Return the part of that load's CPU time that went on watching."""
        if conduct.followed_calls * SECONDS_A_CALL <= _NOTABLE_SHARE * conduct.cpu_seconds or not conduct.cpu_seconds:
            return 0
        if self._loads == self._due and may_repeat():  # the first ones are also traced
            self._due = 8 * (self._loads + 1)
            began = time.thread_time()
            load()
            self._plain_share = min(1, (time.thread_time() - began) / conduct.cpu_seconds)
        self._loads += 1
        return conduct.cpu_seconds * (1 - self._plain_share)
