"""`autotune run --cache`, and what a run without it says."""

import sys
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from autotune import wrap
from autotune.cache.estimate import Surveyor
from autotune.job.live import footprint, job
from autotune.tuning.reading import Reading, Window
from autotune.units import MB
from tests.guess.forcing import forced, workers

FILES = 24


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arrays")
    for index in range(FILES):
        np.savez_compressed(folder / f"{index}.npz", x=np.random.default_rng(index).integers(0, 9, MB // 8))
    time.sleep(0.03)  # a file is kept only once the file system's clock has ticked
    return folder


class Crops(Dataset):
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return FILES

    def __getitem__(self, index):
        with np.load(self.folder / f"{index}.npz") as archive:
            return archive["x"][int(torch.randint(1000, ())) :][:16].copy()


class CropStream(IterableDataset):
    def __init__(self, folder):
        self.crops = Crops(folder)

    def __iter__(self):
        return map(self.crops.__getitem__, range(FILES))


def train(make_loader, epochs=3):
    torch.manual_seed(0)
    return [batch.tolist() for _ in range(epochs) for batch in make_loader()]


def last_words():
    current = job.current()
    return "\n".join(current.caches.lines(list(current._tuners.values())))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Crops, CropStream])
def test_one_cache_serves_a_loader_and_dataset_that_are_made_anew_and_the_batches_stay(new_job, folder, kind, workers):
    def make_loader():
        return wrap(DataLoader(kind(folder), 4, num_workers=workers))

    uncached = train(make_loader)
    new_job(cache=True)
    assert train(make_loader) == uncached
    assert last_words().count("\n") == 0
    assert "holds 24 MB of decoded files" in last_words()


def test_watching_caches_nothing(new_job, folder):
    new_job(cache=True, watch=True)
    train(lambda: wrap(DataLoader(Crops(folder), 4)))
    assert last_words() == ""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere memory cannot be given back")
def test_near_the_ram_budget_the_cache_gives_memory_back(new_job, folder, monkeypatch, capsys):
    own = [100 * MB]
    monkeypatch.setattr(footprint, "_resident_bytes", lambda child: (0 if child else own[0], 0, 0))
    monkeypatch.setattr(footprint, "available_ram_bytes", lambda: None)
    new_job(cache=True, ram_budget_bytes=200 * MB)
    loader = wrap(DataLoader(Crops(folder), 4))
    train(lambda: loader)
    current, own[0] = job.current(), 172 * MB
    for _ in range(5):
        current._mind_limits(float("inf"))
    assert 9 * MB < current.caches.held_bytes < 12 * MB
    assert "gives memory back" in capsys.readouterr().err
    assert len(train(lambda: loader, 1)) == FILES / 4


def starve(loader):
    """Return its tuner, after an epoch that kept the job waiting."""
    train(lambda: loader, 1)
    (tuner,) = job.current()._tuners.values()
    tuner.controller.latest = Reading(tuner.own, step=0.02, wait=0.08, load=0.08)
    return tuner


@pytest.mark.parametrize("own", [0, 2])
@pytest.mark.skip(reason="needs readings that go by the whole wait")
def test_without_the_flag_a_starved_job_is_told_the_cost_and_a_fed_one_nothing(folder, monkeypatch, own):
    monkeypatch.setattr("autotune.cache.caches._LEAST_SURVEYED_SECONDS", 0)
    loader = wrap(DataLoader(Crops(folder), 2, shuffle=True, num_workers=own))
    with forced(workers(2)):
        tuner = starve(loader)
        survey = tuner.known.state.survey
        assert not survey.samples  # the first batches are the measure of any gain
        train(lambda: loader, 1)
    assert survey.saved_seconds > 0
    survey.seconds, survey.saved_seconds = 1, 0.9
    tuner.controller.latest = Reading(tuner.own, step=0.02, wait=0.08, load=0.08)
    assert "about 24 MB of RAM, and spare 90% of the loading: its batches up to 5.0x" in last_words()
    tuner.controller.latest = Reading(tuner.own, step=0.5, load=0.08)
    assert last_words() == ""


def test_what_the_estimate_costs_is_not_counted_as_the_loaders_own_time(folder, monkeypatch):
    hour, hours, told, clock = 3600, [], [], time.perf_counter
    monkeypatch.setattr("autotune.cache.caches._LEAST_SURVEYED_SECONDS", 0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(hours))
    monkeypatch.setattr(Surveyor, "_put", lambda *_: hours.append(hour))
    monkeypatch.setattr(Window, "add", lambda _, *seconds: told.extend(seconds))
    tuner = starve(loader := wrap(DataLoader(Crops(folder), 1, num_workers=1)))
    train(lambda: loader, 1)
    assert tuner.known.state.survey.own_seconds > hour > max(told)
