import itertools
import math
import weakref

import pytest

from benchmarks.contenders import Contender
from benchmarks.racing import paired_ratio, race
from benchmarks.window import batches_per_second


def timed(waits, seconds=1, **shape):
    """The speed read from batches that each cost the next of `waits`, on a simulated clock."""
    now = 0.0

    def step(wait):
        nonlocal now
        now += wait

    shape = {"workers": 0, "stockpile": 0, "epoch_batches": 10_000, **shape}
    return batches_per_second(iter(waits), step, seconds, **shape, clock=lambda: now)


def test_a_stockpile_built_during_a_slow_first_step_is_not_timed():
    waits = itertools.chain([5], [0.001] * 32, itertools.repeat(0.1))
    assert timed(waits, workers=2, stockpile=32) == pytest.approx(10)


@pytest.mark.parametrize("seconds", [0.1, 1, 2.5])
def test_workers_that_deliver_in_bursts_are_timed_in_whole_rounds(seconds):
    assert timed(itertools.cycle([0.73, *[0.01] * 7]), seconds, workers=8, stockpile=16) == pytest.approx(10)


def test_a_short_epoch_pays_for_its_restart():
    assert timed(itertools.cycle([1.54, *[0.01] * 16]), 0.1, workers=2, epoch_batches=17) == pytest.approx(10)


def test_a_batch_lives_while_the_next_one_loads_as_in_a_training_loop():
    alive, counts = weakref.WeakSet(), []

    class Batch:
        def __init__(self):
            counts.append(len(alive))
            alive.add(self)

    batches, clock = (Batch() for _ in itertools.count()), itertools.count().__next__
    batches_per_second(batches, id, 20, workers=0, stockpile=0, epoch_batches=10_000, clock=clock)
    assert set(counts[1:]) == {1}


def test_a_steady_drift_favours_nobody():
    drift = (0.9**window for window in itertools.count())
    speeds = race(lambda *_: next(drift), "abc", 4, 1)
    assert paired_ratio(speeds["a"], speeds["c"]).value == pytest.approx(1)


def test_identical_settings_are_timed_once():
    answer = {"num_workers": 2, "prefetch_factor": 2, "pin_memory": False, "persistent_workers": True}
    calls = itertools.count(1)
    speeds = race(lambda *_: next(calls), [Contender(2, 2, True), Contender.of(answer)], 2, 1)
    assert list(speeds.values()) == [[1, 2]]


def test_a_paired_ratio_has_students_interval():
    ratio = paired_ratio([10 * math.e, 5 * math.e**2, 7 * math.e**3], [10, 5, 7])
    margin = 4.303 / math.sqrt(3)
    assert [math.log(x) for x in (ratio.low, ratio.value, ratio.high)] == pytest.approx(
        [2 - margin, 2, 2 + margin], abs=1e-3
    )
