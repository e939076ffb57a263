import itertools
import math

import pytest

from benchmarks.arithmetic import growth, paired_ratio
from benchmarks.contenders import best_answer, loader_answer, stock, stock_grid
from benchmarks.parts.grids import best_of
from benchmarks.plan import Plan
from benchmarks.racing import race
from benchmarks.window import batches_per_second, plan_window


def timed(waits, seconds=1, **shape):
    """The speed read from batches that each cost the next of `waits`, on a simulated clock."""
    now = 0.0

    def step(wait):
        nonlocal now
        now += wait

    window = plan_window(seconds, **{"workers": 0, "stockpile": 0, "epoch_batches": 10_000, "cached": False, **shape})
    return batches_per_second(iter(waits), step, window, lambda: now)


def test_a_stockpile_built_during_a_slow_first_step_is_not_timed():
    waits = itertools.chain([5], [0.001] * 32, itertools.repeat(0.1))
    assert timed(waits, workers=2, stockpile=32) == pytest.approx(10)


@pytest.mark.parametrize("seconds", [0.1, 1, 2.5])
def test_workers_that_deliver_in_bursts_are_timed_in_whole_rounds(seconds):
    assert timed(itertools.cycle([0.73, *[0.01] * 7]), seconds, workers=8, stockpile=16) == pytest.approx(10)


def test_a_short_epoch_pays_for_its_restart():
    assert timed(itertools.cycle([1.54, *[0.01] * 16]), 0.1, workers=2, epoch_batches=17) == pytest.approx(10)


def test_a_cache_is_timed_on_exactly_its_second_epoch():
    assert timed([1] * 60 + [0.1] * 60, 0, epoch_batches=60, cached=True) == pytest.approx(10)


def test_a_steady_drift_favours_nobody():
    drift = (0.9**window for window in itertools.count())
    speeds = race(lambda *_: next(drift), {"a": stock(0), "b": stock(1), "c": stock(2)}, 4, 1)
    assert paired_ratio(speeds["a"], speeds["c"]).value == pytest.approx(1)


def test_identical_settings_are_timed_once():
    profile = {"loader": {"num_workers": 2, "persistent_workers": True}, "pipeline": None}
    entrants = {"grid": stock(2, persistent=True), "loader": loader_answer(profile), "best": best_answer(profile, "p")}
    calls = itertools.count(1)
    assert race(lambda *_: next(calls), entrants, 2, 1) == {"grid": [1, 2], "loader": [1, 2], "best": [1, 2]}


def test_one_lucky_window_does_not_win_the_grid():
    luck = iter([100])

    def timer(contender, *_):
        workers = contender.settings.num_workers
        return next(luck, 1) if workers == 0 else 20 - abs(workers - 6)

    assert best_of(timer, stock_grid(2), Plan())["pick"]["settings"]["num_workers"] == 6


def test_a_paired_ratio_has_students_interval():
    ratio = paired_ratio([10 * math.e, 5 * math.e**2, 7 * math.e**3], [10, 5, 7])
    margin = 4.303 / math.sqrt(3)
    assert [math.log(x) for x in (ratio.low, ratio.value, ratio.high)] == pytest.approx(
        [2 - margin, 2, 2 + margin], abs=1e-3
    )


def test_growth_leaves_out_the_warm_up():
    assert growth([99, 1, 5, 4, 6, 6, 8, 7]) == (5, 8)
