"""The wording of faults that map-style datasets and streams have in common."""

from autotune.loading.recipe import Fetching
from autotune.model.measure import Scope, Veto
from autotune.model.settings import Settings
from autotune.search.checks import epochs


def mismatch_veto(settings: Settings) -> Veto:
    if settings.threads:
        return Veto(
            "threads got other data than your settings do: they share a file position or other state of the dataset",
            "Keep that state in local variables or a threading.local, or guard it with a lock.",
            "threads",
        )
    if not settings.processes:
        return Veto(
            "without worker processes the dataset gives other data than your settings do",
            "Do what worker_init_fn does on first use inside the dataset.",
            "any_thread" if settings.collation_queue_size else "setting",
        )
    return Veto(
        "workers gave other data than your settings do for the same indices and seeds",
        "Make a sample depend only on its index, not on the worker, earlier samples or an inherited handle.",
        "processes" if settings.stock else "pooled",
    )


def frozen_veto(settings: Settings, fetching: Fetching) -> Veto:
    if settings.persistent_workers:
        what = epochs.has_epoch_setter(fetching) or "a change between epochs"
        return Veto(
            f"persistent workers keep their first copy of the dataset, so they miss {what} and replay that epoch",
            "Keep the epoch in shared memory, such as a multiprocessing.Value, or pass it through the sampler.",
            "persistence",
        )
    return Veto(
        "the dataset changes itself from epoch to epoch, and this setting would freeze or alter that",
        "Set the epoch from the training loop with set_epoch(), instead of counting inside the dataset.",
        "persistence",
    )


def bound_veto(what: str) -> Veto:
    return Veto(
        f"the {what} is bound to the thread that opened it",
        "Open one for each thread with threading.local; SQLite also takes check_same_thread=False.",
        "any_thread",
    )


def unverified_veto(why: str, scope: Scope, fix: str = "Draw from torch's, NumPy's or Python's generators.") -> Veto:
    return Veto(f"could not verify it: {why}", fix, scope, undecided=True)
