"""The search and the true optimum on simulated machines, over torch's own settings."""

import functools

from autotune.search.study.options import Options
from autotune.search.study.run import Search
from autotune.tuning.memory import Resources
from autotune.tuning.settings import Settings
from tests.simulation.measure import SimulatedMeasure
from tests.simulation.queueing import Costs, true_speed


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


@functools.cache
def optimum(costs: Costs) -> float:
    counts = {round(1.09**power) for power in range(80)}
    deep = functools.partial(Settings().updated, prefetch_factor=16, persistent_workers=True)  # depth is free here
    grid = [deep(num_workers=count) for count in counts if count <= max(64, 2 * costs.cores)]
    return max(true_speed(costs, settings) for settings in [Settings(), *grid])


def ours(costs: Costs, seed: int, proposers: tuple[str, ...] = ("policy", "optuna")) -> tuple[Settings, int, float]:
    """Return the answer, the settings that were timed, and the simulated seconds."""
    measure = SimulatedMeasure(costs, seed)
    options = Options(seed=seed, constrain=lambda settings: settings, proposers=proposers)
    resources = Resources(cores=costs.cores, ram_bytes=4 * 10**9 * costs.cores)
    outcome = Search(measure, lambda ranks: resources, options, lambda text: None).run()
    return outcome.loader, len({window.settings for window in measure.windows if not window.replay}), measure.now()
