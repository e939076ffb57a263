"""The ways to load batches that are compared. Equal contenders are timed once."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from autotune.tuning.settings import Settings


@dataclass(frozen=True)
class Contender:
    kind: str  # stock, wrap, live, spdl, nodes or ceiling
    settings: Settings = field(default_factory=Settings)
    intra_op_threads: int | None = None  # None leaves torch's default
    profile_path: str | None = field(default=None, compare=False)

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> "Contender":
        return cls(saved["kind"], Settings(**saved["settings"]), saved["intra_op_threads"])

    def describe(self) -> str:
        if self.kind == "ceiling":
            return "one batch, replayed"
        peer = self.kind in ("spdl", "nodes")
        words = f"{self.kind}, concurrency {self.settings.num_workers}" if peer else self.settings.describe()
        return words + (f", intra-op {self.intra_op_threads}" if self.intra_op_threads else "")


CEILING = Contender("ceiling")


def stock(workers: int, prefetch: int = 2, *, persistent: bool = False) -> Contender:
    settings = Settings().updated(num_workers=workers, prefetch_factor=prefetch, persistent_workers=persistent)
    return Contender("stock", settings)


def rules(cores: int) -> dict[str, Contender]:
    return {"default": stock(0), "cores - 1": stock(cores - 1), "per core": stock(cores, 4, persistent=True)}


def _counts(cores: int) -> list[int]:
    return sorted({1, *(max(1, int(share * cores)) for share in (0.5, 1, 1.5, 2, 3, 4, 6, 8))})


def stock_grid(cores: int) -> list[Contender]:
    """Workers are all persistent: restarting them is never the faster way."""
    deep = [stock(share * cores, 4, persistent=True) for share in (1, 2, 4)]
    return [stock(0), *(stock(count, persistent=True) for count in _counts(cores)), *deep]


def peer_grid(kind: str, cores: int) -> list[Contender]:
    grid = [Contender(kind, Settings(num_workers=count), 1) for count in _counts(cores)]
    # torchdata limits torch's own threads in its workers. With SPDL that is the user's choice, so try both.
    return [*grid, Contender(kind, Settings(num_workers=1))] if kind == "spdl" else grid


def loader_answer(profile: Mapping[str, Any]) -> Contender:
    return Contender("stock", Settings().updated(**profile["loader"]))


def best_answer(profile: Mapping[str, Any], path: str) -> Contender:
    if profile["pipeline"] is None:
        return loader_answer(profile)
    return Contender("wrap", Settings().overlaid(profile["loader"], profile["pipeline"]), profile_path=path)
