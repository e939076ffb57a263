"""Predicting a setting's speed from what a batch and a step were measured to cost."""

import math
from dataclasses import dataclass, field

from autotune.tuning.measure import Facts, Timing
from autotune.tuning.settings import Settings

# Rough costs of torch's hand-over and of starting workers; they only stand in until a trial has measured them.
_STOCK_SECONDS_PER_BYTE = 0.7e-9
_STOCK_SECONDS_PER_TENSOR = 0.3e-3
_POOLED_SECONDS_PER_BYTE = 0.1e-9
_SECONDS_PER_BATCH = 0.3e-3
_MOST_OUTLIERS = 0.05  # of all batches
# With more of the cores in use, workers' times spread because they wait for one.
_CONTENDED_SHARE = 0.6
# Storage that answers this many times slower than it does to few readers has too many.
_CROWDED = 1.3
# Windows counts CPU time in ticks of 15.6 ms. So many give it to within a twentieth.
_TICKS = 20
# A first window that computed this many times as long as a later one was still faulting its memory in.
_COLD = 1.5
_FORK_SECONDS = 0.03
_SPAWN_SECONDS = 4.0


@dataclass
class Rates:
    """What the trials have shown a step and a load to cost, in seconds for one batch."""

    facts: Facts
    cores: float  # for one rank
    step: float
    step_cpu: float
    reading: float = math.inf  # waiting on storage, which any number of workers can do at once
    load_cpu: float = 0
    slowest_load: float = 0
    has_outliers: bool = False  # batches so slow that an ordinary queue runs dry behind them
    _crowded_reading: dict[int, float] = field(default_factory=dict)  # by the number of workers
    _worker_cpu: dict[str, float] = field(default_factory=dict)
    _receiving: dict[str, float] = field(default_factory=dict)
    _cpu_batches: int = 0
    _loads: list[Timing] = field(default_factory=list)  # the windows in which each worker had a core
    _spawn_seconds: float | None = None  # for each worker

    def learn(self, settings: Settings, timing: Timing) -> None:
        if settings.cache_ram_gb or not timing.load:
            return
        # Waiting for a core looks like waiting for storage, so the least crowded reading is the truest.
        unseen_cpu = self.facts.cpu_tick_seconds / math.sqrt(timing.batches)
        self.reading = min(self.reading, max(0, timing.load - timing.load_cpu - timing.load_queued - unseen_cpu))
        if settings.num_workers * timing.load_cpu <= self.cores * (self.reading + timing.load_cpu):
            self._learn_the_spread(settings, timing)
        if self.load_cpu * self._cpu_batches <= _TICKS * self.facts.cpu_tick_seconds:
            total = self.load_cpu * self._cpu_batches + timing.load_cpu * timing.batches
            self._cpu_batches += timing.batches
            self.load_cpu = total / self._cpu_batches
        elif timing.load_cpu * _COLD + unseen_cpu < self.load_cpu and not self.has_outliers:
            self.load_cpu = timing.load_cpu + unseen_cpu
        if settings.processes:
            self._spawn_seconds = max(0, timing.first_wait - timing.load) / settings.processes or self._spawn_seconds
            family = settings.family
            self._worker_cpu[family] = min(self._worker_cpu.get(family, math.inf), timing.worker_cpu)
            self._receiving[family] = min(self._receiving.get(family, math.inf), timing.wait_cpu)

    def _learn_the_spread(self, settings: Settings, timing: Timing) -> None:
        fills_the_cores = settings.num_workers > 1 and self.busy_share(timing) > _CONTENDED_SHARE
        if not fills_the_cores and timing.load_queued <= timing.load / 4:
            self.slowest_load = max(self.slowest_load, timing.slowest_load)
            self._loads.append(timing)
            self.has_outliers |= timing.as_reading(settings, self.step, timing.period).has_outliers
        waiting = timing.load - timing.load_cpu
        is_crowded = self.reading > 2 * timing.load_cpu and waiting > _CROWDED * self.reading
        if settings.num_workers and is_crowded and not self.has_outliers:
            self._crowded_reading[settings.num_workers] = waiting
        else:  # then fewer readers were only unlucky
            more = self._crowded_reading.items()
            self._crowded_reading = {count: seconds for count, seconds in more if count > settings.num_workers}

    def stalled_period(self, settings: Settings) -> float:
        """Return the period with the waits behind slow batches that outlast the queue, or 0 if none does."""
        if not (self.has_outliers and settings.batches_ahead) or settings.cache_ram_gb:
            return 0
        loads = Timing.pooled(self._loads)
        # As if all of the variance came from batches like the slowest.
        share = min(_MOST_OUTLIERS, (loads.load_deviation / max(self.slowest_load - loads.load, 1e-9)) ** 2)
        stall = share * (self.slowest_load - settings.batches_ahead * self.step)
        if stall <= 0:
            return 0
        return self.step + stall

    def busy_share(self, timing: Timing) -> float:
        """Return the share of the cores that the job used."""
        return (timing.worker_cpu + timing.trainer_cpu) * timing.batches / timing.seconds / self.cores

    @property
    def is_crowded(self) -> bool:
        return bool(self._crowded_reading)

    @property
    def crowded_counts(self) -> list[int]:
        return list(self._crowded_reading)

    def cpu(self, settings: Settings) -> float:
        """Return the CPU time of whatever loads, hand-over included."""
        if not settings.processes:
            return self.load_cpu
        batch = self.facts.batch
        guess = batch.size_bytes * _POOLED_SECONDS_PER_BYTE
        if settings.stock:
            guess = batch.size_bytes * _STOCK_SECONDS_PER_BYTE + batch.tensors * _STOCK_SECONDS_PER_TENSOR
        return self._worker_cpu.get(settings.family, self.load_cpu + guess + _SECONDS_PER_BATCH)

    def load(self, settings: Settings) -> float:
        # More readers than crowded the storage get no more from it in total.
        workers = settings.num_workers
        crowded = [seconds * workers / count for count, seconds in self._crowded_reading.items() if count <= workers]
        return max(filter(math.isfinite, [0, self.reading, *crowded])) + self.cpu(settings)

    def floor(self, settings: Settings) -> float:
        """Return the period that no number of such workers can beat."""
        receiving = 0.0
        if settings.processes:
            receiving = self._receiving.get(settings.family, 0)
        on_all_cores = (self.step_cpu + receiving + self.cpu(settings)) / self.cores
        if settings.collation_queue_size:  # its thread receives during the step
            return max(self.step, on_all_cores)
        return max(self.step + receiving, on_all_cores)

    def period(self, settings: Settings) -> float:
        if not settings.batches_ahead:
            return self.step + self.load(settings)
        if settings.load_between_steps:
            return self.step + max(self.cpu(settings) / self.cores, self.load(settings) / settings.num_workers)
        return max(self.floor(settings), self.load(settings) / max(1, settings.num_workers))

    def period_of(self, settings: Settings, timing: Timing, load_cpu: float) -> float:
        """Return the period that a window of workers would have had, if each load had computed for `load_cpu`."""
        cpu = load_cpu + timing.worker_cpu - timing.load_cpu
        waiting = timing.load - timing.load_cpu - timing.load_queued
        on_all_cores = (timing.trainer_cpu + cpu) / self.cores
        return max(self.step + timing.wait_cpu, (waiting + cpu) / settings.processes, on_all_cores)

    def enough_workers(self, settings: Settings) -> float:
        return self.load(settings) / self.floor(settings)

    def is_hidden(self, settings: Settings) -> bool:
        """Return whether such workers outrun the step by so much that their stockpile cannot flatter them."""
        return self.load(settings) / max(1, settings.num_workers) < self.step / 2 and (
            self.cpu(settings) / self.cores < self.step / 2
        )

    def start_seconds(self, workers: int) -> float:
        if self.facts.start_method == "fork":
            return _FORK_SECONDS * workers
        if self._spawn_seconds:
            return self._spawn_seconds * workers
        return _SPAWN_SECONDS * math.ceil(workers / self.cores)
