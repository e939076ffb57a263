"""The search against a simulated machine, whose optimum is known and whose clock is not real."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune import AutotuneError
from autotune.export.catalog import find_trainer
from autotune.findings.finding import Finding
from autotune.search.study.options import Options
from autotune.search.study.run import Search
from autotune.search.study.windows import plan_window
from autotune.tuning.measure import BatchShape, OtherLoader, TrialFailed
from autotune.tuning.memory import Resources
from autotune.tuning.settings import Settings
from tests.simulation import contest
from tests.simulation.measure import SimulatedMeasure
from tests.simulation.queueing import Costs, true_speed

REMOTE = Costs(cores=2, step=0.02, reading=0.2, cpu=0.002, sending=0.002, receiving=0.0003)
HAND_OVER = Costs(cores=2, step=0.02, cpu=0.016, sending=0.05, receiving=0.01, batch_bytes=40_000_000)
STOCK_ONLY = find_trainer("pytorch").constrain


def search(measure, resources=None, **options):
    resources = Resources(**{"cores": measure.costs.cores, "ram_bytes": 10**12, **(resources or {})})
    if options.get("budget_seconds"):
        measure.deadline = options["budget_seconds"]
    return Search(measure, lambda ranks: resources, Options(**options), lambda text: None).run()


def tried(measure):
    return {window.settings for window in measure.windows if not window.replay}


def is_racing(measure):
    """After a large gain, only the race times the user's settings again."""
    return sum(window.settings == Settings() and not window.replay for window in measure.windows) > 1


@pytest.mark.parametrize("scenario", contest.scenarios(16))
def test_it_gets_near_the_optimum_in_few_trials(scenario):
    costs = contest.scenarios(16)[scenario]
    answer, trials, _ = contest.ours(costs, seed=11)
    assert true_speed(costs, answer) >= 0.92 * contest.optimum(costs)
    assert trials <= 25


def test_waiting_on_storage_gets_far_more_workers_than_cores_in_one_launch():
    measure = SimulatedMeasure(REMOTE, 0)
    outcome = search(measure, constrain=STOCK_ONLY)
    assert (outcome.loader.num_workers >= 8, outcome.pipeline, measure.launches) == (True, None, 1)
    assert all(settings.stock for settings in tried(measure))


def test_a_small_gain_is_confirmed_in_a_fresh_launch():
    measure = SimulatedMeasure(replace(REMOTE, reading=0.002), 0, noise=0.01)
    assert (search(measure, constrain=STOCK_ONLY).evidence.verdict, measure.launches) == ("faster", 2)


@pytest.mark.parametrize("seed", range(3))
def test_no_more_workers_are_tried_than_have_lost_on_crowded_storage(seed):
    measure = SimulatedMeasure(Costs(cores=4, step=0.03, cpu=0.01, reading=0.06, best_readers=1), seed)
    assert search(measure, constrain=STOCK_ONLY).loader.num_workers == 1
    counts = [window.settings.num_workers for window in measure.windows if window.settings.num_workers]
    assert max(counts) == counts[0]


@pytest.mark.parametrize("guarding", [0, 0.012], ids=["reads only", "guarded writes"])
def test_the_peak_of_crowded_storage_is_found_also_where_the_file_guard_slows_each_reader(guarding):
    crowded = Costs(cores=2, step=0.02, reading=0.144, cpu=0.003, spread=0.02, best_readers=6)

    class Guarded(SimulatedMeasure):
        def costs_of(self, window):
            """Its readers spend that much of a load away from the storage."""
            costs, longer = super().costs_of(window), 1 + guarding / crowded.reading
            return replace(costs, reading=costs.reading * longer, best_readers=costs.best_readers * longer**1.5)

        def time(self, window):
            return replace(super().time(window), guarding=guarding)

    for seed in range(8):
        measure = Guarded(crowded, seed, noise=0.01)
        outcome = search(measure)
        assert (outcome.loader.num_workers, outcome.pipeline) == (6, None)
        assert sum(not settings.stock for settings in tried(measure)) == 1


def test_a_dear_hand_over_gets_the_queue_unless_the_dataset_draws_random_numbers():
    assert search(SimulatedMeasure(HAND_OVER, 0)).pipeline.family == "queue"
    measure = SimulatedMeasure(HAND_OVER, 0)
    measure.draws_randomly = True
    outcome = search(measure)
    assert outcome.pipeline.family == "pooled"
    assert any("draws from the global" in rejection.cause for rejection in outcome.evidence.rejections)


