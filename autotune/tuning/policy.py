"""What to try next on a loader, given what it has done so far."""

import itertools
import math
from collections.abc import Iterator, Sequence

from autotune.tuning.limits import MOST_WORKERS_ON_FEW_CORES, Allowed, Room
from autotune.tuning.reading import LEAST_CURABLE_SECONDS, Reading
from autotune.tuning.settings import Settings

# One step goes at most this far, since storage may serve many readers worse than few.
_GROWTH, _FIRST_STEP_WORKERS = 4, 16
# Workers that only just keep up never refill their queues after a slow batch.
_HEADROOM = 1.15
_FULL_SHARE = 0.85
_CROWDED = 1.3
_WORTH_TRYING = 0.97
_DEAR_RESTART_SHARE, _RESTARTS_SHARE_OF_WAIT = 0.03, 0.25
_DEEPEST_PREFETCH = 16
_QUEUE_SIZE = 2
# Giving a large batch's pages back to the kernel, which the step pays for unless the batch is in a pooled buffer.
_FREEING_SECONDS_PER_BYTE = 0.1e-9
# A step has several threads from this many busy cores, and leaves workers too little from this share of all.
_PARALLEL_CORES, _GREEDY_SHARE = 1.1, 0.6
# Of a step. Less computing than this for a batch hardly disturbs it, and a shorter wait is worth no more workers.
_SLIGHT_SHARE = 0.1


def propose(history: Sequence[Reading], allowed: Allowed, room: Room) -> Settings | None:
    """`history` ends with the settings in use. None if nothing that is untried looks better."""
    present, tried = history[-1].settings, {reading.settings for reading in history}
    for idea in _Ideas(history, allowed, room):
        settings = room.trimmed(idea, present, allowed.worker_step)
        if settings not in tried and allowed.permits(settings) and room.fits(settings, present):
            return settings
    return None


def untried_caps(history: Sequence[Reading], allowed: Allowed) -> list[Settings]:
    """Settings under which native threads were busy, with those capped. The latest first."""
    tried = {one.settings for one in history}
    capped = [one.settings.updated(cap_native_threads=True, stock=False) for one in history if one.has_busy_pools]
    return [one for one in reversed(capped) if one not in tried and allowed.permits(one)]


def cores_are_full(reading: Reading, cores: float) -> bool:
    return reading.load_cpu + reading.other_cpu > _FULL_SHARE * cores * reading.period


def competes_with_the_step(reading: Reading) -> bool:
    """Whether loading computes, beside a step whose threads all stall when a worker takes the core of one."""
    return reading.step_cores > _PARALLEL_CORES and reading.load_cpu > _SLIGHT_SHARE * reading.step


def is_wait_hidden(history: Sequence[Reading], cores: float) -> bool:
    """Whether a trial ended much waiting, with cores to spare, and yet the job ran no faster."""
    now = history[-1]
    fed = [one for one in history if one.wait < now.wait / 4 and not cores_are_full(one, cores)]
    return now.wait > now.step and any(_WORTH_TRYING < one.period / now.period < 1.15 for one in fed)


def is_storage_saturated(history: Sequence[Reading], cores: float) -> bool:
    """Whether half as many workers again, which mostly waited, delivered no more."""
    waiting = [one for one in history if one.load_cpu < one.load / 2 and not cores_are_full(one, cores)]
    now = history[-1]
    if now not in waiting or now.has_outliers or now.supply < _FULL_SHARE * now.period:
        return False
    return any(
        more.settings.processes >= 1.5 * max(1, fewer.settings.processes) and more.supply > 0.9 * fewer.supply
        for fewer, more in itertools.permutations(waiting, 2)
    )


