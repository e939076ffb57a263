"""The time that loading takes, split by where it goes."""

import operator
from typing import NamedTuple


class Cost(NamedTuple):
    """What loading one batch took, wherever that ran, or the sum over several."""

    seconds: float = 0
    cpu_seconds: float = 0
    native_seconds: float = 0  # on a core, in threads that libraries run while they load
    refault_seconds: float = 0  # of the CPU time, what a pooled worker would not spend
    queued_seconds: float = 0  # of `seconds`, what a worker waited for a core
    pool_seconds: float = 0  # of the CPU time, what the trainer waited for its native threads

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*map(operator.add, self, other))
