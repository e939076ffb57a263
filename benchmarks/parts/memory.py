"""The RAM cache, and leaks over a long run."""

from autotune.tuning.settings import Settings
from autotune.units import GB
from benchmarks.contenders import CEILING, Contender
from benchmarks.parts.tuners import keep_search, searched_answer
from benchmarks.plan import Plan
from benchmarks.processes import isolated
from benchmarks.racing import race, timer_for
from benchmarks.store import Saved, Store

_SOAK_READINGS = 40


def _pipeline(workers: int, **others: object) -> Contender:
    return Contender("wrap", Settings(stock=False).updated(num_workers=workers, persistent_workers=True, **others))


def cache(store: Store, plan: Plan, workload: str) -> None:
    keep_search(store, "cache-search", workload, "--cache", outdates=("cache",))
    answer = searched_answer(store, "cache-search", workload)

    def measure() -> Saved:
        # A window of no seconds is one epoch: for a cache, the second.
        speeds = race(timer_for(workload), {"cache": answer, "ceiling": CEILING}, plan.rounds, 0)
        return {"setting": answer.describe(), "speeds": speeds}

    store.keep("cache", workload, measure, plan.rounds)


def cache_copies(store: Store, _plan: Plan, workload: str) -> None:
    """Workers cost memory with or without a cache, so both are measured."""

    def measure() -> Saved:
        dataset_bytes, epoch_batches = isolated("dataset_size", workload)

        def used_bytes(workers: int, cache_gb: float) -> int:
            contender = _pipeline(workers, cache_ram_gb=cache_gb)
            return isolated("footprints", workload, contender, [2 * epoch_batches])[0]["bytes"]

        room_gb = 1.5 * dataset_bytes / GB
        used = {str(count): {"with": used_bytes(count, room_gb), "without": used_bytes(count, 0)} for count in (2, 8)}
        return {"dataset_bytes": dataset_bytes, "used_bytes": used}

    store.keep("cache-copies", workload, measure)


def soak(store: Store, plan: Plan, workload: str) -> None:
    counts = [plan.soak_batches * (number + 1) // _SOAK_READINGS for number in range(_SOAK_READINGS)]
    contenders = {
        "pooled workers": _pipeline(2, collation_queue_size=2),
        "threads": _pipeline(2, worker_kind="thread"),
    }

    def measure() -> Saved:
        readings = {name: isolated("footprints", workload, each, counts) for name, each in contenders.items()}
        return {"batches": plan.soak_batches, "readings": readings}

    store.keep("soak", workload, measure, plan.soak_batches)
