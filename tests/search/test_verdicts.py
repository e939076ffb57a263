"""What the search concludes from what a simulated launch tells it."""

import signal
from dataclasses import replace

import optuna
import pytest

from autotune.errors import AutotuneError
from autotune.findings.finding import Finding
from autotune.profiler.costly_lines import CostlyLine, Place
from autotune.search.guard import signals
from autotune.tuning.measure import OtherLoader
from autotune.tuning.settings import Settings
from tests.search.test_search import REMOTE, STOCK_ONLY, Failing, is_racing, search, tried
from tests.simulation import contest
from tests.simulation.measure import SimulatedMeasure
from tests.simulation.queueing import Costs, true_speed


def altered(costs=REMOTE, change=lambda window, timing: timing, **facts):
    class Altered(SimulatedMeasure):
        def time(self, window):
            return change(window, super().time(window))

    return Altered(costs, 0, **facts)


def test_optuna_is_told_only_what_was_measured_and_each_trial_names_its_proposer(monkeypatch):
    studies, create = [], optuna.create_study
    monkeypatch.setattr(optuna, "create_study", lambda **given: studies.append(create(**given)) or studies[-1])
    measure = SimulatedMeasure(replace(REMOTE, best_readers=4), 0, noise=0, drift=0)
    measure.veto_for = lambda settings: Finding("thread_would_draw") if settings.family == "queue" else None
    rows = search(measure).evidence.trials
    assert {row.proposed_by for row in rows} >= {"you", "policy", "optuna"}
    told = [1 / trial.value for study in studies for trial in study.trials if trial.value is not None]
    assert len(told) >= len(rows)
    assert all(any(row.slowest * 0.999 <= speed <= row.fastest * 1.001 for row in rows) for speed in told)


@pytest.mark.parametrize(("where", "is_named"), [("torch/storage.py:4", False), ("data.py:4", True)])
def test_what_torch_does_only_in_a_trials_workers_is_not_named_as_the_jobs_cost(where, is_named):
    lines = (CostlyLine(Place("send", where), 0.5, 0),)
    measure = altered(change=lambda window, timing: replace(timing, costly_lines=lines * window.settings.processes))
    assert bool(search(measure).evidence.costly_lines) == is_named


def test_the_users_one_worker_does_not_vouch_for_several():
    measure = SimulatedMeasure(REMOTE, 0, own=(own := Settings().updated(num_workers=1)))
    measure.veto_for = lambda settings: Finding("shared_handle", handle="a zip") if settings.processes > 1 else None
    outcome = search(measure, constrain=STOCK_ONLY)
    assert outcome.loader.num_workers <= own.num_workers


def test_optuna_alone_finds_most_of_the_gain():
    answer, _, _ = contest.ours(REMOTE, 0, ("optuna",))
    assert true_speed(REMOTE, answer) > 0.8 * contest.optimum(REMOTE)


@pytest.mark.parametrize("seed", range(4))
def test_a_window_that_met_no_slow_batch_does_not_win_for_a_short_queue(seed):
    costs = contest.scenarios(64)["slow outliers"]
    assert true_speed(costs, contest.ours(costs, seed)[0]) > 0.92 * contest.optimum(costs)


@pytest.mark.parametrize("at_once", [True, False], ids=["while exploring", "in the race"])
def test_a_write_to_the_dataset_rules_out_loading_ahead_whenever_it_is_seen(at_once):
    written = Finding("dataset_changed", "ahead", path="dataset.size")
    measure = altered(
        change=lambda window, timing: replace(timing, findings=(written,) * (at_once or is_racing(measure)))
    )
    outcome = search(measure)
    assert (outcome.loader, outcome.pipeline) == (Settings(), None)
    assert any("dataset.size" in one.cause and one.would_unlock > 5 for one in outcome.evidence.rejections)


def test_what_the_first_batches_showed_is_never_timed():
    written = Finding("loading_writes", "ahead", path="dataset.position")
    search(measure := altered(change=lambda window, timing: replace(timing, findings=(written,))))
    assert tried(measure) == {Settings()}


@pytest.mark.parametrize("is_edited", [False, True])
def test_batches_that_the_loop_edits_are_never_pinned(is_edited):
    found = (Finding("pinning_shows_edits"),) * is_edited
    measure = altered(change=lambda window, timing: replace(timing, findings=found), can_pin=True, device="cuda")
    search(measure)
    assert any(window.settings.pin_memory for window in measure.windows) != is_edited


def test_memory_that_loading_keeps_is_carried_to_the_epochs_end():
    class Growing(SimulatedMeasure):
        def check(self, settings, reference):
            return replace(super().check(settings, reference), growth_bytes=10**6 * bool(settings.processes))

    assert search(Growing(REMOTE, 0), {"ram_bytes": 2 * 10**9}).loader.num_workers == 0
    assert search(Growing(REMOTE, 0)).evidence.loader.ram_forecast_gb > 5


def test_a_leak_is_named_whatever_the_answer():
    class Leaking(SimulatedMeasure):
        def check(self, settings, reference):
            return replace(super().check(settings, reference), leaked_bytes=2 * 10**6)

    assert any("leaks about 2 MB" in note for note in search(Leaking(REMOTE, 0)).evidence.notes)


def test_a_window_with_a_compilation_in_it_is_timed_again():
    def compiling(window, timing):
        return replace(timing, seconds=timing.seconds + 100, longest_step=100) if len(measure.windows) == 1 else timing

    measure = altered(Costs(cores=2, step=0.02, cpu=0.0001), compiling)
    evidence = search(measure).evidence
    assert (evidence.verdict, evidence.baseline.batches_per_second > 40) == ("at_ceiling", True)


