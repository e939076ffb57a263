"""Timing contenders against each other."""

from collections.abc import Callable, Mapping
from functools import partial

from benchmarks.arithmetic import alternating
from benchmarks.contenders import Contender
from benchmarks.processes import isolated

# Takes a contender, the window's seconds and a seed; gives batches per second.
Timer = Callable[[Contender, float, int], float]


def timer_for(workload: str) -> Timer:
    isolated("prepare", workload)
    return partial(isolated, "speed", workload)


def race(timer: Timer, entrants: Mapping[str, Contender], rounds: int, seconds: float) -> dict[str, list[float]]:
    """Each entrant's speed in each round. A round's number seeds its shuffle."""
    speeds: dict[Contender, list[float]] = {contender: [] for contender in entrants.values()}
    for number, contender in alternating(list(speeds), rounds):
        speeds[contender].append(timer(contender, seconds, number))
    return {name: speeds[contender] for name, contender in entrants.items()}
