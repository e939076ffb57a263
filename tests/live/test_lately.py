"""The wait that the report gives for "now"."""

from types import SimpleNamespace

import pytest

from autotune.job.live.lately import Lately


def present_wait(epochs, change_at=None):
    """Each epoch is a list of its batches' waits."""
    stopwatch = SimpleNamespace(batches=0, idle_seconds=0, epochs=0)
    lately = Lately(stopwatch)
    for waits in epochs:
        stopwatch.epochs += 1
        for wait in waits:
            stopwatch.batches += 1
            stopwatch.idle_seconds += wait
            lately.note(is_a_change=stopwatch.batches == change_at)
    return lately.wait()


@pytest.mark.parametrize("change_at", [30, 480])
def test_it_holds_what_each_epochs_start_costs_even_if_the_last_change_came_after_one(change_at):
    assert present_wait(20 * [[1, 1, 1, 1, 1] + 20 * [0]], change_at) == pytest.approx(0.2, abs=0.02)


def test_it_leaves_out_what_came_before_a_late_change():
    assert present_wait([80 * [1] + 20 * [0.1]], change_at=80) == pytest.approx(0.1)


def test_it_leaves_out_a_slow_beginning():
    assert present_wait([30 * [1] + 70 * [0]]) == 0


def test_a_few_batches_since_a_change_tell_nothing():
    assert present_wait([100 * [1]], change_at=95) is None
