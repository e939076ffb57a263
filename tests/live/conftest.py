import functools
import time

import pytest

from autotune.job import watching
from autotune.job.live import job
from autotune.job.live.options import Options


@pytest.fixture(autouse=True)
def new_job(monkeypatch, tmp_path):
    """Call it to start another job, as `autotune run` with these options would."""

    def start(**options):
        monkeypatch.setattr(job, "_job_of", functools.cache(lambda _: job.Job(settings)))
        monkeypatch.setattr(watching, "_said", set())
        settings = Options(began=time.time(), state_folder=str(tmp_path / "state"), **options)
        job.install(settings, every_loader=False)

    monkeypatch.setattr(job.Job, "_finish", lambda _: None)
    start()
    return start
