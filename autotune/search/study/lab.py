"""Timing and checking settings, and remembering what came of it."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from autotune.model.measure import Check, Facts, LaunchTooShort, Measure, Timing, TrialFailed, Veto, Window
from autotune.model.memory import Forecast
from autotune.model.settings import LEAST_FREE_VRAM_SHARE, Settings
from autotune.model.speed import Rates
from autotune.model.vetoes import Vetoes
from autotune.search.study.options import Options, Resources
from autotune.search.study.windows import plan_window, seconds_per_batch

SCREEN_SECONDS = 0.4
# A window that takes this many times as long as planned has lost.
_GIVE_UP_FACTOR = 2.0
# A window must meet several of the slow batches to be fair.
_OUTLIER_BATCHES, _MOST_LONGER_FOR_OUTLIERS = 100, 8
_CROWDED_ROUNDS = 4
_CHEAP_WARM_UP_SECONDS = 0.75
# Such batches take a further round to touch all the memory that they will go on using.
_LARGE_BATCH_BYTES = 1_000_000


@dataclass(frozen=True)
class Reading:
    window: Window
    timing: Timing
    period: float  # seconds a batch, over a whole epoch
    cost_seconds: float  # what taking this reading cost the search


class Lab:
    def __init__(
        self, measure: Measure, facts: Facts, resources: Resources, options: Options, say: Callable[[str], None]
    ) -> None:
        self.measure = measure
        self.facts = facts
        self.options = options
        self.say = say
        self.baseline = facts.own
        self.epoch_batches = facts.epoch_batches
        self.rates = Rates(facts, resources.cores / facts.ranks_on_node, facts.batch_seconds, 0)
        self.forecast = Forecast(facts, resources, 0, facts.batch, facts.other_loaders)
        self.vetoes = Vetoes()
        self.lucky: set[Settings] = set()  # their readings flatter them
        self.skipped: dict[Settings, Veto] = {}  # by the memory forecast
        self.readings: dict[Settings, list[Reading]] = defaultdict(list)
        self.ceiling: Timing | None = None
        self.free_vram_share = facts.free_vram_share
        self.draws_randomly = False
        self.unchecked: dict[str, None] = {}
        self.cache_needs_bytes = 0
        self.check_seconds = 0.0
        self._checked: dict[Settings, Veto | None] = {}

    @property
    def may_pin(self) -> bool:
        if not self.facts.can_pin or self.options.pin_memory == "never":
            return False
        has_headroom = (self.free_vram_share or 0) >= LEAST_FREE_VRAM_SHARE
        return self.options.pin_memory == "allow" or not self.facts.vram_can_spill or has_headroom

    def period(self, settings: Settings) -> float:
        readings = self.readings[settings]
        batches = sum(reading.timing.batches for reading in readings)
        return sum(reading.period * reading.timing.batches for reading in readings) / batches

    def timed(self) -> list[Settings]:
        """Those that are still eligible."""
        return [
            settings
            for settings, readings in self.readings.items()
            if readings and (settings == self.baseline or not (settings in self.lucky or self.objection(settings)))
        ]

    def objection(self, settings: Settings) -> Veto | None:
        """What is known against a setting without running it."""
        if settings.pin_memory and self.facts.can_pin and not self.may_pin and not self._is_forced_to_pin(settings):
            return Veto("pinning is ruled out", "", "pinning")
        return self.vetoes.against(settings) or self.forecast.veto(settings)

    def _is_forced_to_pin(self, settings: Settings) -> bool:
        constrain = self.options.constrain
        return constrain is not None and constrain(settings.updated(pin_memory=False)).pin_memory

    def attempt(self, settings: Settings) -> float | None:
        """The period of a setting that passes every check, or None."""
        if self.objection(settings) or not self.verify(settings):
            return None
        try:
            reading = self.time(settings, SCREEN_SECONDS, may_give_up=True)
        except TrialFailed as failure:
            self.reject(settings, failure.veto)
            return None
        pins_nothing = settings.pin_memory and self.facts.can_pin and not reading.timing.arrived_pinned
        if pins_nothing and not self._is_forced_to_pin(settings):
            batch_type = reading.timing.batch.type_name
            fix = f"Give {batch_type} a pin_memory() method; the `pipeline` answer pins it without one."
            self.reject(settings, Veto(f"batches of type {batch_type} did not arrive pinned", fix, "pinning"))
            return None
        self.say(f"{settings.describe()}: {1 / reading.period:.1f} batches/s")
        return reading.period

    def reject(self, settings: Settings, veto: Veto) -> None:
        self.vetoes.add(settings, veto)
        self.say(f"{settings.describe()}: rejected, {veto.cause}")

    def verify(self, settings: Settings) -> bool:
        """Run the data checks for this kind of setting, once."""
        kind = self._kind_of(settings)
        if kind not in self._checked:
            is_baseline = kind == self._kind_of(self.baseline)
            self._checked[kind] = None if is_baseline else self._check(kind)
            if veto := self._checked[kind]:
                self.reject(settings, veto)
        return self._checked[kind] is None

    def _kind_of(self, settings: Settings) -> Settings:
        # How a stream is split depends on the exact count; for a map-style dataset two workers stand for any.
        workers = settings.num_workers if self.facts.is_stream else 2 * bool(settings.num_workers)
        return settings.updated(
            num_workers=workers,
            prefetch_factor=2,
            pin_memory=False,
            cache_ram_gb=0,
            collation_queue_size=int(settings.collation_queue_size > 0 and not workers),
            stock=settings.stock or not settings.batches_ahead,
        )

    def _check(self, kind: Settings) -> Veto | None:
        try:
            check = self.check(kind, self._kind_of(self.baseline))
        except TrialFailed as failure:
            is_general = kind.processes and not self.facts.is_stream and failure.veto.scope == "this_many"
            return replace(failure.veto, scope="processes") if is_general else failure.veto
        if not check.veto and kind.family == "queue" and self.draws_randomly and not self.options.threads:
            return Veto(
                "the dataset draws from the global random generators, so with a loading thread a seeded run "
                "would not repeat",
                "Pass --threads if that is acceptable.",
                "queue",
            )
        return check.veto

    def check(self, settings: Settings, reference: Settings) -> Check:
        began = self.measure.now()
        check = self.measure.check(settings, reference)
        self.check_seconds += self.measure.now() - began
        self.draws_randomly |= check.draws_randomly
        self.epoch_batches = self.epoch_batches or check.epoch_batches
        self.unchecked |= dict.fromkeys(check.unchecked)
        return check

    def time(
        self, settings: Settings, seconds: float, *, may_give_up: bool = False, quick: bool = False, cold: bool = False
    ) -> Reading:
        """`quick` does not wait out the stockpile; `cold` times a cache's first epoch, and is not remembered."""
        hit_share = 0 if cold else self.cache_share(settings)
        period = self.period(settings) if self.readings.get(settings) else self._expected_period(settings, hit_share)
        if self.rates.has_outliers and not quick:
            seconds = max(seconds, min(_OUTLIER_BATCHES * self.rates.step, _MOST_LONGER_FOR_OUTLIERS * seconds))
        if self.rates.is_crowded and not quick:  # the slowest reader sets a round's time, so one round says little
            seconds = max(seconds, _CROWDED_ROUNDS * settings.num_workers * self.rates.step)
        began = self.measure.now()
        give_up_seconds = _GIVE_UP_FACTOR * max(seconds, 4 * period) if may_give_up else math.inf
        # A full warm-up also lets workers touch their memory, so it is skipped only where it is dear.
        is_dear = settings.batches_ahead * period > _CHEAP_WARM_UP_SECONDS
        stockpile_matters = not (quick or (is_dear and self.rates.is_hidden(settings)))
        window, timing = self._run(
            lambda: replace(
                self._plan(settings, period, seconds, stockpile_matters=stockpile_matters),
                cache_hit_share=hit_share,
                give_up_seconds=give_up_seconds,
            )
        )
        period = seconds_per_batch(window, timing, self.rates.step, self.epoch_batches)
        reading = Reading(window, timing, period, self.measure.now() - began)
        if not cold:
            self.readings[settings].append(reading)
            self.rates.learn(settings, timing)
            if self.forecast.base_bytes:
                self.forecast.learn(settings, timing)
        return reading

    def time_ceiling(self, settings: Settings, period: float, seconds: float) -> Timing:
        def plan() -> Window:
            window = replace(self._plan(Settings(), period, seconds), settings=settings, replay=True)
            room = (self.measure.most_batches or math.inf) - window.warm - window.lead_batches
            return replace(window, batches=int(max(1, min(window.batches, room))))

        return self._run(plan)[1]

    def _expected_period(self, settings: Settings, hit_share: float) -> float:
        if not self.rates.load_cpu and not math.isfinite(self.rates.reading):
            return self.facts.batch_seconds
        return max(self.rates.step, (1 - hit_share) * self.rates.period(settings))

    def cache_share(self, settings: Settings) -> float:
        return min(1.0, settings.cache_ram_gb * 1e9 / self.cache_needs_bytes) if settings.cache_ram_gb else 0

    def _plan(self, settings: Settings, period: float, seconds: float, *, stockpile_matters: bool = False) -> Window:
        return plan_window(
            settings,
            period=period,
            seconds=seconds,
            accumulation=self.facts.accumulation,
            epoch_batches=self.epoch_batches,
            most_batches=self.measure.most_batches,
            stockpile_matters=stockpile_matters,
            cold_rounds=int(self.forecast.batch.size_bytes > _LARGE_BATCH_BYTES),
        )

    def _run(self, plan: Callable[[], Window]) -> tuple[Window, Timing]:
        while True:
            try:
                timing = self.measure.time(window := plan())
            except LaunchTooShort:
                continue
            self.epoch_batches = timing.epoch_batches or self.epoch_batches
            shares = [share for share in (self.free_vram_share, timing.free_vram_share) if share is not None]
            self.free_vram_share = min(shares, default=None)
            return window, timing
