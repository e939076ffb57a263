import functools
import time
import types

import pytest

from autotune.guess import draws
from autotune.job import watching
from autotune.job.live import footprint, iterator, job, tuner
from autotune.job.live.options import Options


@pytest.fixture(autouse=True)
def new_job(monkeypatch, tmp_path):
    """Call it to start another job, as `autotune run` with these options would."""

    def start(**options):
        monkeypatch.setattr(job, "_job_of", functools.cache(lambda _: job.Job(settings)))
        monkeypatch.setattr(watching, "_said", set())
        for memory in (draws._seeded_at, draws._seeds_taken, draws._unseeded_at):
            memory.clear()
        settings = Options(began=time.time(), state_folder=str(tmp_path / "state"), **options)
        job.install(settings, every_loader=False)

    monkeypatch.setattr(job.Job, "_finish", lambda _: None)
    start()
    return start


@pytest.fixture
def clock(monkeypatch):
    """Loading and workers are real. What the tuner is told that they took is not, so it always decides alike."""
    clock = types.SimpleNamespace(load=0.024, step=0.01, native=0, delivery=0, restart=0)
    on_lap = tuner.LiveTuner._on_lap

    def simulated(self, switches, _cost, _our_delay, lap):
        settings = self.controller.settings
        native = clock.native if settings.processes and not settings.cap_native_threads else 0
        load = clock.load + native
        ahead = max(clock.delivery, load / max(1, settings.num_workers) - clock.step)
        wait = ahead if settings.batches_ahead else load
        wait += clock.restart * (lap.is_first and not settings.persistent_workers)
        cost = tuner.Cost(load, native + load / 50, native)
        on_lap(self, switches, cost, 0, lap._replace(wait=wait, step=clock.step))

    def count_starts(self, starts, seconds):
        self._tuner.starts.count += starts - self._starts[0]
        self._tuner.starts.seconds, self._starts = 0.01 * self._tuner.starts.count, (starts, seconds)

    monkeypatch.setattr(tuner.LiveTuner, "_on_lap", simulated)
    monkeypatch.setattr(tuner.LiveTuner, "_read_clocks", lambda self: (time.perf_counter(), 0))
    monkeypatch.setattr(iterator.TunedIterator, "_count_starts", count_starts)
    monkeypatch.setattr(footprint, "usable_cores", lambda: 2)
    return clock
