"""The policy alone, Optuna alone and both, on simulated machines, over torch's own settings."""

import functools

from autotune.search.study.options import Options
from autotune.search.study.run import Search
from autotune.tuning.memory import Resources
from autotune.tuning.settings import Settings
from benchmarks.simulation.measure import SimulatedMeasure
from benchmarks.simulation.queueing import Costs, true_speed

MACHINES = (16, 64, 192)
PROPOSERS = {"policy alone": ("policy",), "Optuna alone": ("optuna",), "both": ("policy", "optuna")}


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


def held_out(cores: int) -> dict[str, Costs]:
    """Kinds that are only reported. No test uses them, and the search is not to be adjusted to them."""
    costs = functools.partial(Costs, cores=cores, step=0.05, sending=0.004, receiving=0.001)
    return {
        "very uneven batches": costs(cpu=0.05 * cores / 6, spread=0.9),
        "dear hand-over": costs(cpu=0.05 * cores / 10, sending=0.05 * cores / 4, receiving=0.02),
        "a step that needs cores": costs(cpu=0.05 * cores * 0.7, step_cpu=0.05 * cores / 2),
        "crowded storage with outliers": costs(cpu=0.01, reading=0.3, best_readers=10, outlier_share=0.02),
        "a device behind a busy host": costs(cpu=0.05 * cores / 4, reading=0.2, step_cpu=0.02, runs_behind=True),
        "epochs of 40 batches": costs(cpu=0.05 * cores / 4, reading=0.1, epoch_batches=40),
    }


def _most_workers(costs: Costs) -> int:
    return max(64, 2 * costs.cores)


@functools.cache
def optimum(costs: Costs) -> float:
    counts = {round(1.09**power) for power in range(80)}
    grid = [
        Settings().updated(num_workers=count, prefetch_factor=16, persistent_workers=True)  # depth is free here
        for count in counts
        if count <= _most_workers(costs)
    ]
    return max(true_speed(costs, settings) for settings in [Settings(), *grid])


def ours(costs: Costs, seed: int, proposers: tuple[str, ...] = PROPOSERS["both"]) -> tuple[Settings, int, float]:
    """The answer, the settings that were timed, and the simulated seconds."""
    measure = SimulatedMeasure(costs, seed)
    options = Options(seed=seed, constrain=lambda settings: settings, proposers=proposers)
    resources = Resources(cores=costs.cores, ram_bytes=4 * 10**9 * costs.cores)
    outcome = Search(measure, lambda ranks: resources, options, _quiet).run()
    return outcome.loader, len({window.settings for window in measure.windows if not window.replay}), measure.now()


def _quiet(_text: str) -> None:
    pass
