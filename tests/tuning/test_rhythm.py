"""Loops whose batches are not each followed by one like step."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.tuning.controller import Controller
from autotune.tuning.limits import Allowed, Room
from autotune.tuning.policy import is_wait_hidden, propose
from autotune.tuning.reading import Batch, Reading, Window
from autotune.tuning.rhythm import rhythm_of
from autotune.tuning.savings import Savings
from autotune.tuning.settings import Settings
from tests.tuning.simulated_job import Costs, simulate
from tests.tuning.test_controller import rate, workers


def in_turn(costs, steps):
    steps = itertools.cycle(steps)
    return lambda _: replace(costs, step=next(steps))


@given(burst=st.integers(2, 64), start=st.integers(0, 63), compiling=st.sampled_from([[], [60]]))
def test_a_burst_is_found_wherever_the_gaps_begin(burst, start, compiling):
    gaps = (([1e-4] * (burst - 1) + [0.5]) * 5)[start % burst :]
    assert rhythm_of([*compiling, *gaps], has_peers=True).burst == burst


@pytest.mark.parametrize("gaps", [[0.02] * 50, ([0.015] * 19 + [0.3]) * 5, [1e-4] * 20 + [30] + [1e-4] * 20, [], [0]])
def test_checkpoints_and_a_compilation_are_no_bursts(gaps):
    assert rhythm_of(gaps, has_peers=False).burst == 1


@pytest.mark.parametrize("within", [1e-5, 0.002])
@pytest.mark.parametrize("own", [0, 2])
@pytest.mark.parametrize("burst", [4, 16, 32])
def test_a_loop_that_fetches_a_burst_is_fed_by_few_workers_with_deep_prefetch(burst, own, within):
    steps = [within] * (burst - 1) + [0.03 * burst]
    (rank,), ends = simulate(in_turn(Costs(reading=0.03), steps), 40, own=workers(own))
    assert rate(ends, 20) > 0.93 * burst / sum(steps)
    assert rank.controller.kept.processes <= 6


def test_a_fed_loop_that_fetches_bursts_gets_no_claim():
    steps = [0.002] * 31 + [2]
    (rank,), _ = simulate(in_turn(Costs(reading=0.1), steps), 60, own=workers(8, 4))
    assert not rank.controller.savings_so_far().is_borne_out


@pytest.mark.parametrize("every", [20, 21, 40])
def test_checkpoints_are_not_charged_to_the_workers(every):
    steps = [0.015] * (every - 1) + [0.3]
    (rank,), ends = simulate(in_turn(Costs(reading=0.04), steps), 20)
    true = len(ends) * (0.04 + sum(steps) / every) - ends[-1]
    assert rank.controller.savings_so_far().seconds == pytest.approx(true, rel=0.15)


@pytest.mark.parametrize(
    ("step_when_fed", "cpu", "is_hidden"), [(0.029, 0, True), (0.008, 0, False), (0.029, 0.06, False)]
)
def test_a_wait_that_only_moves_into_the_step_ends_the_trials(step_when_fed, cpu, is_hidden):
    trial = Reading(workers(3), step_when_fed, wait=0.001, load=0.022, load_cpu=cpu)
    assert is_wait_hidden([trial, Reading(Settings(), 0.008, wait=0.022, load=0.022)], cores=2) == is_hidden


def test_rare_slow_batches_get_workers_and_no_trial_of_the_queue():
    now = Reading(Settings(), 0.02, wait=0.011, load=0.016, load_deviation=0.08, slowest_load=0.4, batches=100)
    assert propose([now], Allowed(own=Settings()), Room(cores=2)).prefetch_factor >= 8


def test_idle_workers_go_though_the_hand_over_is_still_waited_for():
    now = Reading(replace(workers(6), stock=False), 0.045, wait=0.0015, load=0.042)
    assert propose([now], Allowed(own=Settings()), Room(cores=2)).processes == 2


@pytest.mark.parametrize(("batches", "trial_goes_on"), [(5, False), (20, True)])
def test_a_trial_of_more_workers_than_an_epoch_has_batches_is_given_up(batches, trial_goes_on):
    controller = Controller(Settings())
    controller.conclude(Reading(Settings(), 0.005, wait=0.08, load=0.08), Allowed(own=Settings()), Room(cores=2))
    controller.note_epoch_length(batches)
    assert controller.settings.processes == 16 * trial_goes_on


@pytest.mark.parametrize(("own", "waiting"), [(1, 0), (0, 4)])
def test_longer_steps_would_have_hidden_the_loading_of_the_users_workers(own, waiting):
    savings, wait = Savings(workers(own)), 0.04 - 0.01 * own
    savings.add(Window(workers(own), 0, 0), Reading(workers(own), 0.01, wait, load=0.04), is_crowded=False)
    later = Reading(workers(5), 0.05, load=0.04)
    savings.add(Window(workers(5), 0, 0, batches=100 * [Batch(0, 0, False)]), later, is_crowded=False, has_shifted=True)
    assert savings.waiting_seconds == pytest.approx(waiting)
