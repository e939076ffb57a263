"""What the report tells the user to do."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
from itertools import count
from types import SimpleNamespace

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from PIL import Image
from torch.utils.data import DataLoader, DistributedSampler

from autotune import load_profile, wrap
from autotune.cache.caches import open_cache, through_cache
from autotune.guess.state.reach import Reach
from autotune.job.live import job, tuner
from autotune.job.live.advice import advice
from autotune.job.live.habits import Skipping
from autotune.job.live.obstacles import why_it_waits
from autotune.job.live.ranks import RankWaits
from autotune.loading.counters import load
from autotune.loading.recipe import Recipe
from autotune.loading.state import LoaderState
from autotune.profiler.line_profile import LineProfile
from autotune.tuning.limits import Room
from autotune.tuning.reading import Reading
from autotune.tuning.settings import Settings
from tests.commands.support import wait_until
from tests.datasets import Numbers

NUMBERS = [0.5] * 100_000


def tuners():
    return list(job.current()._tuners.values())


def skipping_in(steps):
    skipping = Skipping()
    for batches, step in enumerate(steps, 1):
        skipping.note(step, batches, 0.01 * batches)
    return skipping


def test_batches_skipped_on_resume_are_counted_though_a_pause_lies_among_them():
    skipping = skipping_in([1e-5] * 300 + [0.1] + [1e-5] * 700 + [0.03] * 20)
    assert (skipping.is_found, skipping.count, skipping.wait_seconds) == (True, 1001, pytest.approx(10.01))


@pytest.mark.parametrize(
    "steps",
    [[1e-5] * 500, ([1e-5] * 31 + [1]) * 20, [0.0008] * 200 + [0.002] * 200, [0.03] * 100 + [1e-5] * 200 + [0.03] * 9],
    ids=["no steps at all", "accumulation", "quick steps", "a later pass"],
)
def test_other_quick_steps_are_no_resume(steps):
    assert not skipping_in(steps).is_found


class Listed(Numbers):
    def __getitem__(self, index):
        return torch.tensor(NUMBERS)[:1]


@pytest.mark.usefixtures("clock")
def test_a_cure_is_given_once_for_loaders_that_share_their_code(new_job, monkeypatch):
    new_job(watch=True)
    monkeypatch.setattr(tuner, "LineProfile", lambda: LineProfile(share_of_job=1000))
    for length in (40, 41):
        list(wrap(DataLoader(Listed(length))))
    why, cure = advice(tuners(), sum(one.stopwatch.wait_seconds for one in tuners()))
    assert "--watch" in why
    assert f"test_advice.py:{Listed.__getitem__.__code__.co_firstlineno + 1}: torch copies" in cure
    assert "torch.from_numpy" in cure
    tuners()[0].lines.note_served_batch()  # the other has the same kind of dataset
    assert advice(tuners(), sum(one.stopwatch.wait_seconds for one in tuners())) == [why]


class Decoded(Numbers):
    def __getitem__(self, index):
        return np.array(Image.open(self.folder / "0.png").convert("RGB").resize((300 + self.jitter(), 300)))[0, 0]


class Read(Numbers):
    def __getitem__(self, index):
        path = str(self.folder / "0.png")  # Python 3.10 recognises only a line's one call
        return cv2.imread(path)[0, 0]


@pytest.mark.parametrize(
    ("kind", "jitter", "left"), [(Decoded, int, []), (Read, int, []), (Decoded, count().__next__, ["resizes_pictures"])]
)
def test_what_the_cache_spares_gets_no_cure(tmp_path, monkeypatch, kind, jitter, left):
    monkeypatch.setattr("autotune.cache.parts.HITS_BETWEEN_CHECKS", 10**12)  # a spot check decodes
    Image.fromarray(np.random.default_rng(0).integers(0, 16, (600, 600, 3), dtype="u1")).save(tmp_path / "0.png")
    os.utime(tmp_path / "0.png", (0, 0))
    dataset, state = kind(4), LoaderState(lines=LineProfile(share_of_job=1000))
    dataset.folder, dataset.jitter = tmp_path, jitter

    def cures_with(cache):
        fetch = through_cache(Recipe.of_loader(DataLoader(dataset, 4)).fetching, cache).start()
        fetch([0])
        for _ in range(2):  # the first may begin anew
            began = state.counters.load_seconds
            while state.counters.load_seconds < began + 0.15:
                state.count(load(fetch, 1, range(4), is_sampled=True), Settings())
        return [cure.kind for cure in state.lines.cures()]

    assert cures_with(None) == ["decodes_pictures"]
    assert cures_with(open_cache(dataset, 0.1, keeps_samples=False)) == left


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize(
    ("own", "is_advised"),
    [({"num_workers": 1}, True), ({"num_workers": 1, "persistent_workers": True}, False), ({}, False)],
)
def test_persistence_is_advised_only_for_the_users_own_restarts(own, is_advised):
    loader = wrap(DataLoader(Numbers(12), **own))
    for _ in range(4):
        list(loader)
    (only,) = tuners()
    assert only.starts.count
    assert any("persistent_workers=True" in line for line in advice([only], 2 * only.starts.seconds)) == is_advised


def test_a_slow_start_inside_the_users_workers_counts_as_their_restart(clock):
    clock.load, clock.step, clock.restart = 0.001, 0.01, 10
    loader = wrap(DataLoader(Numbers(12), num_workers=1, worker_init_fn=abs))
    for _ in range(4):
        list(loader)
    tuners()[0].stopwatch.wait_seconds = 40
    assert any("anew in each epoch, which took 30%" in line for line in advice(tuners(), 100))


@pytest.mark.usefixtures("clock")
def test_persistence_is_not_advised_for_a_loader_that_is_made_anew_for_each_pass():
    for _ in range(4):
        list(wrap(DataLoader(Numbers(12), num_workers=1)))
    (only,) = tuners()
    assert not any("persistent_workers=True" in line for line in advice([only], 2 * only.starts.seconds))


class Masked(Numbers):
    def __getitem__(self, index):
        return torch.rand(4)


class SeededByIndex(Numbers):
    def __getitem__(self, index):
        torch.manual_seed(index)
        return torch.rand(4)


def run_ranks(monkeypatch, number, function, *arguments):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=function, args=(rank, *arguments)) for rank in range(number)]
    for action in ("start", "join"):
        for rank in ranks:
            getattr(rank, action)()


def train_as_rank(rank, folder, dataset, seeds, shards, workers):
    dist.init_process_group("gloo", f"file://{folder / 'meet'}", rank=rank, world_size=2)
    torch.manual_seed(seeds[rank])
    sampler = DistributedSampler(dataset, shards, rank % shards)
    for _ in wrap(DataLoader(dataset, 2, sampler=sampler, num_workers=workers)):
        dist.barrier()
    (folder / f"{rank}.txt").write_text("\n".join(advice(tuners(), 1000)))


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")
@pytest.mark.parametrize(
    ("dataset", "seeds", "shards", "workers", "is_said"),
    [
        (Masked(32), (0, 0), 2, 0, True),
        (Masked(32), (0, 0), 2, 1, True),
        (Masked(32), (0, 1), 2, 1, False),
        (Masked(16), (0, 0), 1, 0, False),
        (SeededByIndex(32), (0, 0), 2, 0, False),
    ],
    ids=["one seed", "one seed, in workers", "a seed for each", "one batch for both", "seeded by index"],
)
def test_ranks_that_draw_alike_for_other_samples_are_named(
    tmp_path, monkeypatch, dataset, seeds, shards, workers, is_said
):
    run_ranks(monkeypatch, 2, train_as_rank, tmp_path, dataset, seeds, shards, workers)
    assert ("Ranks 0 and 1 load other samples" in (tmp_path / "0.txt").read_text()) == is_said


def wait_as_rank(rank, folder, waits):
    dist.init_process_group("gloo", f"file://{folder / 'meet'}", rank=rank, world_size=len(waits))
    compared, stopwatch = RankWaits("the loader"), SimpleNamespace(batches=0, idle_seconds=0, loop_seconds=0)
    for wait in waits[rank]:
        stopwatch.batches += 1
        stopwatch.idle_seconds += wait
        stopwatch.loop_seconds += 10
        compared.note(stopwatch)
        dist.barrier()
    (folder / f"{rank}.txt").write_text(str(compared.finding))


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")
@pytest.mark.parametrize(
    ("third", "said"),
    [
        ([7] * 70, "rank 2 waited for the loader 70% of the time around batch 50, and rank 0 only 10%"),
        ([2] * 70, "None"),
        ([7] * 35 + [1] * 35, "None"),
    ],
    ids=["slow", "much alike", "cured"],
)
def test_a_rank_that_waits_much_more_than_the_first_is_named(tmp_path, monkeypatch, third, said):
    run_ranks(monkeypatch, 3, wait_as_rank, tmp_path, [[1] * 70, [0] * 70, third])
    assert (tmp_path / "0.txt").read_text().startswith(said)


@pytest.mark.parametrize(("own", "step_cores", "is_advised"), [(2, 2, True), (2, 1, False), (0, 2, False)])
def test_doing_without_workers_is_advised_where_they_compete_with_the_step(new_job, own, step_cores, is_advised):
    new_job(watch=True)
    list(wrap(DataLoader(Numbers(), num_workers=own)))
    (one,) = job.current()._tuners.values()
    one.only_timed, one.room = None, lambda: Room(cores=2)
    one.controller.latest = Reading(one.own, step=1, wait=0.2, load=1.4, load_cpu=1.4, other_cpu=step_cores)
    assert why_it_waits(one).kind == ("own_workers_compete" if is_advised else "cores_are_full")


def test_a_tables_memory_goes_by_its_columns():
    table = pd.DataFrame({"label": [1, 2], "weight": [0.5, 0.5]})
    assert {"df['label']", "df['weight']"} <= set(Reach({"df": table}).parts)


ENDLESS = """import time, torch
loader = torch.utils.data.DataLoader(range(10**6))
for batch in loader:
    time.sleep(0.005)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it kills a process group")
