"""When each batch reaches the trainer, given what batches cost. It shares no formula with the search's own rates."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

from autotune.tuning.settings import Settings

_FORK_SECONDS = 0.012
# Each runnable worker beyond the cores, as a share of them, makes all CPU work this much dearer.
_SWITCHING_COST = 0.04


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Seconds for one batch."""

    cores: int
    step: float
    step_cpu: float = 0
    runs_behind: bool = False  # the host only launches a step, and goes on while the device works
    reading: float = 0
    cpu: float = 0
    sending: float = 0  # a stock worker's hand-over
    receiving: float = 0  # and the trainer's side of it
    spread: float = 0.15  # of one batch's cost, as a logarithm
    outlier_share: float = 0  # of batches that take ten times as long
    best_readers: float = math.inf  # storage delivers less in total to more
    batch_bytes: int = 1_000_000
    epoch_batches: int = 5000


def deliveries(
    costs: Costs, settings: Settings, dice: random.Random, slowdown: float = 1, *, later_epoch: bool = False
) -> Iterator[tuple[float, float, float]]:
    """For each batch of an endless epoch: when its step begins, how long the trainer waited, and its relative cost."""
    workers, depth = max(1, settings.num_workers), settings.batches_ahead
    sending, receiving = hand_over(costs, settings)
    reading = costs.reading * max(1, workers / costs.best_readers) ** 2
    cpu = (costs.cpu + sending) * slowdown
    runnable = workers * cpu / (cpu + reading or 1)
    cpu *= 1 + _SWITCHING_COST * max(0, runnable / costs.cores - 1)
    forks = settings.processes > 0 and not (later_epoch and settings.persistent_workers)
    free_at = [_FORK_SECONDS * (number + 1) * forks for number in range(workers)]
    delivered: list[float] = []
    cores_free_at, device_free_at, trainer_free_at = 0.0, 0.0, free_at[-1]
    while True:
        number = len(delivered)
        size = dice.lognormvariate(-(costs.spread**2) / 2, costs.spread)
        if dice.random() < costs.outlier_share:
            size *= 10
        asked_at = 0.0
        if not depth:
            asked_at = trainer_free_at
        elif number >= depth:
            asked_at = delivered[number - depth]
        began = max(asked_at, free_at[number % workers])
        work = cpu * size + receiving + costs.step_cpu * slowdown
        cores_free_at = max(cores_free_at, asked_at) + work / costs.cores
        ready = max(began + (reading + cpu) * size, cores_free_at if depth else 0)
        free_at[number % workers] = ready
        in_queue = settings.collation_queue_size > 0
        delivered.append(max(ready + receiving * in_queue, trainer_free_at) + receiving * (not in_queue))
        began = max(delivered[-1], device_free_at)
        yield began, delivered[-1] - trainer_free_at, size
        device_free_at = began + costs.step * (slowdown if costs.step_cpu else 1)
        trainer_free_at = device_free_at
        if costs.runs_behind:
            trainer_free_at = began + costs.step_cpu


def hand_over(costs: Costs, settings: Settings) -> tuple[float, float]:
    if not settings.processes:
        return 0, 0
    if settings.stock:
        return costs.sending, costs.receiving
    return 0.15 * costs.sending, 0.15 * costs.receiving


def true_speed(costs: Costs, settings: Settings) -> float:
    """Batches per second over whole epochs, free of drift."""
    dice, seconds, batches = random.Random(0), 0.0, 0
    while batches < 4000:
        times = deliveries(costs, settings, dice, later_epoch=True)
        seconds += [next(times) for _ in range(costs.epoch_batches)][-1][0] + costs.step
        batches += costs.epoch_batches
    return batches / seconds
