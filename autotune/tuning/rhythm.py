"""Telling steps from the other gaps between a loader's batches."""

import statistics
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

# The gap after a burst is this many times those within it, and such gaps take this share of the time.
_LONG_RATIO, _LONG_SHARE = 10, 0.75
MOST_BURST = 64
# Waits for another rank's workers come in bursts too, but have whole steps between them.
_MOST_SECONDS_AMONG_PEERS = 0.002


class Rhythm(NamedTuple):
    """A trainer that accumulates gradients may fetch a burst of batches, and only then run them all."""

    usual_gap: float = 0
    burst: int = 1
    least_step: float = 0  # a shorter gap lies within a burst


def rhythm_of(gaps: Collection[float], *, has_peers: bool) -> Rhythm:
    """The longest gap may be a compilation, so it proves nothing."""
    if not gaps:
        return Rhythm()
    usual = statistics.median_low(gaps)
    least_step = max(_LONG_RATIO * usual, statistics.fmean(sorted(gaps)[:-1] or [0]))
    places = [place for place, gap in enumerate(gaps) if gap > least_step]
    if len(places) < 2 or (has_peers and usual > _MOST_SECONDS_AMONG_PEERS):
        return Rhythm(usual)
    burst = statistics.median_low(later - earlier for earlier, later in pairwise(places))
    in_steps = sum(gap for gap in gaps if gap > least_step) - max(gaps)
    if not 1 < burst <= MOST_BURST or in_steps < _LONG_SHARE * (sum(gaps) - max(gaps)):
        return Rhythm(usual)
    return Rhythm(usual, burst, least_step)
