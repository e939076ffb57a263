"""The best stock setting, and each peer's best thread count. Neither depends on autotune's code."""

from dataclasses import asdict
from statistics import geometric_mean

from benchmarks.contenders import Contender, peer_grid, stock_grid
from benchmarks.plan import CORES, Plan
from benchmarks.racing import Timer, race, timer_for
from benchmarks.store import Saved, Store


def best_of(timer: Timer, candidates: list[Contender], plan: Plan) -> Saved:
    """Screen all once; a lucky window must then hold up in two more."""
    named = {candidate.describe(): candidate for candidate in candidates}
    screened = race(timer, named, 1, plan.screen_seconds)
    leaders = sorted(named, key=screened.__getitem__, reverse=True)[: plan.finalists]
    final = race(timer, {name: named[name] for name in leaders}, 2, plan.screen_seconds)
    best = max(final, key=lambda name: geometric_mean(final[name]))
    return {"pick": asdict(named[best]), "screened": screened, "final": final}


def grid(store: Store, plan: Plan, workload: str) -> None:
    store.keep("grid", workload, lambda: best_of(timer_for(workload), stock_grid(CORES), plan), plan.screen_seconds)


def peers(store: Store, plan: Plan, workload: str) -> None:
    def screen(kind: str) -> None:
        store.keep(
            kind, workload, lambda: best_of(timer_for(workload), peer_grid(kind, CORES), plan), plan.screen_seconds
        )

    screen("spdl")
    screen("nodes")
