"""The search's `Measure`, on a simulated clock with noise and drift."""

import math
import random
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

from autotune.findings.finding import Finding
from autotune.tuning.measure import BatchShape, Check, Facts, OtherLoader, OutOfTime, Timing, Window
from autotune.tuning.settings import Settings
from tests.simulation.queueing import Costs, deliveries, hand_over

_LAUNCH_SECONDS = 3.0
_DRIFT_MEMORY_SECONDS = 20.0
_BASE_BYTES = 500_000_000


class SimulatedMeasure:
    def __init__(self, costs: Costs, seed: int, *, noise: float = 0.03, drift: float = 0.08, **facts: object) -> None:
        self.deadline = math.inf
        self.launches = 0
        self.launch_seconds = _LAUNCH_SECONDS
        self.most_batches: int | None = None
        self.windows: list[Window] = []
        self.veto_for: Callable[[Settings], Finding | None] = lambda settings: None
        self.draws_randomly = False
        self.costs = costs
        self._dice = random.Random(seed)
        self._noise, self._drift = noise, drift
        self._level = self._dice.gauss(0, drift)
        self._clock = 0.0
        shape = BatchShape(costs.batch_bytes, 2, costs.batch_bytes, costs.batch_bytes, "list")
        rough = costs.step + costs.reading + costs.cpu
        summary = {"samples": 8 * costs.epoch_batches, "batch_size": 8}
        self.facts = Facts(
            own=Settings(), summary=summary, epoch_batches=costs.epoch_batches, batch_seconds=rough, batch=shape
        )
        self.facts = replace(self.facts, **{"device": "cuda" if costs.runs_behind else "cpu", **facts})  # type: ignore[arg-type]

    def now(self) -> float:
        return self._clock

    def _pass(self, seconds: float) -> None:
        self._clock = min(self._clock + seconds, max(self._clock, self.deadline))
        if self._clock >= self.deadline:
            raise OutOfTime
        kept = math.exp(-seconds / _DRIFT_MEMORY_SECONDS)
        self._level = kept * self._level + self._dice.gauss(0, self._drift * math.sqrt(1 - kept**2))

    def launch(self, settings: Settings | None = None, why: str = "") -> Facts:
        self.launches += 1
        self._pass(_LAUNCH_SECONDS + 2 * self.facts.batch_seconds)
        return self.facts

    def other_loaders(self) -> tuple[OtherLoader, ...]:
        return self.facts.other_loaders

    def check(self, settings: Settings, reference: Settings) -> Check:
        self._pass(0.3)
        return Check(self.veto_for(settings), self.draws_randomly, sample_bytes=self.costs.batch_bytes // 8)

    def costs_of(self, window: Window) -> Costs:
        missed = 0 if window.replay else 1 - window.cache_hit_share
        return replace(self.costs, reading=self.costs.reading * missed, cpu=self.costs.cpu * missed)

    def time(self, window: Window) -> Timing:
        self.windows.append(window)
        settings, costs = Settings() if window.replay else window.settings, self.costs_of(window)
        slowdown = math.exp(self._level)
        times = deliveries(costs, settings, self._dice, slowdown)
        warm = [next(times) for _ in range(window.warm + 1)]
        lead = 0 if window.whole_epochs else warm[-1][0]
        batches, waited, seconds, sizes = 0, 0.0, 0.0, []
        if window.whole_epochs:
            times = deliveries(costs, settings, self._dice, slowdown, later_epoch=True)
        while batches < window.batches and (seconds < window.give_up_seconds or batches % max(1, settings.num_workers)):
            delivered, wait, size = next(times)
            sizes.append(size)
            batches, waited, seconds = batches + 1, waited + wait, delivered - lead
        luck = self._dice.lognormvariate(0, self._noise)
        self._pass(max(0, lead) + seconds * (1 + window.whole_epochs) + 0.003 * settings.processes)
        sending, receiving = hand_over(costs, settings)
        cpu = costs.cpu * slowdown * luck
        reading = costs.reading * max(1, settings.num_workers / costs.best_readers) ** 2
        stretch = fmean(sizes)
        return Timing(
            batches=batches,
            seconds=seconds * luck,
            wait=waited / batches * luck,
            wait_cpu=receiving,
            trainer_cpu=costs.step_cpu + receiving + (0 if settings.processes else cpu),
            load=(reading * luck + cpu) * stretch,
            load_squared=(reading * luck + cpu) ** 2 * fmean(size**2 for size in sizes),
            load_cpu=cpu * stretch,
            slowest_load=(reading * luck + cpu) * max(sizes),
            worker_cpu=(cpu + sending * slowdown) * stretch * bool(settings.processes),
            start_seconds=lead,
            stop_seconds=0.003 * settings.processes,
            batch=self.facts.batch,
            arrived_pinned=settings.pin_memory and (self.facts.batch.torch_can_pin or not settings.stock),
            free_vram_share=self.facts.free_vram_share,
            ram_bytes=_BASE_BYTES + settings.batches_ahead * costs.batch_bytes,
            idle_ram_bytes=_BASE_BYTES,
        )