@pytest.mark.parametrize("threads", [False, True])
def test_a_stream_that_draws_gets_the_queue_only_with_threads_allowed_and_a_word_on_seeded_runs(threads):
    measure = SimulatedMeasure(HAND_OVER, 0, is_stream=True)
    measure.draws_randomly = True
    evidence = search(measure, threads=threads).evidence
    assert any("do not repeat" in note for note in evidence.notes) == threads
    assert any("--threads" in rejection.fix for rejection in evidence.rejections) != threads


def test_a_slight_lead_over_a_cold_first_reading_is_timed_again_and_costs_no_second_launch():
    class ColdAtFirst(SimulatedMeasure):
        def time(self, window):
            timing = super().time(window)
            if window.replay or window.settings.num_workers:
                return timing
            seconds = 0.0266 if len(self.windows) == 1 else 0.024 if window.settings == Settings() else 0.0255
            return replace(timing, seconds=seconds * timing.batches)

    measure = ColdAtFirst(Costs(cores=2, step=0.02, cpu=0.004, sending=0.4), 0, noise=0, drift=0)
    outcome = search(measure)
    assert any(settings.family == "queue" for settings in tried(measure))
    assert (outcome.evidence.verdict, outcome.pipeline, measure.launches) == ("no_gain", None, 1)


def test_a_step_that_is_already_fed_ends_the_search_within_twelve_steps():
    measure = SimulatedMeasure(Costs(cores=8, step=2, cpu=0.01), 0)
    assert search(measure).evidence.verdict == "at_ceiling"
    assert 2 + sum(window.warm + window.batches + 1 for window in measure.windows) <= 12


def test_of_loops_that_wait_and_cannot_gain_at_most_one_in_forty_is_promised_a_gain():
    # Each loads in the trainer. One's only core is busy with the step, and the other's device hides the loading.
    busy = Costs(cores=1, step=0.02, step_cpu=0.02, cpu=0.02)
    behind = Costs(cores=2, step=0.1, cpu=0.06, runs_behind=True)
    verdicts, raced = [], 0
    for seed in range(120):
        # As if it had a core to spare, so that the rates expect a gain and only the race can deny it.
        measure = SimulatedMeasure([busy, behind][seed % 2], seed, noise=0.08, drift=0.15)
        verdicts.append(search(measure, {"cores": 2}).evidence.verdict)
        raced += measure.launches > 1
    assert (verdicts.count("faster") <= 3, raced >= 45) == (True, True)


def test_the_interval_holds_the_true_gain_nine_times_in_ten():
    inside = 0
    for seed in range(40):
        outcome = search(SimulatedMeasure(REMOTE, seed), constrain=STOCK_ONLY)
        gain = outcome.evidence.loader.gain
        inside += gain.low <= true_speed(REMOTE, outcome.loader) / true_speed(REMOTE, Settings()) <= gain.high
    assert inside >= 36


@pytest.mark.parametrize("budget", [6, 12, 20, 30])
def test_the_budget_holds_and_nothing_unconfirmed_is_recommended(budget):
    measure = SimulatedMeasure(REMOTE, 0)
    outcome = search(measure, budget_seconds=budget)
    assert measure.now() <= budget
    assert outcome.loader == Settings() or outcome.evidence.loader.gain.low > 1
    assert budget < 20 or outcome.evidence.verdict == "faster"


def test_a_budget_too_small_for_anything_is_an_error():
    with pytest.raises(AutotuneError, match=r"Nothing could be measured.*--budget"):
        search(SimulatedMeasure(REMOTE, 0), budget_seconds=1)


class Failing(SimulatedMeasure):
    def time(self, window):
        if error := self.error_for(window):
            raise error
        return super().time(window)


@pytest.mark.parametrize(("windows_of_the_race", "verdict"), [(1, "unconfirmed"), (7, "faster")])
def test_ctrl_c_keeps_what_was_confirmed(windows_of_the_race, verdict):
    measure, raced = Failing(REMOTE, 0), []
    measure.error_for = lambda window: (
        is_racing(measure) and (raced.append(window) or len(raced) > windows_of_the_race) and KeyboardInterrupt()
    )
    assert search(measure, constrain=STOCK_ONLY).evidence.verdict == verdict


