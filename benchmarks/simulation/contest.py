"""Our search, plain TPE and random search, on simulated machines, over torch's own settings."""

import functools
from collections.abc import Callable

import optuna

from autotune.model.measure import Window
from autotune.model.memory import Resources
from autotune.model.settings import Settings
from autotune.search.study.options import Options
from autotune.search.study.run import Search
from benchmarks.simulation.measure import SimulatedMeasure
from benchmarks.simulation.queueing import Costs, true_speed

MACHINES = (16, 64, 192)
MOST_TRIALS = 25


def scenarios(cores: int) -> dict[str, Costs]:
    costs = functools.partial(Costs, cores=cores, step=0.03, sending=0.004, receiving=0.001)
    return {
        "light decoding": costs(cpu=0.03 * cores / 5),
        "bound by cores": costs(cpu=0.03 * cores * 1.5),
        "remote storage": costs(cpu=0.02, reading=0.03 * cores * 0.8),
        "slow outliers": costs(cpu=0.03 * cores / 8, outlier_share=0.03),
        "crowded storage": costs(cpu=0.01, reading=0.03 * cores / 2, best_readers=cores / 4),
        "short epochs": costs(cpu=0.03 * cores / 8, epoch_batches=150),
    }


def _most_workers(costs: Costs) -> int:
    return max(64, 2 * costs.cores)


@functools.cache
def optimum(costs: Costs) -> float:
    counts = {round(1.09**power) for power in range(80)}
    grid = [
        Settings().updated(num_workers=count, prefetch_factor=prefetch, persistent_workers=True)
        for count in counts
        for prefetch in (2, 4, 8)
        if count <= _most_workers(costs)
    ]
    return max(true_speed(costs, settings) for settings in [Settings(), *grid])


def ours(costs: Costs, seed: int) -> tuple[Settings, int, float]:
    """The answer, the settings that were timed, and the simulated seconds."""
    measure = SimulatedMeasure(costs, seed)
    options = Options(seed=seed, constrain=lambda settings: settings)
    resources = Resources(cores=costs.cores, ram_bytes=4 * 10**9 * costs.cores)
    outcome = Search(measure, lambda ranks: resources, options, _quiet).run()
    return outcome.loader, len({window.settings for window in measure.windows if not window.replay}), measure.now()


def plain(sampler: Callable[..., optuna.samplers.BaseSampler], costs: Costs, seed: int, trials: int) -> Settings:
    """The best of `trials` windows, each as honest as ours."""
    measure = SimulatedMeasure(costs, seed)

    def settings_of(trial: optuna.trial.BaseTrial) -> Settings:
        return Settings().updated(
            num_workers=trial.suggest_int("workers", 1, _most_workers(costs), log=True),
            prefetch_factor=2 ** trial.suggest_int("prefetch", 0, 3),
            persistent_workers=trial.suggest_categorical("persistent", [False, True]),
        )

    def objective(trial: optuna.Trial) -> float:
        settings = settings_of(trial)
        batches = settings.num_workers * -(-16 // settings.num_workers)
        timing = measure.time(Window(settings=settings, warm=settings.batches_ahead - 1, batches=batches))
        return timing.seconds / timing.batches

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=sampler(seed=seed))
    study.optimize(objective, n_trials=trials)
    return settings_of(study.best_trial)


def _quiet(_text: str) -> None:
    pass
