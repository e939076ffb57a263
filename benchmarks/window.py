"""Timing one loader. This shares no code with the tuner, which it judges."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# Up to this length, epochs are timed whole. In longer ones a restart is a small share and is left out.
SHORT_EPOCH_BATCHES = 200


def endless(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader


def batches_per_second(
    batches: Iterator[Any],
    step: Callable[[Any], None],
    seconds: float,
    *,
    workers: int,
    stockpile: int,
    epoch_batches: int,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    # Workers deliver in bursts, one batch each, so anything but whole rounds misleads.
    whole = max(workers, 1)
    if epoch_batches <= SHORT_EPOCH_BATCHES:
        whole = epoch_batches
    # As in any `for` loop, a batch lives until the next has come. Freed sooner, a large one is faulted in anew.
    steps = (step(batch) for batch in batches)
    # A slow first step lets a stockpile build up, so the skipping starts after it.
    next(steps)
    start = clock()
    for _ in range(min(stockpile + 1, epoch_batches - 1)):
        next(steps)
    while clock() - start < seconds / 4:
        next(steps)
    start, count = clock(), 0
    while count == 0 or count % whole or clock() - start < seconds:
        next(steps)
        count += 1
    return count / (clock() - start)
