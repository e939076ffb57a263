"""`run --out` gives a speed only for the settings that ran at it, and a `loader` that stock torch can be given."""

import itertools
import json
import time

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

from autotune import load_profile, wrap
from autotune.cli.main import cli
from autotune.export.catalog import TRAINER_NAMES
from autotune.findings.finding import Finding
from autotune.job.live import job, profile_out
from autotune.job.live.options import Options
from autotune.profile.edits import edited_answers
from autotune.tuning.reading import Reading
from autotune.tuning.settings import Settings
from autotune.units import GB, MB
from tests.datasets import Numbers

NONE = Settings()
POOLED = Settings(stock=False).updated(num_workers=4)
QUEUE = Settings(stock=False, collation_queue_size=2)


def reading(settings, batches_per_second, *, is_starved=False):
    period = 1 / batches_per_second
    wait = period / 2 * is_starved
    return Reading(settings, step=period - wait, wait=wait)


def tuner_that_kept(kept, own=NONE, *, is_starved=False):
    """A real tuner, whose loader ran at 10 batches a second at first and at 40 in the end."""
    tuner = job.Job(Options(began=0, state_folder="nowhere")).tuner_of(wrap(DataLoader(Numbers(), **own.section())))
    tuner.controller.first = reading(own, 10, is_starved=True)
    tuner.controller.kept, tuner.controller.latest = kept, reading(kept, 40, is_starved=is_starved)
    return tuner


@pytest.fixture
def out(tmp_path):
    return tmp_path / "found.yaml"


@pytest.fixture
def written(out):
    def write(tuner, cache_bytes=0, **options):
        options = Options(began=time.time(), state_folder="nowhere", out=str(out), **options)
        profile_out.write_profile(options, tuner, cache_bytes)
        return load_profile(out)

    return write