def test_a_step_that_hides_in_a_thread_of_the_scripts_own_keeps_its_replayed_ceiling():
    measure = altered(change=lambda window, timing: timing if window.replay else replace(timing, wait=timing.period))
    assert search(measure).evidence.ceiling.batches_per_second == pytest.approx(50, rel=0.15)
    assert max(one.num_workers for one in tried(measure)) <= 32


def test_a_device_that_seems_fed_only_by_a_slow_replay_is_searched():
    costs = Costs(cores=4, step=0.5, cpu=0.3, runs_behind=False)
    slow_replay = lambda window, timing: replace(timing, seconds=timing.seconds * 2) if window.replay else timing  # noqa: E731
    assert search(altered(costs, slow_replay, device="cuda")).evidence.verdict == "faster"


def stuck(**costs):
    """Nothing makes it faster."""

    def change(window, timing):
        return timing if window.replay else replace(timing, seconds=0.1 * timing.batches, wait=0.08, **costs)

    return change


@pytest.mark.parametrize(
    ("change", "facts", "words"),
    [
        (stuck(sampler=0.08), {}, "The sampler takes 80"),
        (stuck(epoch_batches=1), {}, "new iterator for each batch"),
        (stuck(), {"cores": 1}, "only one core"),
        (stuck(load=0.08, load_queued=0.07), {}, "other programs"),
        (stuck(load=0.08, load_cpu=0.001), {}, "unknown"),
        (stuck(load=0.08, load_cpu=0.001, disk_bytes=10**6), {}, "waits for storage"),
    ],
)
def test_the_cause_is_the_one_that_was_seen(change, facts, words):
    measure = altered(Costs(cores=8, step=0.02, cpu=0.001, reading=0.05), change, **facts)
    assert words in search(measure, constrain=STOCK_ONLY).evidence.advice[0]


@pytest.mark.parametrize(
    ("details", "words"),
    [
        ({"epoch_batches": 500, "load_seconds": 0.5}, "loads for about"),
        ({"live_workers": 12}, "12 so far"),
        ({"start_seconds": 3.0}, "starts its workers for every pass"),
    ],
)
def test_another_loader_that_costs_is_named_by_its_line(details, words):
    other = OtherLoader(place="train.py:40", settings=Settings().updated(num_workers=2), **details)
    unsurveyed = OtherLoader(place=other.place, settings=other.settings)
    measure = altered(
        change=lambda window, timing: replace(timing, other_loaders=(unsurveyed,)), other_loaders=(other,)
    )
    advice = search(measure).evidence.advice
    assert any("train.py:40" in sentence and words in sentence for sentence in advice)


def test_what_trials_cannot_see_of_a_stream_or_of_later_epochs_is_stated():
    stream = search(SimulatedMeasure(Costs(cores=2, step=0.02), 0, is_stream=True)).evidence
    assert "only the stream's start" in stream.unchecked[0]
    short_epochs = search(SimulatedMeasure(replace(REMOTE, epoch_batches=300), 0), constrain=STOCK_ONLY)
    assert "persistent workers will miss" in short_epochs.evidence.unchecked[0]


def test_an_interrupted_search_keeps_its_best_reading_and_the_true_reason():
    measure = Failing(REMOTE, 0)
    measure.error_for = lambda window: is_racing(measure) and KeyboardInterrupt()
    outcome = search(measure)
    assert (outcome.loader, outcome.evidence.ended_because) == (Settings(), "the search was interrupted.")
    assert outcome.evidence.best_unconfirmed.batches_per_second > 30


def test_busy_native_threads_are_capped_in_the_pipeline_and_the_lines_for_torchs_workers_are_given():
    class Crowded(SimulatedMeasure):
        def costs_of(self, window):
            costs, settings = super().costs_of(window), window.settings
            return replace(costs, cpu=costs.cpu * (6 if settings.processes and not settings.cap_native_threads else 1))

        def time(self, window):
            timing = super().time(window)
            return replace(timing, native_cpu=timing.worker_cpu / 2 * (not window.settings.cap_native_threads))

    outcome = search(Crowded(Costs(cores=8, step=0.02, cpu=0.1), 0))
    assert outcome.pipeline.cap_native_threads
    assert any("threadpool_limits(1)" in sentence for sentence in outcome.evidence.advice)


def test_a_signal_after_the_last_trial_costs_no_result_and_ends_the_next_loaders_search():
    with signals.as_interruptions(pass_on=False):
        search(SimulatedMeasure(REMOTE, 0))
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(AutotuneError, match="interrupted"):
            search(SimulatedMeasure(REMOTE, 0))


@pytest.mark.parametrize("later_step", [0.001, 0.1], ids=["skipped", "slower"])
def test_a_step_that_the_replay_changed_is_raced_in_a_fresh_launch(later_step):
    class Wrecked(SimulatedMeasure):
        def costs_of(self, window):
            is_wrecked = self.launches == 1 and any(one.replay for one in self.windows[:-1])
            return replace(super().costs_of(window), step=later_step if is_wrecked else 0.04)

    measure = Wrecked(costs := replace(REMOTE, step=0.04, reading=0.1), 0)
    outcome = search(measure, constrain=STOCK_ONLY)
    gain = outcome.evidence.loader.gain
    assert gain.low <= true_speed(costs, outcome.loader) / true_speed(costs, Settings()) <= gain.high
    assert measure.launches == 2


def test_an_answer_far_past_the_ceiling_is_not_believed():
    def pending(window, timing):
        return replace(timing, seconds=timing.seconds * 3) if window.replay else timing

    assert search(altered()).evidence.unreliable_because is None
    measure = altered(replace(REMOTE, reading=0.05), pending)
    assert "leave work pending" in search(measure).evidence.unreliable_because
