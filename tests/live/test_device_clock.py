"""The stopwatch and the report on a simulated GPU, in virtual time."""

import math
import re
import time
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from autotune import wrap
from autotune.job.live import iterator, job, timeline
from autotune.job.live.summary import _Account, summary
from autotune.job.live.timeline import Stopwatch, Timeline
from autotune.loading import accelerator
from autotune.tuning.cost import Cost
from autotune.tuning.reading import Reading, Window
from autotune.tuning.settings import Settings
from autotune.tuning.trial import Trial
from benchmarks.plan import QUEUES
from benchmarks.simulated_gpu import SimulatedEvent, SimulatedGpu

STEP = 0.05


def virtual_gpu():
    """Return a GPU on a clock that moves only when someone sleeps."""
    now = [0.0]
    return SimulatedGpu(lambda: now[0], lambda seconds: now.__setitem__(0, now[0] + seconds))


def simulate(patch):
    gpu = virtual_gpu()
    for module in (timeline, iterator):
        patch.setattr(module, "time", types.SimpleNamespace(perf_counter=gpu.now, time=time.time))
    patch.setattr(accelerator, "timed_device", lambda: accelerator.Device(gpu, 0))
    return gpu


@pytest.fixture
def gpu(monkeypatch):
    return simulate(monkeypatch)


def stopwatch_with_laps(shared=None):
    laps = []
    return Stopwatch(shared or Timeline(), lambda: laps.append), laps


def fetch(stopwatch, gpu, seconds):
    asked = stopwatch.ask()
    gpu.sleep(seconds)
    stopwatch.leave(asked, has_batch=True)


@given(loads=st.lists(st.floats(0, 8 * STEP), min_size=2, max_size=80), queue=st.sampled_from(QUEUES))
def test_the_laps_add_up_to_the_devices_own_idle_time_and_never_delay_the_host(loads, queue):
    with pytest.MonkeyPatch.context() as patch:
        gpu, untimed = simulate(patch), virtual_gpu()
        stopwatch, laps = stopwatch_with_laps()
        for load in loads:
            fetch(stopwatch, gpu, load)
            gpu.step(STEP, queue)
            untimed.sleep(load)
            untimed.step(STEP, queue)
        assert gpu.now() == untimed.now()
        gpu.synchronize()
        gpu.sleep(1e-6)
        stopwatch.ask()
    assert len(laps) == len(loads)
    assert sum(lap.wait for lap in laps[1:]) == pytest.approx(gpu.idle_seconds, abs=1e-5)
    assert [lap.step for lap in laps] == pytest.approx([STEP] * len(laps), abs=1e-5)


def test_a_wait_for_a_second_loader_is_no_part_of_the_step(gpu):
    shared = Timeline()
    (first, first_laps), (second, second_laps) = stopwatch_with_laps(shared), stopwatch_with_laps(shared)
    for _ in range(20):
        fetch(first, gpu, 0.02)
        fetch(second, gpu, 0.1)
        gpu.step(STEP, "2")
    assert first_laps[-1][:2] == pytest.approx((0, STEP))
    assert second_laps[-1][:2] == pytest.approx((0.07, STEP))


def test_no_event_is_touched_during_a_graph_capture_and_timing_goes_on_afterwards(gpu):
    stopwatch, laps = stopwatch_with_laps()
    for number in range(40):
        gpu.is_capturing = 10 <= number < 14
        fetch(stopwatch, gpu, 0.03)
        gpu.step(STEP, "2")
    assert laps[-1][:2] == pytest.approx((0, STEP))


def test_after_an_error_of_the_device_the_hosts_clock_takes_over(gpu, monkeypatch):
    stopwatch, laps = stopwatch_with_laps()
    for number in range(30):
        if number == 10:
            monkeypatch.setattr(SimulatedEvent, "elapsed_time", lambda *_: 1 / 0)
        fetch(stopwatch, gpu, 0.03)
        gpu.step(STEP, "2")
    assert len(laps) == 29
    assert laps[-1][:2] == pytest.approx((0.03, 0.02))


def test_events_are_used_again(gpu, monkeypatch):
    made = []
    monkeypatch.setattr(gpu, "Event", lambda **_: made.append(None) or SimulatedEvent(gpu))
    stopwatch, _ = stopwatch_with_laps()
    for _ in range(500):
        fetch(stopwatch, gpu, 0.01)
        gpu.step(STEP, "2")
    assert len(made) < 12


def report_of(gpu, load, queue, batches=300):
    class Stored:
        def __len__(self):
            return batches

        def __getitem__(self, index):
            gpu.sleep(load)
            return index

    for _ in wrap(DataLoader(Stored())):
        gpu.step(STEP, queue)
    return closing_report(gpu)


def closing_report(gpu, **changes):
    current = job.current()
    options = replace(current.options, **changes)
    return summary(options, options.began + gpu.now(), current.timeline, list(current._tuners.values()))


@pytest.mark.parametrize("queue", ["2", "50", "copy"])
def test_loading_that_the_device_hides_gets_no_worker_and_no_claim(gpu, queue):
    said = report_of(gpu, 0.03, queue)
    assert said.startswith("The GPU waited for data 0% of the time.\n")
    assert not re.search("worker|saved", said)


