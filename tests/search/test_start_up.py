"""First readings that mislead: workers that are still starting, and a baseline that is still cold."""

from dataclasses import replace

import pytest

from autotune.tuning.settings import Settings
from tests.search.test_search import search
from tests.simulation import contest
from tests.simulation.measure import SimulatedMeasure
from tests.simulation.queueing import Costs, true_speed

TOKENISING = Costs(cores=2, step=0.022, cpu=0.033, sending=0.001, receiving=0.0005)
LATENTS = Costs(cores=2, step=0.02, cpu=0.008, sending=0.03, receiving=0.004, epoch_batches=17)


def dearer(timing, factor):
    """Return the timing of a window whose loading computed for `factor` times as long."""
    extra = timing.load_cpu * (factor - 1)
    return replace(
        timing, load=timing.load + extra, load_squared=(timing.load + extra) ** 2, load_cpu=timing.load_cpu + extra
    )


class SlowToStart(SimulatedMeasure):
    """Torch's workers compute 2.2 times as long for what would have been their first `start_up_seconds`."""

    start_up_seconds = 0.7

    def time(self, window):
        timing = super().time(window)
        if window.replay or window.settings.family != "stock" or not window.settings.processes:
            return timing
        starting_seconds = max(0, min(timing.seconds, self.start_up_seconds - timing.start_seconds))
        factor = 1 + 1.2 * starting_seconds / timing.seconds
        return replace(
            dearer(timing, factor),
            seconds=timing.seconds * factor,
            wait=timing.wait + timing.period * (factor - 1),
            worker_cpu=timing.worker_cpu + timing.load_cpu * (factor - 1),
        )


@pytest.mark.parametrize("start_up_seconds", [0.4, 0.9])
@pytest.mark.parametrize("seed", range(4))
def test_workers_are_judged_by_their_steady_rate(seed, start_up_seconds):
    measure = SlowToStart(TOKENISING, seed)
    measure.start_up_seconds = start_up_seconds
    outcome = search(measure)
    speed, gain = true_speed(TOKENISING, outcome.loader), outcome.evidence.loader.gain
    assert speed >= 0.92 * contest.optimum(TOKENISING)
    assert gain.low <= speed / true_speed(TOKENISING, Settings()) <= gain.high


def test_the_start_up_of_the_users_own_workers_is_no_gain_for_ours():
    own = Settings().updated(num_workers=2, persistent_workers=True)
    verdicts = [search(SlowToStart(TOKENISING, seed, own=own)).evidence.verdict for seed in range(40)]
    assert verdicts.count("faster") <= 1


def test_workers_that_start_at_their_steady_rate_get_no_longer_warm_up():
    measure = SimulatedMeasure(TOKENISING, 0)
    search(measure)
    assert all(window.warm <= max(2, window.settings.batches_ahead) for window in measure.windows)


class ColdAtFirst(SimulatedMeasure):
    """Its first loads fault their memory in, and so seem to take longer than a step."""

    def time(self, window):
        timing = super().time(window)
        if len(self.windows) > 1:
            return timing
        extra = 2.5 * timing.load_cpu
        return replace(dearer(timing, 3.5), seconds=timing.seconds + extra * timing.batches, wait=timing.wait + extra)


@pytest.mark.parametrize("seed", range(4))
def test_the_queue_is_tried_before_torchs_slow_workers_can_use_up_the_budget(seed):
    measure = ColdAtFirst(LATENTS, seed)
    outcome = search(measure, budget_seconds=30)
    families = [settings.family for settings in dict.fromkeys(window.settings for window in measure.windows)]
    assert families.index("queue") <= 3  # after the baseline and each answer's first guess
    assert true_speed(LATENTS, outcome.pipeline) > 1.25 * true_speed(LATENTS, Settings())


def test_a_clear_gain_of_torchs_workers_is_confirmed_even_when_the_pipeline_is_far_ahead():
    costs = Costs(cores=2, step=0.025, cpu=0.028, sending=0.05, receiving=0.01, batch_bytes=36_000_000)
    for seed in range(8):
        assert true_speed(costs, search(SimulatedMeasure(costs, seed)).loader) >= 0.92 * contest.optimum(costs)


def test_the_pipeline_is_finished_first_where_torchs_hand_over_is_the_limit():
    costs = Costs(cores=8, step=0.02, reading=0.05, sending=0.03, receiving=0.012, best_readers=3)
    families = [row.family for row in search(SimulatedMeasure(costs, 0)).evidence.trials]
    assert families[:5] == ["stock", "stock", "pooled", "pooled", "pooled"]