def test_a_crash_costs_one_trial_and_rules_out_more_of_the_same():
    measure = Failing(REMOTE, 0)
    measure.error_for = lambda window: window.settings.processes > 4 and TrialFailed(Finding("worker_killed"))
    outcome = search(measure)
    assert outcome.loader.num_workers == 4
    [rejection] = outcome.evidence.rejections
    assert (rejection.cause, rejection.would_unlock > outcome.evidence.loader.gain.ratio) == (
        "a worker was killed",
        True,
    )


def test_a_vetoed_setting_is_never_timed_and_faulty_settings_of_the_users_are_replaced():
    measure = SimulatedMeasure(REMOTE, 0, own=Settings().updated(num_workers=4))
    shared = Finding("shared_handle", handle="the file")
    measure.veto_for = lambda settings: shared if settings.processes else None
    outcome = search(measure)
    assert (outcome.evidence.verdict, outcome.evidence.faults[0].cause) == ("own_settings_wrong", shared.cause)
    assert not any(settings.processes for settings in [*tried(measure), outcome.loader])


def test_a_dataset_that_cannot_be_pickled_is_pointed_to_threads():
    measure = SimulatedMeasure(HAND_OVER, 0)
    unpicklable = Finding("unpicklable", part="dataset", method="spawn")
    measure.veto_for = lambda settings: unpicklable if settings.processes else None
    assert any("need no pickling" in sentence for sentence in search(measure).evidence.advice)


def test_the_evidence_holds_the_settings_that_were_timed():
    outcome = search(SimulatedMeasure(HAND_OVER, 0))
    assert outcome.evidence.to_dict()["pipeline"]["settings"] == outcome.pipeline.section()


@pytest.mark.parametrize("windows", [3, 5, 7])
def test_a_veto_on_persistence_that_comes_late_still_gets_workers(windows):
    class ChangingLate(SimulatedMeasure):
        def time(self, window):
            is_late = len(self.windows) >= windows
            return replace(super().time(window), findings=(Finding("frozen_epoch", change="the size"),) * is_late)

    outcome = search(ChangingLate(Costs(cores=8, step=0.01, reading=0.08, epoch_batches=300), 0))
    assert (outcome.loader.num_workers >= 4, outcome.loader.persistent_workers) == (True, False)


def test_a_veto_on_persistence_still_gets_workers():
    measure = SimulatedMeasure(replace(REMOTE, epoch_batches=300), 0)
    measure.veto_for = lambda settings: Finding("counts_its_epochs") if settings.persistent_workers else None
    loader = search(measure).loader
    assert (loader.num_workers >= 8, loader.persistent_workers) == (True, False)


@pytest.mark.parametrize("shards", [4, 8])
def test_a_stream_of_few_shards_that_needs_persistence_gets_a_worker_for_each(shards):
    def veto_for(settings):
        if settings.num_workers > shards:
            return Finding("one_order")
        return Finding("stream_changes_itself") if settings.processes and not settings.persistent_workers else None

    measure = SimulatedMeasure(replace(REMOTE, epoch_batches=10**7), 0, is_stream=True)
    measure.veto_for = veto_for
    loader = search(measure, proposers=("policy",)).loader
    assert (loader.num_workers, loader.persistent_workers) == (shards, True)


@pytest.mark.parametrize(
    ("resources", "words"),
    [
        ({"ram_bytes": 1_200_000_000, "ram_is_budget": True}, "--ram-budget"),
        ({"shm_bytes": 250_000_000}, "--shm-size=2g"),
        ({"open_files": 80}, "ulimit -n"),
    ],
)
def test_what_will_not_fit_is_skipped_with_what_it_needs(resources, words):
    measure = SimulatedMeasure(replace(REMOTE, batch_bytes=40_000_000), 0)
    outcome = search(measure, resources, constrain=STOCK_ONLY)
    assert 0 < max(settings.num_workers for settings in tried(measure)) <= 6
    assert any(words in rejection.fix for rejection in outcome.evidence.rejections)


def test_big_python_lists_other_loaders_and_ranks_count_against_the_ram():
    def most_workers(**facts):
        measure = SimulatedMeasure(replace(REMOTE, cores=64), 0, **facts)
        return search(measure, {"ram_bytes": 1_100_000_000}, constrain=STOCK_ONLY).loader.num_workers

    validation = (OtherLoader(settings=Settings().updated(num_workers=26)),)
    burdens = [{"python_object_bytes": 10**8}, {"other_loaders": validation}, {"ranks_on_node": 8}]
    assert all(most_workers(**facts) <= 7 < most_workers() for facts in burdens)


