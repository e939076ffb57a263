"""The settings that may be tried."""

import math
from collections.abc import Iterable

from autotune.model.settings import Settings
from autotune.search.study.lab import Lab

_LADDER = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 256, 384, 512)
# Waiting on storage needs no core, so even a small machine may want many.
_MOST_WORKERS_ON_FEW_CORES = 64
PREFETCH_FACTORS = (1, 2, 4, 8)
QUEUE_SIZES = (0, 2, 4)
# Below this share of an epoch, restarting workers is no reason to change the user's persistence.
_NEGLIGIBLE_RESTART_SHARE = 0.005


class Space:
    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        cores = max(1, round(lab.rates.cores))
        most = min(max(_MOST_WORKERS_ON_FEW_CORES, 2 * cores), lab.epoch_batches or math.inf)
        self.ladder = sorted(count for count in {*_LADDER, cores} if count <= max(1, most))
        self._persists = self._should_persist()
        self.families = ["stock"]
        if not (lab.options.constrain or lab.facts.stock_only):
            self.families += ["queue", "threads", "pooled"]  # by the memory that they take
            if lab.facts.is_stream or not lab.options.threads:
                self.families.remove("threads")

    def setting(
        self, family: str, workers: int, prefetch: int = 2, queue: int = 0, *, pinned: bool = False
    ) -> Settings:
        settings = Settings().updated(
            num_workers=0 if family == "queue" else workers,
            prefetch_factor=prefetch,
            pin_memory=pinned,
            persistent_workers=family == "threads" or self._persists,
            collation_queue_size={"stock": 0, "queue": queue or 2}.get(family, queue),
            worker_kind="thread" if family == "threads" else "process",
            stock=family == "stock",
        )
        return self.expressible(settings)

    def expressible(self, settings: Settings) -> Settings:
        """The nearest setting that the trainer can run and no veto on persistence forbids."""
        if (veto := self._lab.vetoes.against(settings)) and veto.scope == "persistence":
            settings = settings.updated(persistent_workers=not settings.persistent_workers)
        return self._lab.options.constrain(settings) if self._lab.options.constrain else settings

    def _should_persist(self) -> bool:
        lab, rates = self._lab, self._lab.rates
        if lab.epoch_batches is None or lab.baseline.persistent_workers:
            return lab.baseline.persistent_workers
        restart_seconds = rates.start_seconds(2 * math.ceil(rates.enough_workers(Settings())) + 1)
        return restart_seconds > _NEGLIGIBLE_RESTART_SHARE * lab.epoch_batches * rates.floor(Settings())

    def nearest(self, workers: float) -> int:
        return min(self.ladder, key=lambda count: abs(math.log(count / max(workers, 1))))

    def at_least(self, workers: float) -> int:
        return next((count for count in self.ladder if count >= workers), self.ladder[-1])

    def above(self, workers: int, factor: float) -> int | None:
        return _first(count for count in self.ladder if count > workers and count >= workers * factor)

    def below(self, workers: int, factor: float) -> int | None:
        return _first(count for count in reversed(self.ladder) if count < workers and count <= workers / factor)


def _first(counts: Iterable[int]) -> int | None:
    return next(iter(counts), None)
