import pytest

from autotune.profile.evidence import CacheResult, Evidence, Gain, Rejection, Result, TrialRow
from autotune.profile.model import Profile
from autotune.report.terminal import print_report
from autotune.tuning.settings import Settings


@pytest.fixture(scope="session")
def searched():
    """Make a profile like a search's, with some of its evidence replaced."""
    return _searched


def _searched(workload=None, **changes):
    loader = Settings(2, 2, persistent_workers=True)
    pipeline = Settings(2, 4, persistent_workers=True, collation_queue_size=2, cache_ram_gb=0.5, stock=False)
    evidence = Evidence(
        verdict="faster",
        baseline=Result("no workers", 10.0, 100.0, 0.4, 0.45),
        loader=Result(loader.describe(), 15.0, 66.7, 0.7, 0.9, Gain(1.5, 1.4, 1.6, 4), loader.section()),
        pipeline=Result(pipeline.describe(), 30.0, 33.3, 1.6, 1.8, Gain(3.0, 2.8, 3.2, 5), pipeline.section()),
        ceiling=Result("data costs nothing", 40.0, 25.0),
        cache=CacheResult(126 / 160, 70.0, 33.3),
        ms_per_batch={"step": 25.0, "reading": 10.0, "sample_cpu": 61.0, "collate": 4.0, "hand_over": 18.0},
        rejections=[Rejection("8 workers", "They would need 9.1 GB of shared memory.", "Raise --shm-size.", 3.4)],
        unchecked=["Pinning, as there is no CUDA device."],
        advice=["Preparing samples takes most of the time, so more cores would help more than any other setting."],
        notes=["The files were in the page cache."],
        search_seconds=31.0,
        launches=2,
        log="logs/search.log",
        trials=[
            TrialRow("no workers", "stock", 0, 10.0, 9.5, 10.4, 0.4),
            TrialRow("2 workers", "stock", 2, 15.0, 14.0, 16.5, 0.7),
            TrialRow("4 workers", "stock", 4, 14.0, 12.0, 15.0, 1.1),
            TrialRow("queue 2", "queue", 0, 13.0, 12.5, 13.2, 0.5),
            TrialRow("2 pooled workers", "pooled", 2, 30.0, 28.0, 31.0, 1.6),
            TrialRow("4 pooled workers", "pooled", 4, 29.0, 26.0, 31.0, None),
        ],
    )
    return Profile(
        loader=loader.section(),
        pipeline=pipeline.section(),
        workload=workload or {"name": "clips", "samples": 4000, "batch_size": 4, "device": "cpu"},
        evidence={**evidence.to_dict(), **changes},
    )


@pytest.fixture
def screen(capsys, monkeypatch):
    """What the report prints into a pipe."""
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def printed(profile, path="mine.yaml", **options):
        print_report(profile, path, **options)
        return capsys.readouterr().out

    return printed


@pytest.fixture
def words(screen):
    """The same, without regard to where the lines break."""
    return lambda *arguments: " ".join(screen(*arguments).split())
