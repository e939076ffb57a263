"""When loading between steps is tried, and what it is credited with."""

import pytest

from autotune.tuning.cost import Cost
from autotune.tuning.limits import Allowed, Room
from autotune.tuning.policy import propose
from autotune.tuning.reading import Batch, Reading, Window
from autotune.tuning.savings import Savings
from autotune.tuning.settings import Settings

TWO = Settings().updated(num_workers=2)
BETWEEN = TWO.updated(stock=False, load_between_steps=True)


def alone(step_cores, load_cpu=0.2, **more):
    return Reading(Settings(), step=0.02, wait=0.2, load=0.2, load_cpu=load_cpu, other_cpu=0.02 * step_cores, **more)


def next_after(*history, cores=8, is_allowed=True):
    own = history[0].settings
    allowed = Allowed(own=own, least_workers=own.processes, queue=False, between_steps=is_allowed)
    return propose(history, allowed, Room(cores=cores))


def test_a_step_on_all_cores_gets_a_worker_for_each_that_loads_between_steps():
    assert next_after(alone(8)) == BETWEEN.updated(num_workers=8)


@pytest.mark.parametrize(
    "reading",
    [alone(1), alone(4), alone(8, load_cpu=0.01), alone(8, native_cpu=0.15)],
    ids=["one thread", "spare cores", "storage", "the threads are the dataset's"],
)
def test_other_jobs_first_get_workers_beside_the_step(reading):
    settings = next_after(reading)
    assert settings.processes
    assert not settings.load_between_steps


def test_it_is_not_tried_without_leave():
    assert not next_after(alone(8), is_allowed=False).load_between_steps


def test_own_workers_that_slow_the_step_are_tried_between_steps_though_nothing_is_waited_for():
    crowded = Reading(TWO, step=0.035, load=0.04, load_cpu=0.02, other_cpu=0.05)
    assert next_after(crowded, cores=2) == BETWEEN


@pytest.mark.parametrize(("step_cores", "goes_on"), [(2, True), (0.1, False)])
def test_it_lasts_while_the_step_needs_the_cores(step_cores, goes_on):
    now = Reading(BETWEEN, step=0.02, wait=0.01, load=0.02, load_cpu=0.02, other_cpu=0.02 * step_cores)
    settings = propose([now], Allowed(own=Settings(), queue=False, between_steps=True), Room(cores=2))
    assert (settings or BETWEEN).load_between_steps == goes_on


def test_a_window_holds_whole_rounds_wherever_it_begins():
    window, number = Window(BETWEEN, skip=1, least_seconds=0.5), 0
    while not window.add(0.04 * (number % 4 == 0), 0.01, Cost(0.02, 0.02)):
        number += 1
    assert window.reading(1000, 0, 0).wait == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize(("load_cpu", "least", "most"), [(0.02, 0.99, 1.01), (0.002, -2, 0)])
def test_a_step_that_is_rid_of_the_users_workers_counts_unless_loading_got_cheap_anyway(load_cpu, least, most):
    savings = Savings(TWO)
    for reading in (
        Reading(TWO, step=0.032, wait=0.003, load=0.04, load_cpu=0.02),
        Reading(BETWEEN, step=0.013, wait=0.012, load=load_cpu, load_cpu=load_cpu),
    ):
        savings.add(
            Window(reading.settings, 0, 0, batches=100 * [Batch(0, 0, False)], waited=100 * reading.wait),
            reading,
            is_crowded=True,
        )
    assert least < savings.seconds < most