def test_a_cache_that_cannot_hold_everything_takes_its_share_of_the_ram():
    shards = replace(REMOTE, cores=1, reading=0, cpu=0.2, batch_bytes=10**6, epoch_batches=160 * 1360)
    outcome = search(SimulatedMeasure(shards, 0), {"ram_bytes": 230 * 10**9}, cache=True)
    assert outcome.pipeline.cache_ram_gb == pytest.approx(172, abs=0.5)
    assert outcome.evidence.cache.share == pytest.approx(0.79, abs=0.01)
    assert outcome.evidence.cache.first_epoch_seconds > 3 * outcome.evidence.cache.later_epoch_seconds


class WithGpu(SimulatedMeasure):
    """A simulated accelerator whose step is faster on batches that really are pinned."""

    def costs_of(self, window):
        pinned = window.settings.pin_memory and (
            window.replay or self.facts.batch.torch_can_pin or not window.settings.stock
        )
        return replace(super().costs_of(window), step=self.costs.step * (0.7 if pinned else 1))


def gpu(**facts):
    costs = Costs(cores=16, step=0.03, cpu=0.02)
    return WithGpu(costs, 0, **{"device": "cuda", "can_pin": True, "free_vram_share": 0.5, **facts})


@pytest.mark.parametrize(
    ("facts", "choice", "pins"),
    [
        ({}, "auto", True),
        ({}, "never", False),
        ({"can_pin": False}, "allow", False),
        ({"free_vram_share": 0.02}, "auto", True),
        ({"vram_can_spill": True, "free_vram_share": 0.15}, "auto", True),
        ({"vram_can_spill": True, "free_vram_share": 0.14}, "auto", False),
        ({"vram_can_spill": True, "free_vram_share": 0.02}, "allow", True),
    ],
)
def test_pinning_is_tried_only_where_the_rule_allows(facts, choice, pins):
    measure = gpu(**facts)
    outcome = search(measure, pin_memory=choice)
    assert outcome.loader.pin_memory == any(window.settings.pin_memory for window in measure.windows) == pins


def test_pinning_that_torch_skips_gets_no_credit_but_the_pipeline_pins_it():
    outcome = search(gpu(batch=BatchShape(10**6, 2, 10**6, 10**6, "BatchData", torch_can_pin=False)))
    assert (outcome.loader.pin_memory, outcome.pipeline.pin_memory) == (False, True)
    assert any("BatchData a pin_memory()" in rejection.fix for rejection in outcome.evidence.rejections)


def test_full_vram_on_windows_is_named_as_something_settings_cannot_cure():
    advice = search(gpu(vram_can_spill=True, free_vram_share=0.01)).evidence.advice
    assert any("no loader setting cures" in sentence for sentence in advice)


def test_the_diagnosis_names_the_cores_or_the_storage():
    assert "cores are the limit" in search(SimulatedMeasure(replace(REMOTE, reading=0, cpu=0.2), 0)).evidence.advice[0]
    advice = search(SimulatedMeasure(replace(REMOTE, best_readers=4), 0)).evidence.advice
    assert ("storage" in advice[0], "--threads" in advice[1]) == (True, True)


def test_trials_served_from_a_page_cache_that_the_dataset_will_not_fit_are_flagged():
    class Cached(SimulatedMeasure):
        def time(self, window):
            return replace(super().time(window), read_bytes=10**7)

    assert any("page cache" in note for note in search(Cached(REMOTE, 0), {"ram_bytes": 10**10}).evidence.notes)
    assert not any("page cache" in note for note in search(Cached(REMOTE, 0)).evidence.notes)


@given(
    workers=st.integers(0, 64),
    prefetch=st.integers(1, 8),
    period=st.floats(1e-4, 5),
    accumulation=st.integers(1, 8),
    epoch=st.none() | st.integers(1, 10**5),
    most=st.none() | st.integers(5, 10**4),
)
def test_a_window_fits_its_launch_and_given_room_is_past_the_stockpile_in_whole_steps(
    workers, prefetch, period, accumulation, epoch, most
):
    settings = Settings().updated(num_workers=workers, prefetch_factor=prefetch)
    window = plan_window(
        settings, period=period, seconds=0.5, accumulation=accumulation, epoch_batches=epoch, most_batches=most
    )
    assert window.batches >= 1
    assert most is None or window.warm + window.batches < most
    if window.whole_epochs:
        assert window.batches % epoch == 0
    elif most is None:
        assert window.warm + 1 >= min(settings.batches_ahead, 2 * workers)
        assert window.batches % accumulation == 0