@pytest.mark.parametrize("queue", QUEUES)
@pytest.mark.parametrize("load", [0.03, 0.06, 0.4])
def test_the_report_leads_with_the_devices_own_idle_share(gpu, new_job, load, queue):
    new_job(watch=True)
    share = re.match(r"The GPU waited for data (\d+)% of the time\.", report_of(gpu, load, queue))[1]
    assert int(share) == pytest.approx(100 * gpu.idle_seconds / gpu.free_at, abs=1)


def count_a_trial(tuner, batches, wait):
    trial = Window(Settings(num_workers=2, stock=False), 0, 1)
    for _ in range(batches):
        trial.add(wait, STEP, Cost(0.1))
    tuner.controller.savings.add(trial, trial.reading(math.inf, 0, 0), is_crowded=False)


@pytest.mark.parametrize("has_won", [False, True])
def test_time_that_was_saved_during_trials_is_claimed_only_if_one_of_them_won(gpu, new_job, has_won):
    new_job(watch=True)
    report_of(gpu, 0.1, "0")
    (tuner,) = job.current()._tuners.values()
    count_a_trial(tuner, batches=100, wait=0)
    tuner.controller.has_changed = has_won
    assert ("saved about" in closing_report(gpu)) == has_won
    assert "saved about" not in closing_report(gpu, start_seconds=tuner.controller.savings.seconds)


def test_a_trial_that_is_still_open_when_the_job_ends_is_judged(gpu, new_job, monkeypatch):
    new_job(watch=True)
    report_of(gpu, 0.1, "0")
    (tuner,) = job.current()._tuners.values()
    controller, trial = tuner.controller, Settings(num_workers=2, stock=False).updated(prefetch_factor=2)
    monkeypatch.setattr("autotune.tuning.limits.Allowed.permits", lambda *_: True)
    controller._trial = Trial(trial)
    controller._switch(trial, math.inf)
    for _ in range(100):
        controller.window.add(0, STEP, Cost(0.1))
    assert "saved about" not in closing_report(gpu)
    tuner.judge_last_trial()
    assert "saved about" in closing_report(gpu)


def test_a_thread_that_reads_ahead_is_not_said_to_be_the_job_waiting(gpu, new_job):
    new_job(watch=True)
    with ThreadPoolExecutor(1) as pool:
        said = pool.submit(report_of, gpu, 0.1, "0").result()
    assert ("is not known" in said, "waiting for data" in said) == (True, False)


def test_what_a_lost_trial_cost_is_owned_up_to(gpu, new_job):
    new_job(watch=True)
    report_of(gpu, 0.1, "0")
    (tuner,) = job.current()._tuners.values()
    assert "cost the job" not in closing_report(gpu)
    count_a_trial(tuner, batches=20, wait=0.3)
    assert "Trying other settings cost the job up to 4" in closing_report(gpu)


def test_the_wait_for_workers_to_get_ready_comes_off_the_gain(gpu, new_job):
    new_job(watch=True)
    report_of(gpu, 0.1, "0")
    (tuner,) = job.current()._tuners.values()
    count_a_trial(tuner, batches=100, wait=0)
    tuner.controller.has_changed = True
    assert "saved about" in closing_report(gpu)
    tuner.held_at = Settings(num_workers=2, stock=False)
    tuner._receiver()(types.SimpleNamespace(is_first=False, wait=10))
    assert "saved about" not in closing_report(gpu)


@pytest.mark.parametrize(("has_peers", "launched_ago", "total"), [(False, 99, 45), (True, 99, 55), (True, 5, 50)])
def test_a_ranks_job_begins_with_its_launchers_start_up(gpu, new_job, monkeypatch, has_peers, launched_ago, total):
    new_job(watch=True)
    report_of(gpu, 0.1, "0")
    (tuner,) = job.current()._tuners.values()
    tuner.controller.has_peers = has_peers
    monkeypatch.setattr("autotune.job.live.summary.launcher_cpu_seconds", lambda: 10)
    said = closing_report(gpu, command_began=job.current().options.began - launched_ago)
    assert f"Where the job's {total}" in said


@pytest.mark.parametrize(("pool_share", "saved"), [(0, 5), (0.2, 6.25), (0.9, 10)])
def test_the_cache_is_credited_with_the_wait_for_native_threads_that_it_spared(gpu, new_job, pool_share, saved):
    new_job(watch=True)
    report_of(gpu, 0, "0")
    (tuner,) = job.current()._tuners.values()
    tuner.spared_seconds = 5
    tuner.controller.earliest = Reading(Settings(), STEP, wait=1, load=1, load_cpu=1, pool_cpu=pool_share)
    assert _Account.of(tuner, has_device=True).saved_by_cache == pytest.approx(saved)


@pytest.mark.parametrize(("length", "unhidden_steps"), [(20, 60), (30, 20), (300, 4)])
def test_the_cache_is_credited_with_the_steps_that_end_an_epoch(gpu, new_job, length, unhidden_steps):
    new_job(watch=True)
    report_of(gpu, 0, "0")
    (tuner,) = job.current()._tuners.values()
    tuner.own, tuner.length, tuner.spared_seconds = Settings(num_workers=4), length, 40
    tuner.room = lambda: types.SimpleNamespace(cores=2)
    saved = _Account.of(tuner, has_device=True).saved_by_cache
    assert saved == pytest.approx(40 / 2 - (300 - unhidden_steps) * STEP, abs=0.1)
