"""A data-parallel job on a machine that exists only as arithmetic."""

import math
import random
from collections import deque
from dataclasses import dataclass

from autotune.tuning.controller import Controller
from autotune.tuning.cost import Cost
from autotune.tuning.limits import Allowed, Room
from autotune.tuning.settings import Settings

FORK, RECEIVING = 0.03, 0.0003


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Seconds for one batch."""

    step: float = 0.02
    reading: float = 0
    cpu: float = 0
    best_readers: float = math.inf
    channels: float = math.inf  # further readers queue
    outliers: float = 0
    hidden: bool = False  # the device runs behind the host, and cannot be asked
    drift: float = 0  # of the step, from second to second
    step_cost_of_workers: float = 0  # by taking its cores
    stall: float = 0  # what workers' restarts add to each wait
    pool_gain: float = 0  # how much faster native threads make one lone worker; 0 without any


class Rank:
    def __init__(self, own, cores, allowed, room, **options):
        self.controller = Controller(own, **options)
        self.cores, self.room = cores, Room(cores=cores, **room)
        self.allowed = Allowed(own=own, least_workers=min(1, own.processes), **{"start_seconds": FORK, **allowed})
        self.free_at, self.coming, self.turn = [], deque(), 0
        self.changes, self.tried = [], {own}

    def load(self, costs, workers, dice):
        reading = costs.reading * max(1, workers / costs.best_readers) ** 2 * max(1, workers / costs.channels)
        runnable = workers * costs.cpu / (costs.cpu + reading or 1)
        size = dice.lognormvariate(0, 0.1) * (10 if dice.random() < costs.outliers else 1)
        settings = self.controller.settings
        if costs.pool_gain and not settings.cap_native_threads:  # they spin on every core, and wait for each other
            load = size * (reading + costs.cpu / costs.pool_gain * (3 * workers - 2))
            cpu = load * self.cores / workers if settings.processes else load
            return load, cpu, cpu * (1 - 1 / self.cores) * bool(settings.processes)
        return size * (reading + costs.cpu * max(1, runnable / self.cores)), size * costs.cpu, 0

    def take(self, now, costs, dice):
        """The wait, and what the batch cost."""
        settings, began = self.controller.settings, now
        workers = max(1, settings.num_workers)
        if self.coming and not settings.batches_ahead:
            self.free_at, self.coming = [], deque()
        now += FORK * max(0, settings.processes - len(self.free_at))
        self.free_at = (self.free_at + [now] * workers)[:workers]
        while len(self.coming) <= settings.batches_ahead:
            self.turn = (self.turn + 1) % workers
            load, *cpu = self.load(costs, workers, dice)
            self.free_at[self.turn] = max(now, self.free_at[self.turn]) + load
            self.coming.append((self.free_at[self.turn], load, cpu))
        ready, load, cpu = self.coming.popleft()
        return max(ready, now) - began + (RECEIVING + costs.stall) * bool(settings.processes), load, cpu

    def count(self, wait, step, load, cpu):
        controller = self.controller
        if controller.window.add(wait, step, Cost(load, cpu[0], cpu[1])):
            reading = controller.window.reading(math.inf, 0, 0, has_peers=controller.has_peers)
            self.changes += filter(None, [controller.conclude(reading, self.allowed, self.room)])
            self.tried.add(controller.settings)


def simulate(costs_at, seconds=60, *, cores=2, ranks=1, own=None, fixed=False, seed=0, allowed=(), room=(), **options):
    """The ranks, and the time at which each step ended."""
    dice, now, ends, device_free_at, pace = random.Random(seed), 0.0, [], 0.0, {}
    own = own or Settings()
    job = [Rank(own, cores / ranks, dict(allowed), dict(room), ranks=ranks, **options) for _ in range(ranks)]
    while now < seconds:
        costs = costs_at(now) if callable(costs_at) else costs_at
        taken = [rank.take(now, costs, dice) for rank in job]
        loaded_at = now + max(wait for wait, _, _ in taken)
        step = (
            costs.step * dice.lognormvariate(0, 0.03) * pace.setdefault(int(now), dice.lognormvariate(0, costs.drift))
        )
        step += costs.step_cost_of_workers * bool(job[0].controller.settings.processes)
        end = max(loaded_at, device_free_at) if costs.hidden else loaded_at + step
        device_free_at = end + step
        for rank, (wait, load, cpu) in zip(job, taken, strict=True) if not fixed else ():
            rank.count(wait, end - now - wait, load, cpu)
        ends.append(now := end)
    return job, ends
