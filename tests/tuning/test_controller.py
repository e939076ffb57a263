"""The live tuner's decisions, without a clock."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.tuning.controller import Controller, Remembered
from autotune.tuning.cost import Cost
from autotune.tuning.limits import Allowed, Room
from autotune.tuning.policy import is_storage_saturated, propose
from autotune.tuning.reading import Batch, Reading, Window
from autotune.tuning.savings import Savings
from autotune.tuning.settings import Settings
from tests.tuning.simulated_job import Costs, Rank, simulate

KINDS = {
    "storage": Costs(reading=0.2, cpu=0.002),
    "object store": Costs(reading=0.8, cpu=0.005),
    "decoding": Costs(cpu=0.3),
    "both": Costs(step=0.05, reading=0.3, cpu=0.1),
    "crowded": Costs(reading=0.144, best_readers=6),
    "outliers": Costs(reading=0.03, outliers=0.1),
    "light": Costs(cpu=0.01),
}


def workers(count, prefetch=2):
    return Settings().updated(num_workers=count, prefetch_factor=prefetch)


def rate(ends, since=0):
    later = [end for end in ends if end >= since]
    return len(later) / (ends[-1] - since)


def best_fixed(costs, **machine):
    grid = [workers(count, depth) for count in (1, 2, 4, 6, 8, 12, 16, 24, 32, 48) for depth in (2, 8)]
    return max(rate(simulate(costs, 15, own=own, fixed=True, **machine)[1], 5) for own in grid)


@pytest.mark.parametrize(("cores", "ranks"), [(2, 1), (16, 1), (64, 4), (192, 8)])
@pytest.mark.parametrize("kind", KINDS)
def test_it_soon_runs_about_as_fast_as_the_best_fixed_setting(kind, cores, ranks):
    _, ends = simulate(KINDS[kind], 60, cores=cores, ranks=ranks)
    assert rate(ends, 30) > 0.9 * best_fixed(KINDS[kind], cores=cores, ranks=ranks)


@pytest.mark.parametrize("cores", [2, 16])
@pytest.mark.parametrize("own", [0, 1, 2, 4])
@pytest.mark.parametrize("pool_gain", [0.5, 1.3])
def test_native_threads_that_crowd_the_cores_are_capped(cores, own, pool_gain):
    costs = Costs(cpu=0.1, pool_gain=pool_gain)
    (rank,), ends = simulate(costs, 90, cores=cores, own=workers(own), allowed={"capping": True})
    assert rank.controller.kept.cap_native_threads
    assert rate(ends, 70) > 0.9 * min(cores / costs.cpu, 1 / costs.step)


@pytest.mark.parametrize(("pool_gain", "capping"), [(0, True), (0.5, False)])
def test_no_cap_is_tried_without_busy_threads_or_without_leave(pool_gain, capping):
    (rank,), _ = simulate(Costs(cpu=0.1, pool_gain=pool_gain), own=workers(2), allowed={"capping": capping})
    assert not any(one.cap_native_threads for one in rank.tried)


def test_native_threads_that_beat_workers_keep_their_cores():
    allowed = {"capping": True, "most_workers": 1}
    (rank,), _ = simulate(Costs(cpu=0.2, pool_gain=4), cores=8, own=workers(1), allowed=allowed)
    assert any(one.cap_native_threads for one in rank.tried)
    assert not rank.controller.kept.cap_native_threads


def test_ranks_that_decode_keep_to_their_share_of_the_cores():
    job, _ = simulate(Costs(cpu=2), 200, cores=192, ranks=8)
    assert all(20 <= rank.controller.kept.processes <= 30 for rank in job)


def test_it_follows_storage_that_slows_down_and_gives_workers_back_afterwards():
    def costs_at(now):
        return Costs(reading=0.3 if 20 < now < 50 else 0.03)

    (slow,), ends = simulate(costs_at, 49)
    (fast_again,), _ = simulate(costs_at, 70)
    assert rate(ends, 35) > 45
    assert slow.controller.kept.processes >= 15
    assert fast_again.controller.kept.processes <= 3


def test_with_nothing_to_wait_for_it_tries_nothing():
    (rank,), _ = simulate(Costs(cpu=0.0002, drift=0.2), 300)
    assert rank.tried == {Settings()}


@pytest.mark.parametrize("drift", [0, 0.1])
def test_a_wait_that_a_device_hides_is_rarely_taken_for_a_gain(drift):
    costs = Costs(step=0.1, reading=0.04, hidden=True, drift=drift)
    savings = [simulate(costs, 60, seed=seed)[0][0].controller.savings_so_far() for seed in range(40)]
    assert sum(one.is_borne_out and one.seconds > 0.03 * 60 for one in savings) <= (1 if drift else 0)


def test_once_settled_it_stays_quiet():
    (early,), _ = simulate(KINDS["storage"], 30)
    (late,), _ = simulate(KINDS["storage"], 600)
    assert len(late.changes) == len(early.changes) <= 2


def test_a_remembered_setting_is_tried_first_and_dropped_if_it_no_longer_pays():
    found = Remembered(replace(workers(44), stock=False), 0.021)
    (rank,), _ = simulate(KINDS["object store"], 20, remembered=found)
    assert [change.after.settings for change in rank.changes] == [found.settings]
    (rank,), _ = simulate(KINDS["crowded"], 90, remembered=found)
    assert rank.controller.kept.processes <= 8


@settings(max_examples=60)
@given(
    costs=st.builds(Costs, reading=st.floats(0, 0.5), cpu=st.floats(0, 0.2), step=st.floats(0.005, 0.2)),
    own=st.sampled_from([0, 1, 4]),
    most=st.integers(4, 12),
    queue=st.booleans(),
    spare=st.integers(0, 20),
)
def test_it_never_tries_what_is_not_allowed_or_does_not_fit(costs, own, most, queue, spare):
    allowed, room = {"most_workers": most, "queue": queue}, {"spare_files": 0 if spare < 3 else 1000}
    (rank,), _ = simulate(costs, 20, own=workers(own), allowed=allowed, room=room)
    for tried in rank.tried:
        assert min(1, own) <= tried.processes <= (most if room["spare_files"] else own)
        assert queue or tried.processes or not tried.batches_ahead


def test_a_save_is_no_step_but_a_burst_of_accumulated_batches_is():
    def step_seen(steps):
        window = Window(Settings(), 0, 1e9)
        for step in steps:
            window.add(0, step, Cost())
        return window.reading(1000, 0, 0).step

    assert step_seen([0.02] * 20 + [5] + [0.02] * 20) == pytest.approx(0.02)
    assert step_seen([0, 0, 0, 2] * 3) == pytest.approx(0.5)


def test_a_gain_is_counted_from_the_last_reading_before_the_change():
    [rank], _ = simulate(lambda now: Costs(reading=0.2 if now > 3 else 0), 30, allowed={"forks": False})
    assert rank.controller.first is rank.changes[0].before


def saved_and_true(costs_at, seconds=60, **machine):
    """What the controller says that it saved, and how much longer the same batches take when nothing is tuned."""
    (rank,), ends = simulate(costs_at, seconds, **machine)
    _, plain = simulate(costs_at, 50 * seconds, fixed=True, **machine)
    return rank.controller.savings_so_far(), plain[len(ends) - 1] - ends[-1], ends[-1]


@pytest.mark.parametrize("own", [0, 1])
@pytest.mark.parametrize("kind", ["storage", "decoding", "both", "crowded"])
def test_the_claimed_gain_is_the_true_one(kind, own):
    savings, true, took = saved_and_true(KINDS[kind], own=workers(own), cores=4)
    assert savings.is_borne_out
    assert savings.seconds + took == pytest.approx(true + took, rel=0.15)


@pytest.mark.parametrize("seed", range(5))
def test_loading_that_warms_up_by_itself_is_not_credited_to_workers_and_they_go(seed):
    (rank,), _ = simulate(lambda now: Costs(reading=0.3 if now < 1 else 0.0001), 60, seed=seed)
    assert rank.controller.savings_so_far().seconds < 1
    assert not rank.controller.savings_so_far().is_borne_out
    assert rank.controller.kept == Settings()


def test_storage_that_warms_up_while_workers_crowd_the_cores_is_not_credited_to_them():
    savings, true, took = saved_and_true(lambda now: Costs(cpu=0.1, reading=0.3 * (now < 2)), 20)
    assert savings.seconds + took < 1.15 * (true + took)


@pytest.mark.parametrize(
    "reading_at",
    [lambda now: 0.1 * (now < 5), lambda now: 0.1 * max(0, 1 - now / 8), lambda now: 0.2 if now < 8 else 0.06],
    ids=["at once", "gradually", "in part"],
)
def test_storage_that_gets_faster_with_time_would_have_for_the_plain_run_too(reading_at):
    savings, true, took = saved_and_true(lambda now: Costs(reading=reading_at(now)), 20)
    assert savings.seconds + took == pytest.approx(true + took, rel=0.15)


def test_a_change_is_undone_once_it_only_slows_the_step():
    def costs_at(now):
        return Costs(cpu=0.1 if now < 10 else 0.004, step_cost_of_workers=0.01)

    (rank,), _ = simulate(costs_at, 60, allowed={"queue": False})
    assert rank.changes[0].after.settings.processes
    assert rank.controller.kept == Settings()


def test_timing_the_users_settings_again_costs_a_long_job_next_to_nothing():
    _, ends = simulate(KINDS["storage"], 900)
    assert rate(ends, 30) > 0.985 / (KINDS["storage"].step + 0.0003)


@pytest.mark.parametrize(("batch_bytes", "is_tried"), [(40e6, True), (1e6, False)])
def test_behind_a_queue_that_keeps_up_workers_are_tried_only_for_large_batches(batch_bytes, is_tried):
    (rank,), _ = simulate(Costs(step=0.025, cpu=0.015), 20, room={"batch_bytes": batch_bytes})
    assert any(one.processes for one in rank.tried) == is_tried


@pytest.mark.parametrize(("to_beat", "is_cut_short"), [(0.04, True), (0.06, False)])
def test_a_noisy_trial_that_is_behind_is_not_timed_to_the_end(to_beat, is_cut_short):
    window, steps = Window(workers(1), 0, 0.5, to_beat=to_beat), itertools.cycle([0.035, 0.065])
    while not window.add(0, next(steps), Cost(0.01, 0.01)):
        pass
    assert (window.seconds < 1) == is_cut_short


def test_timing_settings_again_that_are_plainly_slower_takes_a_few_batches():
    costs = Costs(step=0.05, reading=0.025)
    (rank,), ends = simulate(costs, 60)
    slow = [later - end for end, later in itertools.pairwise(ends) if end > 2 and later - end > 0.065]
    assert (rank.controller.savings.checks, 3 < len(slow) < 9) == (1, True)


@pytest.mark.parametrize(("first_step", "checks"), [(0.05, 0), (0.07, 1)])
def test_a_modest_gain_is_soon_checked_only_if_the_first_reading_may_have_been_cold(first_step, checks):
    (rank,), _ = simulate(lambda now: Costs(step=first_step if now < 0.4 else 0.05, reading=0.03), 20)
    assert (rank.controller.has_changed, rank.controller.savings.checks) == (True, checks)


def test_after_a_setback_a_job_that_waits_is_soon_looked_at_again():
    (rank,), _ = simulate(KINDS["storage"], 5, allowed={"most_workers": 0, "queue": False})
    rank.controller.impose(Settings())
    assert any(rank.controller.window.add(0.2, 0.02, Cost(0.2)) for _ in range(4))


def test_workers_that_are_slow_to_start_come_as_the_wait_pays_for_them():
    allowed = {"forks": False, "start_seconds": 3, "queue": False}
    (rank,), _ = simulate(KINDS["storage"], 6, allowed=allowed)
    assert 2 <= rank.controller.kept.processes <= 4


def test_a_window_in_which_loading_was_getting_cheaper_ends_with_that_and_starts_no_trial():
    rank = Rank(workers(2), 16, {}, {})
    controller = rank.controller
    for _ in range(200):
        controller.note_flux(is_over=False)
        rank.count(0.1, 0.02, 0.24, (0.24, 0))
    controller.note_flux(is_over=False)
    straddling = controller.window
    controller.note_flux(is_over=True)
    for _ in range(2):
        rank.count(0.1, 0.02, 0.24, (0.24, 0))
    assert (controller.window is straddling, rank.tried) == (False, {workers(2)})
    for _ in range(20):
        rank.count(0.1, 0.02, 0.24, (0.24, 0))
    assert max(one.processes for one in rank.tried) > 2


def test_stand_ins_beside_persistent_workers_are_priced_with_their_restarts():
    own = workers(2).updated(persistent_workers=True)
    allowed = Allowed(own=own, least_workers=2, worker_step=2, epoch_batches=24, start_seconds=0.1)
    starved = Reading(own, step=0.01, wait=0.09, load=0.2, load_cpu=0.001, batches=24)
    assert allowed.restart_seconds(own) == 0
    assert propose([starved], allowed, Room(cores=16)).processes == 8


def test_slow_batches_get_no_deeper_prefetch_than_an_epoch_can_fill():
    uneven = Reading(workers(8), step=0.01, wait=0.02, load=0.05, load_deviation=0.1, slowest_load=0.5, batches=48)
    depths = [
        propose([uneven], Allowed(own=workers(8), most_workers=8, epoch_batches=length), Room(cores=16)).prefetch_factor
        for length in (12, 1000)
    ]
    assert depths == [2, 16]


@pytest.mark.parametrize(("cold_seconds", "is_tried"), [(0.3, False), (60, True)])
def test_workers_for_large_batches_are_not_started_for_a_wait_that_ends_by_itself(cold_seconds, is_tried):
    def costs_at(now):
        return Costs(cpu=0.015 if now < cold_seconds else 0)

    (rank,), _ = simulate(costs_at, 3, room={"batch_bytes": 50e6})
    assert (len(rank.tried) > 1) == is_tried


@pytest.mark.parametrize(("second_epoch_at", "saved"), [(105, 10), (None, 10 / 6), (90, 10 / 6), (120, 10 / 6)])
def test_what_a_cold_first_epoch_saved_stays_saved_but_not_what_a_slow_minute_did(second_epoch_at, saved):
    savings, numbers = Savings(Settings()), itertools.count()

    def add(settings, batches, wait, load, **options):
        window = Window(settings, 0, 0)
        for _ in range(batches):
            window.add(wait, 0.02, Cost(load), is_first=next(numbers) in (0, second_epoch_at))
        savings.add(window, Reading(settings, step=0.02, wait=wait, load=load), is_crowded=False, **options)

    add(Settings(), 5, 0.1, 0.1)
    add(workers(6), 100, 0, 0.1)
    add(workers(6), 100, 0, 0, has_shifted=True)
    assert savings.seconds == pytest.approx(saved)


@pytest.mark.parametrize(("load", "epochs", "is_tried"), [(0.01, 5, True), (0.3, 5, False), (0.3, 20, True)])
def test_stand_ins_that_stay_are_tried_once_restarts_have_cost_as_much_as_their_rehearsals(load, epochs, is_tried):
    own = Settings(num_workers=4, prefetch_factor=2)
    controller = Controller(own)
    controller.window.batches = 6 * epochs * [Batch(0, 0.01, False)]
    reading = Reading(own, step=0.02, wait=0.05, load=load, load_cpu=load)
    controller.conclude(reading, Allowed(own=own, may_persist=True, epoch_batches=6, start_seconds=0.03), Room(cores=2))
    assert controller.settings.persistent_workers == is_tried


def test_steps_that_begin_after_skipped_batches_are_not_charged_to_the_workers():
    controller, nothing = Controller(Settings()), Allowed(own=Settings(), most_workers=0, queue=False)

    def run(settings, batches, wait, step):
        controller.window = Window(settings, 0, 0, batches=batches * [Batch(0, 0, False)], waited=batches * wait)
        controller.conclude(Reading(settings, step, wait, load=0.007, load_cpu=0.007), nothing, Room(cores=2))

    run(Settings(), 10, 0.007, 0)
    controller.impose(workers(2))
    run(workers(2), 1000, 0.004, 0)
    run(workers(2), 100, 0, 0.025)
    run(Settings(), 10, 0.007, 0.025)
    assert controller.savings.seconds == pytest.approx(1000 * 0.003 + 100 * 0.007)


def test_an_epochs_first_wait_brings_a_batch_from_every_worker():
    window = Window(workers(4), 0, 0)
    for wait in [0.28, 0, 0, 0] * 3:
        window.add(wait, 0.03, Cost(0.4, 0.2))
    assert 20 * window.reading(20, 0, 0).period == pytest.approx(5 * 0.4 + 4 * 0.03)


@pytest.mark.parametrize(("start_wait", "is_tried"), [(0.002, False), (0, True)])
def test_a_wait_for_an_epochs_first_batch_is_not_met_with_more_prefetch(start_wait, is_tried):
    own = workers(4)
    stock = Reading(own, step=0.02, wait=0.002, start_wait=start_wait, load=0.022, load_cpu=0.002, batches=50)
    history = [replace(stock, settings=own.updated(stock=False)), stock]
    trial = propose(history, Allowed(own=own, least_workers=4, worker_step=4, epoch_batches=50), Room(cores=2))
    assert (trial is not None) == is_tried


def test_of_workers_that_take_turns_at_the_storage_few_are_kept_and_the_cause_is_known():
    (rank,), _ = simulate(Costs(reading=0.1, channels=2), 60, cores=16)
    assert rank.controller.kept.processes <= 3
    assert is_storage_saturated(rank.controller.history, 16)


@pytest.mark.parametrize("kind", ["storage", "decoding", "outliers"])
def test_storage_is_not_blamed_where_it_keeps_up(kind):
    (rank,), _ = simulate(KINDS[kind], 30, allowed={"most_workers": 4})
    assert not is_storage_saturated(rank.controller.history, 2)


def test_storage_that_got_faster_is_not_taken_for_saturated():
    earlier = Reading(workers(6), step=0.01, wait=0.002, load=0.05, load_cpu=0.005)
    now = Reading(workers(3), step=0.01, wait=0.003, load=0.014, load_cpu=0.004)
    assert not is_storage_saturated([earlier, now], 2)


def test_a_noisy_trial_that_is_far_behind_ends_once_it_has_lost_half_a_second():
    window, waits = Window(workers(1), 0, 0.5, against=0.03, to_beat=0.03), itertools.cycle([0.3, 0, 0, 0])
    while not window.add(next(waits), 0.01, Cost(0.03)):
        pass
    assert window.seconds - window.taken * 0.03 < 0.8


def test_trials_that_keep_losing_cost_a_starved_job_a_few_percent():
    costs = Costs(step=0.01, cpu=0.03, step_cost_of_workers=0.2)
    _, ends = simulate(costs, 60, cores=16, allowed={"queue": False, "threads": False})
    assert rate(ends) > 0.9 / (costs.step + costs.cpu)


@pytest.mark.parametrize("ranks", [1, 2])
def test_workers_that_won_by_luck_and_then_keep_the_job_waiting_longer_are_soon_given_up(ranks):
    (rank, *_), _ = simulate(lambda now: Costs(reading=0.04, stall=0.1 * (now > 2)), 20, ranks=ranks, cores=8)
    assert rank.changes[0].after.settings.processes
    assert not rank.controller.kept.processes


@pytest.mark.parametrize("has_missed", [False, True])
def test_a_trial_in_which_workers_had_to_restart_is_not_won_in_a_few_batches(has_missed):
    rank = Rank(Settings(), 8, {}, {})
    while not rank.controller.settings.processes:
        rank.count(0.1, 0.02, 0.1, (0, 0))
    if has_missed:
        rank.controller.note_miss()
    for _ in range(40):
        rank.count(0, 0.02, 0.1, (0, 0))
    assert bool(rank.changes) != has_missed


@pytest.mark.parametrize(("load_at_the_check", "saved"), [(0.014, 1000 * 0.005), (0.008, 1000 * 0.003)])
def test_timing_the_users_settings_again_can_lower_what_was_saved_before_but_not_raise_it(load_at_the_check, saved):
    savings = Savings(Settings())
    for one, batches, wait in ((Settings(), 50, 0.01), (workers(2), 1000, 0.005), (Settings(), 8, load_at_the_check)):
        window = Window(one, 0, 0, batches=batches * [Batch(0, 0, False)], waited=batches * wait)
        savings.add(window, Reading(one, step=0.02, wait=wait, load=max(1, 3 * one.processes) * wait), is_crowded=False)
    assert savings.seconds == pytest.approx(saved)


@pytest.mark.parametrize(("step", "is_refuted"), [(0.05, True), (0.02, False)])
def test_a_longer_wait_refutes_a_setting_only_if_the_job_is_slower_for_it(step, is_refuted):
    savings = Savings(Settings())
    savings.add(Window(Settings(), 0, 0), Reading(Settings(), step=0.05, wait=0.01, load=0.04), is_crowded=False)
    assert savings.refutes(Reading(workers(2), step=step, wait=0.025, load=0.04)) == is_refuted


@pytest.mark.parametrize("queue", [False, True])
def test_a_trial_that_lost_to_a_neighbours_burst_of_work_is_tried_again(queue):
    def costs_at(now):
        return Costs(step=0.04, reading=0.02, step_cost_of_workers=0.05 * (now < 10))

    (rank,), ends = simulate(costs_at, 120, allowed={"queue": queue, "most_workers": 1})
    assert rate(ends, since=90) > 0.9 / 0.04
    assert rank.controller.kept != Settings()


@pytest.mark.parametrize("later_starts", [0, 2])
def test_a_start_of_the_users_workers_that_the_job_has_paid_for_is_not_counted_as_saved(later_starts):
    own, savings = Window(workers(1), 0, 0), Savings(workers(1))
    tuned = Window(workers(1).updated(persistent_workers=True, stock=False), 0, 0)
    for number in range(10):
        own.add(2.0 * (number == 0), 0.01, Cost(0.001), is_first=number == 0)
    for number in range(10, 100 * (1 + later_starts)):
        tuned.add(0, 0.01, Cost(0.001), is_first=number % 100 == 0)
    for window in (own, tuned):
        savings.add(window, window.reading(100, 0, 0), is_crowded=False)
    assert savings.seconds == pytest.approx(2.0 * later_starts, abs=0.01)
