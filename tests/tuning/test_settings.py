from autotune.profile.model import Profile
from autotune.tuning.settings import Settings

CAPPED = Settings(stock=False).updated(num_workers=2, cap_native_threads=True)


def test_only_a_pipeline_stores_the_cap_on_native_threads():
    assert "cap_native_threads" not in CAPPED.updated(stock=True).section()
    for settings in (CAPPED, CAPPED.updated(cap_native_threads=False)):
        assert Settings().overlaid({}, Profile(pipeline=settings.section()).pipeline) == settings


def test_the_cap_lapses_without_worker_processes():
    assert not CAPPED.updated(num_workers=0).cap_native_threads
    assert not CAPPED.updated(worker_kind="thread").cap_native_threads
