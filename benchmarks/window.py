"""Timing one loader. This shares no code with the tuner, which it judges."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

# Up to this length, epochs are timed whole. In longer ones a restart is a small share and is left out.
SHORT_EPOCH_BATCHES = 200


@dataclass(frozen=True)
class Window:
    seconds: float
    skipped_batches: int
    warm_up_seconds: float
    whole_batches: int  # the window holds a multiple of this


def plan_window(seconds: float, *, workers: int, stockpile: int, epoch_batches: int, cached: bool) -> Window:
    if cached:
        return Window(seconds, epoch_batches, 0, epoch_batches)
    # Workers deliver in bursts, one batch each, so anything but whole rounds misleads.
    whole = epoch_batches if epoch_batches <= SHORT_EPOCH_BATCHES else max(workers, 1)
    return Window(seconds, min(stockpile + 2, epoch_batches), seconds / 4, whole)


def endless(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader


def batches_per_second(
    batches: Iterator[Any], step: Callable[[Any], None], window: Window, clock: Callable[[], float] = time.perf_counter
) -> float:
    # A slow first step lets a stockpile build up, so the skipping starts after it.
    step(next(batches))
    start = clock()
    for batch in itertools.islice(batches, window.skipped_batches - 1):
        step(batch)
    while clock() - start < window.warm_up_seconds:
        step(next(batches))
    start, count = clock(), 0
    while count == 0 or count % window.whole_batches or clock() - start < window.seconds:
        step(next(batches))
        count += 1
    return count / (clock() - start)
