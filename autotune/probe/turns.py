"""When a rank may do its periodic work, so that all ranks do theirs during the same step."""

import math
import time


def next_turn(gap_seconds: float) -> float:
    """Return the time, by `perf_counter`, for work that should come at most once in `gap_seconds` on average.

    Every rank waits for the slowest at each step, so stalls at different moments would add up. Turns lie on a grid of
    the wall clock, which ranks share. Its spacing is a power of two, so a rarer turn always falls on a commoner one.
    """
    spacing: float = 2.0 ** math.ceil(math.log2(max(gap_seconds, 1e-6)))
    return time.perf_counter() + spacing - time.time() % spacing
