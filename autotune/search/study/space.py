"""The settings that may be tried."""

import math

from autotune.model.settings import Settings
from autotune.search.study.trials import Trials

_LADDER = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 256, 384, 512)
# Waiting on storage needs no core, so even a small machine may want many.
_MOST_WORKERS_ON_FEW_CORES = 64
PREFETCH_FACTORS = (1, 2, 4, 8)
QUEUE_SIZES = (0, 2, 4)
# Below this share of an epoch, restarting workers is no reason to change the user's persistence.
_NEGLIGIBLE_RESTART_SHARE = 0.005


class Space:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        cores = max(1, round(trials.timer.rates.cores))
        most = min(max(_MOST_WORKERS_ON_FEW_CORES, 2 * cores), trials.timer.epoch_batches or math.inf)
        self.ladder = sorted(count for count in {*_LADDER, cores} if count <= max(1, most))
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

    def nearest(self, workers: float) -> int:
        return min(self.ladder, key=lambda count: abs(math.log(count / max(workers, 1))))

    def at_least(self, workers: float) -> int:
        return next((count for count in self.ladder if count >= workers), self.ladder[-1])

    def above(self, workers: int, factor: float) -> int | None:
        return next((count for count in self.ladder if count > workers and count >= workers * factor), None)

    def below(self, workers: int, factor: float) -> int | None:
        return next((count for count in reversed(self.ladder) if count < workers and count <= workers / factor), None)
