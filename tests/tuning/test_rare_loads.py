"""Slow samples that the short first reading of the user's settings did not meet."""

import pytest

from autotune.tuning.cost import Cost
from autotune.tuning.reading import Window
from autotune.tuning.savings import Savings
from autotune.tuning.settings import Settings

STEP = 0.02


def saved(own_wait, usual_load):
    savings = Savings(Settings())
    for settings, waits, loads in (
        (Settings(), [own_wait] * 4, [0.01] * 4),
        (Settings(stock=False).updated(num_workers=8), [0] * 120, ([usual_load] * 11 + [usual_load + 0.48]) * 10),
    ):
        window = Window(settings, 0, 0)
        for wait, load in zip(waits, loads, strict=True):
            window.add(wait, STEP, Cost(load))
        savings.add(window, window.reading(float("inf"), 0, 0), is_crowded=False)
    return savings.seconds


def test_the_plain_run_would_have_waited_for_them():
    assert saved(own_wait=0.01, usual_load=0.01) == pytest.approx(120 * 0.01 + 10 * 0.48)


def test_they_are_not_counted_where_our_workers_have_slowed_all_loads():
    assert saved(own_wait=0.01, usual_load=0.03) == pytest.approx(120 * 0.01)


def test_they_are_not_counted_where_queued_steps_might_have_hidden_them():
    assert saved(own_wait=0, usual_load=0.01) == 0
