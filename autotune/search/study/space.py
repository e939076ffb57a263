"""The settings that may be tried."""

import math

from autotune.search.study.trials import Trials
from autotune.tuning.settings import Settings

# Waiting on storage needs no core, so even a small machine may want many.
_MOST_WORKERS_ON_FEW_CORES = 64
PREFETCH_FACTORS = (2, 4, 8, 16)
QUEUE_SIZES = (0, 2, 4)
# Optuna may go this far beyond the count that the mean cost calls for. Slow batches can need twice as many.
_BEYOND_ENOUGH, _BEYOND_FOR_OUTLIERS = 1.5, 2.5
# Below this share of an epoch, restarting workers is no reason to change the user's persistence.
_NEGLIGIBLE_RESTART_SHARE = 0.005


class Space:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        cores = max(1, round(trials.timer.rates.cores))
        most = min(max(_MOST_WORKERS_ON_FEW_CORES, 2 * cores), trials.timer.epoch_batches or math.inf)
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
        # `wrap` forks again each epoch, unless the user's own workers persist.
        forks_again = family == "pooled" and self._trials.facts.start_method == "fork"
        persists = self._trials.baseline.persistent_workers if forks_again else self._persists
        if self._trials.facts.is_stream and workers > 2:  # each count takes a check, and shards come in such numbers
            workers = 1 << math.ceil(math.log2(workers) - 0.25)
        settings = Settings().updated(
            num_workers=0 if family == "queue" else workers,
            prefetch_factor=prefetch,
            pin_memory=pinned,
            persistent_workers=family == "threads" or persists,
            collation_queue_size={"stock": 0, "queue": queue or 2}.get(family, queue),
            worker_kind="thread" if family == "threads" else "process",
            stock=family == "stock",
        )
        return self.expressible(settings)

    def expressible(self, settings: Settings) -> Settings:
        """The nearest setting that the trainer can run and no veto on persistence forbids."""
        if (veto := self._trials.vetting.vetoes.against(settings)) and veto.scope == "persistence":
            settings = settings.updated(persistent_workers=not settings.persistent_workers)
        return self._trials.options.constrain(settings) if self._trials.options.constrain else settings

    def _should_persist(self) -> bool:
        rates, epoch_batches = self._trials.timer.rates, self._trials.timer.epoch_batches
        if epoch_batches is None or self._trials.baseline.persistent_workers:
            return self._trials.baseline.persistent_workers
        restart_seconds = rates.start_seconds(2 * math.ceil(rates.enough_workers(Settings())) + 1)
        return restart_seconds > _NEGLIGIBLE_RESTART_SHARE * epoch_batches * rates.floor(Settings())

    @property
    def most_workers(self) -> int:
        """A count that crowded the storage and lost to a smaller one ends the range: more would lose slowly."""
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
        """The policy does that where it sees native threads at work."""
        return any(one.cap_native_threads for one in self._trials.timed())

    @property
    def useful_prefetch(self) -> int:
        return PREFETCH_FACTORS[-1 if self._trials.timer.rates.has_outliers else 1]

    def admits(self, settings: Settings) -> bool:
        """If it only does not fit, the report will say what it needs."""
        vetting = self._trials.vetting
        if (veto := self._trials.timer.forecast.veto(settings)) and not vetting.vetoes.against(settings):
            vetting.skip(settings, veto)
        return vetting.objection(settings) is None

    def allowed_near(self, settings: Settings) -> Settings | None:
        """With less prefetch or fewer workers, if need be."""
        while not self.admits(settings):
            if settings.num_workers <= 1 and (settings.prefetch_factor or 0) <= 1:
                return None
            if (settings.prefetch_factor or 0) > 2 or settings.num_workers == 1:
                settings = settings.updated(prefetch_factor=(settings.prefetch_factor or 0) // 2)
                continue
            # After a crash, halve: each further crash costs a launch.
            halves = self._trials.facts.is_stream or not self._trials.timer.forecast.veto(settings)
            settings = settings.updated(num_workers=settings.num_workers // 2 if halves else settings.num_workers - 1)
        return settings
