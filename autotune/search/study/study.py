"""The Optuna study of one answer. Every trial goes through it, and it is told only what was measured."""

import warnings
from collections.abc import Callable

import optuna

from autotune.search.study.space import PREFETCH_FACTORS, QUEUE_SIZES, Space
from autotune.tuning.settings import Settings

# The user's settings and the policy's first idea take the place of random trials.
_STARTUP_TRIALS = 2


class Study:
    """Optuna's TPE sampler over workers, prefetch and pinning, and for a pipeline the queue and threads too."""

    def __init__(self, space: Space, seed: int, *, stock: bool, may_pin: bool) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space, self._stock, self._may_pin = space, stock, may_pin
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Optuna 4 calls the multivariate sampler experimental
            sampler = optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=_STARTUP_TRIALS, multivariate=True)
        self._study = optuna.create_study(direction="minimize", sampler=sampler)

    def run(self, measure: Callable[[Settings], float | None], seeded: Settings | None = None) -> None:
        """Run a trial of `seeded`, or else of Optuna's choice. `measure` gives None for what may not run."""
        if seeded is not None:
            self._study.enqueue_trial(_parameters(seeded))
        # Not `optimize`, which turns a Ctrl-C between two of its lines into another error.
        trial = self._study.ask()
        proposed = self._suggest(trial, seeded)
        period = measure(seeded or proposed)
        if period is None:
            self._study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        else:
            self._study.tell(trial, period)

    def _suggest(self, trial: optuna.Trial, seeded: Settings | None) -> Settings:
        space = self._space
        most, deepest = space.useful_workers, space.useful_prefetch
        fewest = min(space.fewest_useful_workers, most)
        if seeded:
            fewest, most = min(space.fewest_useful_workers, seeded.num_workers), max(most, seeded.num_workers)
            deepest = max(deepest, seeded.prefetch_factor or 0)
        # Flat, since conditions would split the model. The trainer counts as one loader, to give a log scale its zero.
        workers = trial.suggest_int("loaders", fewest + 1, most + 1, log=True) - 1
        prefetch = PREFETCH_FACTORS[trial.suggest_int("prefetch", 0, _position(PREFETCH_FACTORS, deepest))]
        pinned = self._may_pin and trial.suggest_categorical("pinned", [False, True])
        if self._stock:
            return space.setting("stock", workers, prefetch, pinned=pinned)
        queue = QUEUE_SIZES[trial.suggest_int("queue", 0, len(QUEUE_SIZES) - 1)]
        kind = "process"
        if "threads" in space.families:
            kind = trial.suggest_categorical("kind", ["process", "thread"])
        family = Settings(stock=False).updated(num_workers=workers, worker_kind=kind).family
        capped = space.has_capped and trial.suggest_categorical("capped", [False, True])
        return space.setting(family, workers, prefetch, queue, pinned=pinned).updated(cap_native_threads=capped)


def _parameters(settings: Settings) -> dict[str, object]:
    return {
        "loaders": settings.num_workers + 1,
        "prefetch": _position(PREFETCH_FACTORS, settings.prefetch_factor or 2),
        "pinned": settings.pin_memory,
        "capped": settings.cap_native_threads,
        "queue": _position(QUEUE_SIZES, settings.collation_queue_size),
        "kind": settings.worker_kind,
    }


def _position(ladder: tuple[int, ...], value: int) -> int:
    return min(range(len(ladder)), key=lambda at: abs(ladder[at] - value))
