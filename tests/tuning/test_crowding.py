"""Workers that wait for a core must not hide that storage has got faster, nor hide storage that is still slow."""

import multiprocessing
import os
import time

import pytest

from autotune.probe.thread import CoreWait
from autotune.tuning.cost import Cost
from autotune.tuning.reading import Window
from autotune.tuning.savings import Savings
from autotune.tuning.settings import Settings

STEP, CPU, STORAGE, BATCHES = 0.01, 0.005, 0.06, 100


def saved(*tuned):
    """Each of `tuned` is a reading's workers, wait for storage, CPU time and wait for a core, and if it was crowded."""
    savings = Savings(Settings())
    for workers, storage, cpu, queued, is_crowded in ((0, STORAGE, 1.5 * CPU, 0, False), *tuned):
        window, load = Window(Settings().updated(num_workers=workers), 0, 0), storage + cpu + queued
        for _ in range(BATCHES):
            window.add(0 if workers else load, STEP, Cost(load, cpu, queued_seconds=queued))
        savings.add(window, window.reading(float("inf"), 0, 0), is_crowded=is_crowded)
    return savings.seconds / BATCHES / len(tuned)


@pytest.mark.parametrize("is_crowded", [False, True])
def test_a_wait_for_a_core_is_not_taken_for_the_storage_that_was_slow_at_first(is_crowded):
    assert saved((16, 0, CPU, 0.05, is_crowded)) == pytest.approx(CPU)


def test_storage_that_stays_slow_counts_though_the_cores_are_full():
    assert saved((16, STORAGE, CPU, 0.05, True)) == pytest.approx(STORAGE + CPU)


def test_where_the_system_does_not_count_it_any_wait_on_full_cores_may_be_for_one():
    assert saved((16, STORAGE, CPU, 0, True)) == pytest.approx(CPU)


def test_computing_is_priced_as_it_was_when_the_cores_had_room():
    assert saved((2, 0, CPU, 0, False), (16, 0, 1.4 * CPU, 0.05, True)) == pytest.approx(CPU)


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


@pytest.mark.skipif(not os.path.exists("/proc/thread-self/schedstat"), reason="only Linux counts it")
def test_a_thread_that_shares_its_core_is_seen_to_wait():
    allowed, wait = os.sched_getaffinity(0), CoreWait()
    os.sched_setaffinity(0, {min(allowed)})
    rival = multiprocessing.get_context("fork").Process(target=spin, args=(60,))
    try:
        rival.start()
        before = wait.seconds()
        spin(0.1)
        assert wait.seconds() > before
    finally:
        rival.kill()
        rival.join()
        os.sched_setaffinity(0, allowed)
