"""A speed is shown only beside the settings that it was measured for."""

from dataclasses import replace

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import load_profile
from autotune.cli.main import cli
from autotune.export.catalog import TRAINER_NAMES
from autotune.profile.edits import edited_answers
from autotune.profile.evidence import Evidence, Gain, Result, Verdict
from autotune.profile.model import Profile
from autotune.tuning.settings import Settings

FIRST_WORDING = {
    "no workers, queue 2": Settings(collation_queue_size=2, stock=False),
    "1 pooled worker, prefetch 4, persistent, pinned": Settings(1, 4, True, True, stock=False),
    "12 threads, prefetch 2, cache 1234.57 GB": Settings(
        12, 2, worker_kind="thread", cache_ram_gb=1234.567, stock=False
    ),
}
EDITS = [{"num_workers": 3}, {"collation_queue_size": 1}, {"cache_ram_gb": 1234.5}, {"pin_memory": True}]


def reopened(profile, folder):
    profile.save(folder / "p.yaml")
    return load_profile(folder / "p.yaml")


def said(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return " ".join(result.output.split())


@pytest.mark.parametrize("wording", FIRST_WORDING)
@pytest.mark.parametrize("stores_settings", [False, True])
def test_only_an_edit_counts_as_one_however_settings_are_described(wording, stores_settings, tmp_path):
    section = FIRST_WORDING[wording].section()
    timed = Result("7 workers", 2, settings=section) if stores_settings else Result(wording, 2)
    own = Result("no workers", 1)
    evidence = Evidence(verdict="faster", baseline=own, loader=own, pipeline=timed).to_dict()
    profile = Profile(loader=Settings().section(), pipeline=section, evidence=evidence)
    assert edited_answers(reopened(profile, tmp_path)) == []
    assert edited_answers(reopened(replace(profile, loader={"num_workers": 2}), tmp_path)) == ["loader"]
    for edit in EDITS:
        if section | edit != section:
            assert edited_answers(reopened(replace(profile, pipeline=section | edit), tmp_path)) == ["pipeline"]


def test_export_quotes_no_speed_for_edited_settings(searched, tmp_path):
    profile = searched()
    profile.save(tmp_path / "p.yaml")
    assert "measured 30 batches/s" in said("export", tmp_path / "p.yaml")
    replace(profile, pipeline=profile.pipeline | {"cap_native_threads": True}).save(tmp_path / "p.yaml")
    assert "batches/s" not in said("export", tmp_path / "p.yaml")


def test_a_live_profile_without_its_pipeline_claims_nothing_for_the_loader(searched, words):
    shown = words(replace(searched(verdict="tuned_live", loader=None), pipeline=None))
    assert shown.startswith("The `loader` settings come from a real run, but their speed was not measured.")


def any_settings(**more):
    return st.builds(
        Settings().updated,
        num_workers=st.sampled_from([0, 1, 64]),
        prefetch_factor=st.sampled_from([None, 1, 16]),
        pin_memory=st.booleans(),
        persistent_workers=st.booleans(),
        **more,
    )


PIPELINES = any_settings(
    stock=st.just(False),
    collation_queue_size=st.sampled_from([0, 2]),
    worker_kind=st.sampled_from(["process", "thread"]),
    cache_ram_gb=st.sampled_from([0, 0.001, 1234.567]),
    cap_native_threads=st.booleans(),
)
FIGURES = st.floats(1e-9, 1e9)


@st.composite
def searched_sections(draw):
    def result(timed):
        gain = draw(st.none() | FIGURES.map(lambda ratio: Gain(ratio, ratio * 0.9, ratio * 1.1, 3)))
        unsure = [draw(st.none() | FIGURES) for _ in range(3)]
        return timed and Result(timed.describe(), draw(FIGURES), *unsure, gain, timed.section())

    own, loader, pipeline = draw(any_settings()), draw(any_settings()), draw(st.none() | PIPELINES)
    evidence = Evidence(
        verdict=draw(st.sampled_from(Verdict.__args__)),
        baseline=result(own),
        loader=result(loader),
        pipeline=result(pipeline),
        best_unconfirmed=result(draw(st.none() | PIPELINES)),
    )
    return {"loader": loader.section(), "pipeline": pipeline and pipeline.section(), "evidence": evidence.to_dict()}


@settings(max_examples=25)
@given(first=searched_sections(), other=st.none() | searched_sections(), trainer=st.sampled_from(TRAINER_NAMES))
def test_show_and_export_open_every_profile_that_a_search_writes(tmp_path_factory, first, other, trainer):
    path = tmp_path_factory.getbasetemp() / "searched.yaml"
    Profile(**first, workload={"trainer": trainer, "other_loaders": {"id": other}}).save(path)
    assert "edited" not in said("show", path)
    assert said("export", path)
