import itertools
import mmap
import sys
from functools import partial

import pytest
from torch.utils.data import DataLoader

from autotune import wrap
from autotune.cache import estimate
from autotune.cache.estimate import PlainCost, Survey
from autotune.job.live import job
from autotune.loading import counters, worker
from autotune.loading.refaults import read_usage
from autotune.tuning.cost import Cost
from autotune.tuning.reading import Window
from autotune.tuning.savings import Savings
from autotune.tuning.settings import Settings
from tests.guess.forcing import forced
from tests.live.fixtures import new_job  # noqa: F401


def touch(kept, _ticket):
    block = mmap.mmap(-1, 40_000_000)
    block.madvise(mmap.MADV_NOHUGEPAGE)
    block[:: mmap.PAGESIZE] = bytes(len(block[:: mmap.PAGESIZE]))
    if kept is None:
        block.close()  # the profiler's thread may hold this frame a little longer
    else:
        kept.append(block)
    estimate.leave(Survey(plain=[1.0]))


@pytest.mark.skipif(sys.platform != "linux", reason="only there do workers keep their heap")
@pytest.mark.parametrize("is_given_back", [True, False])
def test_only_faults_on_memory_that_was_given_back_count(monkeypatch, is_given_back):
    kernel_clock = iter([0, 0.0001])
    monkeypatch.setattr(counters, "read_usage", lambda: read_usage()._replace(kernel_seconds=next(kernel_clock)))
    loaded = counters.load_alone(counters.Counters(), partial(touch, None if is_given_back else []), 1, None, False)
    assert loaded.cost.refault_seconds == 0.0001 * is_given_back
    assert (loaded.survey.plain_cost.refaults > 0) == is_given_back
    assert sum(loaded.survey.plain + loaded.survey.refaults) == pytest.approx(1)


@pytest.mark.parametrize(("spared", "plain_load"), [(0.08, 0.23), (0, 0.15), (0.2, 0.23)])
@pytest.mark.parametrize("cause", ["refault_seconds", "pool_seconds"])
def test_loading_that_is_cheaper_in_a_worker_is_a_gain_only_as_far_as_a_cause_explains_it(cause, spared, plain_load):
    own, pooled = Window(Settings(), 0, 0), Window(Settings(stock=False).updated(num_workers=2), 0, 0)
    savings = Savings(Settings())
    for _ in range(50):
        own.add(0.23, 0.03, Cost(0.23, 0.23, **{cause: spared}))
        pooled.add(0.045, 0.03, Cost(0.15, 0.15))
    for window in (own, pooled):
        savings.add(window, window.reading(float("inf"), 0, 0), is_crowded=False)
    assert savings.seconds == pytest.approx(50 * (plain_load - 0.045), rel=0.02)


def test_the_trainers_wait_for_its_native_threads_is_counted_apart(monkeypatch):
    monkeypatch.setattr(counters, "load", lambda *_: counters.Loaded(1, seconds=0.3, cpu_seconds=0.2))
    monkeypatch.setattr(counters, "_cpu_seconds_without_other_python_threads", iter([0, 0.35]).__next__)
    cost = counters.load_alone(counters.Counters(), None, 1, None, False).cost
    assert (cost.cpu_seconds, cost.pool_seconds, cost.native_seconds) == pytest.approx((0.3, 0.1, 0.05))


def test_a_sample_costs_the_plain_run_its_refaults_wherever_it_was_timed():
    in_trainer, in_worker, total = Survey(plain=[0.24] * 6), Survey(plain=[0.16]), Survey(served=[0.01] * 3)
    in_trainer.set_refaults_apart(1 / 3)
    for one in (in_trainer, in_worker, in_worker, in_worker):
        total.add(one)
    assert total.before_and_after(3) == pytest.approx((0.16 + 0.08 * 6 / 8, 0.01))
    later_trial = Survey(plain=[0.15], served=[0.01] * 3)
    assert later_trial.before_and_after(3, PlainCost(0.16, 0.08)) == pytest.approx((0.23, 0.01))


def churn(samples):
    touch(None, None)
    return samples


@pytest.mark.skipif(sys.platform != "linux", reason="only there do workers keep their heap")
def test_the_users_own_workers_tell_their_refaults_too(new_job, monkeypatch):  # noqa: F811
    clock = itertools.count(0, 0.0001)
    monkeypatch.setattr(worker, "read_usage", lambda **how: read_usage(**how)._replace(kernel_seconds=next(clock)))
    new_job()
    with forced(None):
        list(wrap(DataLoader(range(8), collate_fn=churn, num_workers=1)))
    (tuner,) = job.current()._tuners.values()
    assert tuner.last_load.refault_seconds == pytest.approx(0.0001)
