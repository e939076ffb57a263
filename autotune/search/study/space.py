"""The settings that may be tried."""

import math

from autotune.search.study.trials import Trials
from autotune.tuning.limits import MOST_WORKERS_ON_FEW_CORES
from autotune.tuning.settings import Settings

PREFETCH_FACTORS = (2, 4, 8, 16)
QUEUE_SIZES = (0, 2, 4)
# Optuna may go this far beyond the count that the mean cost calls for. Slow batches can need twice as many.
_BEYOND_ENOUGH, _BEYOND_FOR_OUTLIERS = 1.5, 2.5
# Below this share of an epoch, restarting workers is no reason to change the user's persistence.
_NEGLIGIBLE_RESTART_SHARE = 0.02


class Space:
    """The range of each family of settings, as far as the trials so far make it worth trying."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        cores = max(1, round(trials.timer.rates.cores))
        most = min(max(MOST_WORKERS_ON_FEW_CORES, 2 * cores), trials.timer.epoch_batches or math.inf)
        self._most_workers = int(max(1, most))
        self._persists = self._should_persist()
        self.families = ["stock"]
        if not (trials.options.constrain or trials.facts.stock_only):
            self.families += ["queue", "threads", "pooled"]  # by the memory that they take
            if trials.facts.is_stream or not trials.options.threads:
                self.families.remove("threads")

    def setting(
        self, family: str, workers: int, prefetch: int = 2, queue: int = 0, *, pinned: bool = False
    ) -> Settings:
        if family == "queue":
            return self.expressible(Settings(collation_queue_size=queue or 2, pin_memory=pinned, stock=False))
        persists = self._persists
        if family == "pooled" and self._trials.facts.start_method == "fork":
            persists = self._trials.baseline.persistent_workers  # or else `wrap` forks again for each epoch
        if self._trials.facts.is_stream and workers > 2:  # each count takes a check, and shards come in such numbers
            workers = 1 << math.ceil(math.log2(workers) - 0.25)
        settings = Settings().updated(
            num_workers=workers,
            prefetch_factor=prefetch,
            pin_memory=pinned,
            persistent_workers=family == "threads" or persists,
            collation_queue_size=queue * (family != "stock"),
            worker_kind="thread" if family == "threads" else "process",
            stock=family == "stock",
        )
        return self.expressible(settings)

    def expressible(self, settings: Settings) -> Settings:
        """Return the nearest setting that the trainer can run and no veto on persistence forbids."""
        if (veto := self._trials.vetting.vetoes.against(settings)) and veto.scope == "persistence":
            settings = settings.updated(persistent_workers=not settings.persistent_workers)
        if constrain := self._trials.options.constrain:
            return constrain(settings)
        return settings

    def _should_persist(self) -> bool:
        rates, epoch_batches = self._trials.timer.rates, self._trials.timer.epoch_batches
        if epoch_batches is None or self._trials.baseline.persistent_workers:
            return self._trials.baseline.persistent_workers
        restart_seconds = rates.start_seconds(2 * math.ceil(rates.enough_workers(Settings())) + 1)
        return restart_seconds > _NEGLIGIBLE_RESTART_SHARE * epoch_batches * rates.floor(Settings())

    @property
    def most_workers(self) -> int:
        """Return the range's end. A count that crowded the storage and lost ends it, since more would lose slowly."""
        timer = self._trials.timer
        best = min(self._trials.timed(), key=timer.standing).num_workers
        return min([self._most_workers, *(count for count in timer.rates.crowded_counts if count > best)])

    @property
    def useful_workers(self) -> int:
        rates = self._trials.timer.rates
        beyond = _BEYOND_FOR_OUTLIERS if rates.has_outliers else _BEYOND_ENOUGH
        return min(self.most_workers, math.ceil(beyond * rates.enough_workers(Settings(num_workers=1))))

    @property
    def fewest_useful_workers(self) -> int:
        return min(self._trials.timed(), key=self._trials.timer.standing).num_workers // 2

    @property
    def has_capped(self) -> bool:
        """Return whether the policy has capped native threads, as it does where it sees them at work."""
        return any(one.cap_native_threads for one in self._trials.timed())

    @property
    def useful_prefetch(self) -> int:
        if self._trials.timer.rates.has_outliers:
            return PREFETCH_FACTORS[-1]
        return PREFETCH_FACTORS[1]

    def admits(self, settings: Settings) -> bool:
        """Return whether it may run. If it only does not fit, the report will say what it needs."""
        vetting = self._trials.vetting
        if (veto := self._trials.timer.forecast.veto(settings)) and not vetting.vetoes.against(settings):
            vetting.skip(settings, veto)
        return vetting.objection(settings) is None

    def allowed_near(self, settings: Settings) -> Settings | None:
        """Return the nearest that may run, with less prefetch, fewer workers or the other persistence if need be."""
        while not self.admits(settings):
            if self.admits(other := self.expressible(settings)):
                return other
            if settings.num_workers <= 1 and (settings.prefetch_factor or 0) <= 1:
                return None
            if (settings.prefetch_factor or 0) > 2 or settings.num_workers == 1:
                settings = settings.updated(prefetch_factor=(settings.prefetch_factor or 0) // 2)
            elif self._trials.facts.is_stream or not self._trials.timer.forecast.veto(settings):
                settings = settings.updated(num_workers=settings.num_workers // 2)  # each crash costs a launch
            else:
                settings = settings.updated(num_workers=settings.num_workers - 1)
        return settings