class _Ideas:
    """The most promising first."""

    def __init__(self, history: Sequence[Reading], allowed: Allowed, room: Room) -> None:
        self._now = now = history[-1]
        if now.settings.cap_native_threads:
            self._caps = []
        else:
            self._caps = untried_caps(history, allowed)
        self._is_capping = now.settings.cap_native_threads
        if not now.settings.processes:
            self._is_capping = allowed.capping and any(one.has_busy_pools for one in history)
        # Workers whose threads fought each other say nothing about those that don't.
        history = [one for one in history if not (self._is_capping and one.has_busy_pools)]
        self._history, self._allowed, self._room = history, allowed, room
        self._step = max(min(one.step_alone or one.step for one in history), LEAST_CURABLE_SECONDS)
        if not any(one.settings.processes for one in history):
            self._step = max(self._step / 2, self._step - room.batch_bytes * _FREEING_SECONDS_PER_BYTE)
        self._is_full = cores_are_full(now, room.cores)
        least_reading = min(max(0, reading.load - reading.load_cpu) for reading in history)
        # Waiting for a core looks like waiting for storage.
        if self._is_full:
            self._load = now.load_cpu + least_reading
        else:
            self._load = max(now.load, now.load_cpu)
        # A short reading may have met none of the slow batches.
        worst = max((one for one in history if one.has_outliers), key=lambda one: one.batches, default=now)
        self._has_outliers, self._slowest = worst.has_outliers and not self._is_full, worst.slowest_load
        if worst.load and not self._is_full:
            self._spread = worst.load_deviation / worst.load
        else:
            self._spread = 0
        if self._has_outliers:
            self._load = max(self._load, worst.load)
        # More than one core in the trainer is mostly OpenMP threads spinning, which give way.
        self._cpu_floor = (
            min(now.other_cpu, now.period if now.settings.processes else now.step) + now.load_cpu
        ) / room.cores

    def __iter__(self) -> Iterator[Settings]:
        now, present = self._now, self._now.settings
        if now.is_starved or self._is_full:
            yield from self._caps
            yield from self._more_when_capped()
        competes = self._allowed.between_steps and any(map(competes_with_the_step, self._history))
        if competes and self._leaves_no_cores:
            yield self._between_steps()
            if present.load_between_steps:
                return
        if now.is_starved and not now.lacks_workers:
            yield from self._leaner()
        # Loading can also hide in the step, by taking its core or the GIL.
        slows_the_step = present != self._allowed.own and now.step > 1.1 * self._step + LEAST_CURABLE_SECONDS
        if now.is_starved or (slows_the_step and now.step_alone is None):
            yield from self._faster()
        if competes and present.processes and (now.is_starved or slows_the_step):
            yield self._between_steps()
        if not now.is_starved:
            yield from self._leaner()
        if self._allowed.pinning:
            yield present.updated(pin_memory=True, stock=False)

    @property
    def _leaves_no_cores(self) -> bool:
        """Whether the step does. It must also be the cores that loading needs, and not the storage."""
        step_cores = max(one.step_cores for one in self._history)
        reading = min(max(0, one.load - one.load_cpu) for one in self._history)
        is_computing = self._is_full or reading < self._now.load_cpu
        return step_cores > _GREEDY_SHARE * self._room.cores and is_computing

    def _between_steps(self) -> Settings:
        """A worker for each core, unless fewer make the wait slight."""
        allowed = self._allowed
        count = min(self._room.cores, self._now.load_cpu / (_SLIGHT_SHARE * self._step), allowed.epoch_batches)
        count = max(2, allowed.least_workers, min(round(count), allowed.most_workers))
        return self._workers(int(count)).updated(load_between_steps=True, collation_queue_size=0)

    def _more_when_capped(self) -> Iterator[Settings]:
        """Native threads that did useful work leave their cores to more workers."""
        capped = [one for one in self._history if one.settings.cap_native_threads]
        if capped and self._now.has_busy_pools:
            best = min(capped, key=lambda one: one.period)
            ideas = _Ideas([*(one for one in self._history if one is not best), best], self._allowed, self._room)
            yield from (one for one in ideas._faster() if one.processes > best.settings.processes)

    def _faster(self) -> Iterator[Settings]:
        now, present, allowed = self._now, self._now.settings, self._allowed
        queue = Settings(collation_queue_size=_QUEUE_SIZE, pin_memory=present.pin_memory, stock=False)
        queue_may_pay = max(self._step, self._load) < _WORTH_TRYING * now.period and allowed.epoch_batches > 1
        queue_may_pay &= allowed.burst <= _QUEUE_SIZE
        restarts_are_dear = allowed.restart_seconds(present) > _DEAR_RESTART_SHARE * allowed.epoch_batches * now.period
        # A new worker's first batch computes twice as long, as it touches every page for the first time.
        restart_wait = (allowed.restart_seconds(present) + now.load_cpu) / allowed.epoch_batches
        if allowed.may_persist and restart_wait > max(
            _DEAR_RESTART_SHARE * now.period, _RESTARTS_SHARE_OF_WAIT * now.wait
        ):
            yield self._workers(present.num_workers).updated(persistent_workers=True)
        if present.stock and present.processes >= self._room.cores and now.load_cpu > now.load / 2:
            yield present.updated(stock=False)  # no more would get a core, and pooling restarts nothing
        # The queue is too short to cover for a slow batch.
        if queue_may_pay and ((self._load <= self._step and not self._has_outliers) or restarts_are_dear):
            yield queue
        # Storage that answers many readers more slowly has its best throughput with fewer.
        crowding, below = 1.0, [one for one in self._history if one.settings.num_workers < present.num_workers]
        if below and not (self._has_outliers or self._is_full):
            nearest = max(below, key=lambda one: one.settings.num_workers)
            if (reading := nearest.load - nearest.load_cpu) > now.load_cpu:
                crowding = max(1, (now.load - now.load_cpu) / reading)
        fewer = self._workers(self._untried(round(present.num_workers / math.sqrt(crowding))))
        if crowding > _CROWDED:
            yield fewer
        count = self._untried(self._enough_workers())
        if self._forecast(count) < _WORTH_TRYING * now.period and count != present.num_workers:
            yield self._workers(count, "thread")
            yield self._workers(count)
        if present.num_workers:
            if crowding > 1.1:
                yield fewer
            yield from self._smoother()
        if self._is_full and present.num_workers > self._room.cores:
            yield self._workers(self._untried(max(count, round(self._room.cores))))
        if queue_may_pay:
            yield queue
        if allowed.restart_seconds(present) > now.load * allowed.epoch_batches:
            yield allowed.own.updated(pin_memory=present.pin_memory)

    def _smoother(self) -> Iterator[Settings]:
        """As many workers, better used."""
        now, present = self._now, self._now.settings
        yield (same := self._workers(present.num_workers, present.worker_kind))
        has_slack = now.supply < _FULL_SHARE * (now.period - now.start_wait) and not self._is_full
        if has_slack and present.batches_ahead < self._allowed.epoch_batches and not now.waits_only_at_starts:
            if present.processes and self._allowed.unpacking and now.wait < now.step:  # that may be the wait
                yield same.updated(collation_queue_size=_QUEUE_SIZE)
            yield same.updated(prefetch_factor=min(_DEEPEST_PREFETCH, 4 * (present.prefetch_factor or 1)))

    def _leaner(self) -> Iterator[Settings]:
        present, own = self._now.settings, self._allowed.own
        if present.processes <= own.processes or self._now.step > 1.1 * (self._now.step_alone or math.inf):
            return
        if not own.processes and self._load < 0.01 * self._step:
            yield own.updated(pin_memory=present.pin_memory)
        count = self._untried(max(own.processes, self._enough_workers()))
        if count <= 0.7 * present.processes or count <= min(0.9 * present.processes, present.processes - 2):
            yield self._workers(count)

    def _enough_workers(self) -> int:
        allowed, present, load = self._allowed, self._now.settings, self._load
        count = min(
            math.ceil(load * (_HEADROOM + self._spread / 2) / self._step),
            math.ceil(load / max(self._cpu_floor, 1e-9) - 0.25),
            max(_GROWTH * present.num_workers, _FIRST_STEP_WORKERS, math.ceil(self._room.cores)),
            max(MOST_WORKERS_ON_FEW_CORES, 2 * self._room.cores),
            allowed.epoch_batches,
        )
        are_restarted = allowed.forks and allowed.are_restarted(self._workers(present.num_workers + 1))
        if are_restarted and math.isfinite(allowed.epoch_batches):
            # Where starting one more costs an epoch as much as it saves.
            count = min(count, round(math.sqrt(load * allowed.epoch_batches / allowed.start_seconds)))
        return int(max(1, allowed.least_workers, min(count, allowed.most_workers)))

    def _untried(self, count: int) -> int:
        """Stop halfway to a count that has already lost."""
        present = self._now.settings.num_workers
        low, high = sorted((present, count))
        counts = {one.settings.processes for one in self._history if not one.settings.stock} - {0, present}
        if not present or not (between := [one for one in counts if low <= one <= high]):
            return max(1, count)
        halfway = present + int((min(between, key=lambda one: abs(one - present)) - present) / 2)
        if abs(halfway - present) > 0.1 * present:
            return halfway
        return present

    def _forecast(self, count: int) -> float:
        steady = max(self._load / count, self._cpu_floor, self._step + LEAST_CURABLE_SECONDS)
        restart = self._allowed.restart_seconds(self._workers(count)) + self._load
        return steady + restart / self._allowed.epoch_batches

    def _workers(self, count: int, kind: str = "process") -> Settings:
        allowed, present, prefetch = self._allowed, self._now.settings, self._now.settings.prefetch_factor or 2
        step = allowed.worker_step
        count += -count % step
        if count > max(step, min(allowed.most_workers, allowed.epoch_batches)):
            count -= step
        # Batches arrive in order, so those behind the slowest must cover for it.
        needed = min(_DEEPEST_PREFETCH, 2 * self._slowest / max(count * self._step, self._load))
        needed = min(needed, allowed.epoch_batches / count)  # nothing is loaded ahead of the next epoch
        while allowed.prefetch and self._has_outliers and prefetch < needed:
            prefetch *= 2
        if allowed.prefetch:
            prefetch = max(prefetch, min(_DEEPEST_PREFETCH, math.ceil(allowed.burst / max(1, count))))
        persists = allowed.own.persistent_workers or (allowed.may_persist and present.persistent_workers)
        return present.updated(
            num_workers=count,
            prefetch_factor=prefetch,
            persistent_workers=persists or not (allowed.forks or kind == "thread"),
            collation_queue_size=present.collation_queue_size if present.processes and kind == "process" else 0,
            worker_kind=kind,
            cap_native_threads=self._is_capping,
            load_between_steps=False,
            stock=False,
        )