def test_a_job_that_is_killed_leaves_a_profile_that_has_kept_up(tmp_path):
    def stretches():
        if not (tmp_path / "run.yaml").exists():
            return []
        return load_profile(tmp_path / "run.yaml").evidence["timeline"]["stretches"]

    command = [
        sys.executable,
        "-m",
        "autotune",
        "run",
        "--watch",
        "--out",
        "run.yaml",
        "--",
        sys.executable,
        "-c",
        ENDLESS,
    ]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as running:
        try:
            wait_until(lambda: len(stretches()) > 1)
        finally:
            os.killpg(running.pid, signal.SIGKILL)
    assert stretches()[-1]["seconds"] >= 2
    assert stretches()[0]["ram_gb"] > 0


def test_the_restart_of_the_users_spawned_workers_is_priced_at_what_their_first_start_took(clock):
    clock.load, clock.step, clock.restart = 0.001, 0.01, 0.8
    list(wrap(DataLoader(Numbers(200), num_workers=1, multiprocessing_context="spawn")))
    assert 200 * tuners()[0].controller.earliest.start_wait == pytest.approx(0.8, abs=0.01)


def test_persistence_is_not_advised_where_a_break_would_leave_it_as_much_to_finish(clock):
    clock.load, clock.step, clock.restart = 5, 0.01, 10
    loader = wrap(DataLoader(Numbers(12), num_workers=1, worker_init_fn=abs))
    for _ in range(4):
        list(itertools.islice(loader, 2))
    counters = tuners()[0].known.state.counters
    counters.load_seconds = 5 * counters.batches
    assert tuners()[0].habits.restart_seconds > 20
    assert not any("anew in each epoch" in line for line in advice(tuners(), 100))