def said(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return " ".join(result.output.split())


def speeds(profile):
    results = {key: profile.evidence.get(key) for key in ("baseline", "loader", "pipeline")}
    return {key: result["batches_per_second"] for key, result in results.items() if result}


def test_workers_that_only_we_ran_give_the_loader_section_no_speed(written, out):
    profile = written(tuner_that_kept(POOLED))
    assert (profile.loader["num_workers"], speeds(profile)) == (4, {"baseline": 10, "pipeline": 40})
    assert "measured the `pipeline` settings. `loader` is what torch can do alone, and was not" in said("show", out)


def test_a_queue_leaves_the_loader_section_as_the_user_had_it(written, out):
    profile = written(tuner_that_kept(QUEUE))
    assert (profile.loader, speeds(profile)) == (NONE.section(), {"baseline": 10, "loader": 10, "pipeline": 40})
    assert "not measured" not in said("show", out)


@pytest.mark.parametrize("kept", [NONE, QUEUE, POOLED])
def test_a_speed_that_the_cache_gave_is_claimed_only_with_the_cache(written, kept):
    profile = written(tuner_that_kept(kept), cache_bytes=200 * MB, cache=True)
    assert 0.2 < profile.pipeline["cache_ram_gb"] < 0.25
    assert (profile.evidence["verdict"], speeds(profile)) == ("tuned_live", {"pipeline": 40})


@pytest.mark.usefixtures("clock")
def test_a_cache_that_was_not_asked_for_stays_out_of_the_profile_and_so_do_its_speeds(written, out):
    profile = written(tuner_that_kept(POOLED), cache_bytes=200 * MB)
    assert (profile.pipeline["num_workers"], profile.pipeline["cache_ram_gb"]) == (4, 0)
    assert not {"baseline", "loader", "pipeline"} & set(profile.evidence)
    assert "also gained from the cache" in said("show", out)


@pytest.mark.usefixtures("clock")
def test_a_run_with_the_cache_writes_it_into_the_profile(new_job, out):
    new_job(out=str(out), cache=True)
    loader = wrap(DataLoader(Numbers(30)))
    for _ in range(3):
        list(loader)
    job.current()._write_profile()
    profile = load_profile(out)
    assert (profile.pipeline["cache_ram_gb"], "baseline" in profile.evidence) == (0.001, False)


def test_a_speed_of_torchs_workers_is_not_claimed_for_ours(written, out):
    own = NONE.updated(num_workers=2)
    profile = written(tuner_that_kept(own, own), cache_bytes=200 * MB, cache=True)
    assert (profile.pipeline["num_workers"], speeds(profile)) == (2, {})
    assert "their speed was not measured" in said("show", out)


def test_a_pinned_loader_gets_no_speed_from_a_run_that_never_pinned(written):
    own = Settings(pin_memory=True)
    profile = written(tuner_that_kept(own, own), pin_memory="never")
    assert (profile.loader["pin_memory"], speeds(profile)) == (False, {"loader": 40})


def test_settings_that_a_shortage_imposed_at_the_end_have_no_speed(written):
    tuner = tuner_that_kept(POOLED)
    tuner.controller.impose(POOLED.updated(num_workers=2))
    profile = written(tuner)
    assert (profile.pipeline["num_workers"], speeds(profile)) == (2, {"baseline": 10})


def test_settings_under_which_our_code_failed_are_no_answer(written):
    tuner = tuner_that_kept(POOLED)
    tuner.give_up(KeyError())
    profile = written(tuner)
    assert (profile.loader, profile.pipeline, profile.evidence["verdict"]) == (NONE.section(), None, "unconfirmed")


def test_a_loader_under_another_profile_gets_no_speed_for_its_own_settings(written):
    tuner = tuner_that_kept(NONE)
    tuner.only_timed = Finding("has_a_profile")
    assert speeds(written(tuner)) == {}


def test_keeping_the_settings_is_advised_only_if_a_tuned_job_hardly_waited(written, out):
    written(tuner_that_kept(NONE))
    assert said("show", out).startswith("Keep your settings")
    written(tuner_that_kept(NONE, is_starved=True))
    assert said("show", out).startswith("Nothing was confirmed, so the profile keeps your settings: the job ended")
    watched = tuner_that_kept(NONE)
    watched.only_timed = Finding("only_watching")
    assert written(watched).evidence["verdict"] == "unconfirmed"


class Stream(IterableDataset):
    def __iter__(self):
        return itertools.count()


@pytest.mark.parametrize(
    ("dataset", "options", "reason"),
    [(Numbers(), {"watch": True}, "--watch changes nothing"), (Stream(), {}, "it is a stream")],
)
@pytest.mark.usefixtures("clock")
def test_a_run_that_tried_nothing_says_why_and_gives_no_verdict(new_job, out, dataset, options, reason):
    new_job(out=str(out), **options)
    loader = wrap(DataLoader(dataset, num_workers=int(isinstance(dataset, Stream))))
    for _ in range(10):
        list(itertools.islice(loader, 10))
    job.current()._write_profile()
    assert said("show", out).startswith(f"Nothing was confirmed, so the profile keeps your settings: {reason}")


@pytest.mark.parametrize("is_persistent", [False, True])
def test_the_loader_section_is_persistent_only_if_the_user_made_it_so(written, is_persistent):
    own = NONE.updated(num_workers=2, persistent_workers=is_persistent)
    profile = written(tuner_that_kept(POOLED.updated(persistent_workers=True), own))
    assert (profile.loader["num_workers"], profile.loader["persistent_workers"]) == (4, is_persistent)
    assert ("set_epoch" in str(profile.evidence.get("advice"))) != is_persistent


def test_an_objection_to_stock_workers_keeps_the_users_settings_and_is_named():
    loader, [advice] = profile_out._loader_section(NONE, POOLED, Finding("holds_a_position", path="self.file"))
    assert (loader, "self.file" in advice) == (NONE, True)


def any_settings(**ours):
    return st.builds(
        NONE.updated,
        num_workers=st.sampled_from([0, 1, 64]),
        prefetch_factor=st.sampled_from([None, 1, 16]),
        pin_memory=st.booleans(),
        persistent_workers=st.booleans(),
        **ours,
    )


# Quotes, escapes, YAML's line breaks, a byte that is not UTF-8, and characters of two and of four bytes.
NAME = "a #:\"'\\\n\x00\x7f\x85\u2028\ufeff\udcffé😀"
OURS = any_settings(
    stock=st.just(False),
    collation_queue_size=st.sampled_from([0, 2]),
    worker_kind=st.sampled_from(["process", "thread"]),
    cap_native_threads=st.booleans(),
)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(
    own=any_settings(),
    kept=st.none() | OURS,
    only_timed=st.none() | st.sampled_from(["only_watching", "is_a_stream", "has_a_profile"]).map(Finding),
    is_starved=st.booleans(),
    cache_bytes=st.sampled_from([0, 1, 1234567 * MB, 3 * GB]),
    pin_memory=st.sampled_from(["auto", "never", "allow"]),
    trainer=st.sampled_from(TRAINER_NAMES),
)
def test_show_and_export_open_every_profile_that_a_run_writes(
    written, out, own, kept, only_timed, is_starved, cache_bytes, pin_memory, trainer
):
    tuner = tuner_that_kept(kept or own, own, is_starved=is_starved)
    tuner.only_timed = only_timed
    tuner.described["loader"] = NAME
    profile = written(tuner, cache_bytes, pin_memory=pin_memory, cache=cache_bytes > 1)
    assert (profile.workload["loader"], edited_answers(profile)) == (NAME, [])
    assert profile.loader["persistent_workers"] <= own.persistent_workers
    assert "autotune export" in said("show", out)
    assert said("export", out, "--for", trainer)
    config = out.with_name("config.json")
    config.write_text(json.dumps({"loader": {"num_workers": 3}}))
    assert "config.json" in said("export", out, "--into", config)


def test_of_two_loaders_that_shuffle_the_profile_is_of_the_one_whose_loop_takes_longer(new_job, out):
    new_job(out=str(out))
    current = job.current()
    for size, mean_step, waited in ((48, 0.1, 0.5), (80, 0.004, 2)):
        tuner = current.tuner_of(wrap(DataLoader(Numbers(size), shuffle=True)))
        tuner.controller.first = reading(NONE, 10)
        vars(tuner.stopwatch).update(batches=50, mean_step=mean_step, wait_seconds=waited)
    current._write_profile()
    assert load_profile(out).workload["samples"] == 48
