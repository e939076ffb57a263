from dataclasses import replace

import pytest

from autotune.profile.evidence import Evidence, Result
from autotune.profile.model import Profile
from autotune.report.answers import edited_answers
from autotune.tuning.settings import Settings

RELEASED = {
    "no workers, queue 2": Settings(collation_queue_size=2, stock=False),
    "1 pooled worker, prefetch 4, persistent, pinned": Settings(1, 4, True, True, stock=False),
    "12 threads, prefetch 2, cache 1234.57 GB": Settings(
        12, 2, worker_kind="thread", cache_ram_gb=1234.567, stock=False
    ),
}
EDITS = [{"num_workers": 3}, {"collation_queue_size": 1}, {"cache_ram_gb": 1234.5}]


@pytest.mark.parametrize("wording", RELEASED)
@pytest.mark.parametrize("stores_settings", [False, True])
def test_only_an_edit_counts_as_one_however_settings_are_described(wording, stores_settings, monkeypatch):
    monkeypatch.setattr(Settings, "describe", lambda self: "7 workers")
    section = RELEASED[wording].section()
    timed = Result("7 workers", 2, settings=section) if stores_settings else Result(wording, 2)
    own = Result("no workers", 1)
    evidence = Evidence(verdict="faster", baseline=own, loader=own, pipeline=timed).to_dict()
    profile = Profile(loader=Settings().section(), pipeline=section, evidence=evidence)
    assert edited_answers(profile) == []
    assert all(edited_answers(replace(profile, pipeline=section | edit)) == ["pipeline"] for edit in EDITS)
    assert edited_answers(replace(profile, loader={"num_workers": 2})) == ["loader"]
