"""The Optuna study: it is told every trial, ours and its own, and proposes what the rates cannot foresee."""

import warnings
from collections.abc import Callable

import optuna

from autotune.model.settings import Settings
from autotune.search.study.space import PREFETCH_FACTORS, QUEUE_SIZES, Space

# By then the trials that the rates predicted have been told, so there is no need for random ones.
_STARTUP_TRIALS = 2


class Study:
    def __init__(self, space: Space, seed: int, *, may_pin: bool) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space = space
        self._may_pin = may_pin
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Optuna 4 calls the multivariate sampler experimental
            sampler = optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=_STARTUP_TRIALS, multivariate=True)
        self._study = optuna.create_study(direction="minimize", sampler=sampler)

    def run(self, objective: Callable[[Settings], float], settings: Settings | None = None) -> None:
        """One trial: of `settings`, or else of Optuna's choice."""
        if settings is not None:
            self._study.enqueue_trial(self._parameters(settings))
        trial = self._study.ask()
        proposed = self._suggest(trial)
        self._study.tell(trial, objective(settings or proposed))

    def _suggest(self, trial: optuna.Trial) -> Settings:
        # Flat, with positions on ladders: categories have no order, and conditions would split the model.
        space = self._space
        family = trial.suggest_categorical("family", space.families)
        workers = [0, *space.ladder][trial.suggest_int("num_workers", 0, len(space.ladder))]
        prefetch = PREFETCH_FACTORS[trial.suggest_int("prefetch_factor", 0, len(PREFETCH_FACTORS) - 1)]
        queue = QUEUE_SIZES[trial.suggest_int("collation_queue_size", 0, len(QUEUE_SIZES) - 1)]
        pinned = trial.suggest_categorical("pin_memory", [False, True]) and self._may_pin
        persistent = trial.suggest_categorical("persistent_workers", [False, True])
        settings = space.setting(
            family if workers or family == "stock" else "queue", workers, prefetch, queue, pinned=pinned
        )
        # Persistence that cannot matter stays as the user has it.
        if settings.processes and settings.persistent_workers and not persistent:
            return space.expressible(settings.updated(persistent_workers=False))
        return settings

    def _parameters(self, settings: Settings) -> dict[str, object]:
        return {
            "family": settings.family,
            "num_workers": _position([0, *self._space.ladder], settings.num_workers),
            "prefetch_factor": _position(PREFETCH_FACTORS, settings.prefetch_factor or 2),
            "collation_queue_size": _position(QUEUE_SIZES, settings.collation_queue_size),
            "pin_memory": settings.pin_memory,
            "persistent_workers": settings.persistent_workers,
        }


def _position(ladder: "list[int] | tuple[int, ...]", value: int) -> int:
    return min(range(len(ladder)), key=lambda at: abs(ladder[at] - value))
