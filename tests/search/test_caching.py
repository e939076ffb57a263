"""How a search sizes a cache beneath augmentation, times it, and speaks of one that was not asked for."""

import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from autotune.cache import store
from autotune.cache.caches import open_cache, through_cache
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.search.checks.checker import Checker
from autotune.search.checks.growth import measure_growth
from autotune.search.checks.rehearsal import Stage
from autotune.search.trial.cache_hits import CacheHits
from autotune.search.trial.pristine import Pristine
from autotune.tuning.settings import Settings
from tests.checks.kinds import CACHE
from tests.search.test_search import REMOTE, search
from tests.simulation.measure import SimulatedMeasure

SAMPLES, FILE_BYTES = 60, 100_000
BUSY = replace(REMOTE, reading=0, cpu=20 * REMOTE.step)


class SavedOnFirstUse(Dataset):
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 200

    def __getitem__(self, index):
        if not (path := self.folder / f"{index}.npy").exists():
            time.sleep(0.02)
            np.save(path, np.zeros(4))
        time.sleep(0.001)
        return np.load(path)


def test_what_a_datasets_own_files_spare_is_not_credited_to_the_cache(tmp_path):
    recipe = Recipe.of_loader(DataLoader(SavedOnFirstUse(tmp_path), 4))
    checker = Checker(recipe, None, Pristine(recipe.fetching).restored, lambda: None)
    assert checker.check(CACHE, Settings()).veto.kind == "quicker_without_cache"


class NotedOnFirstUse(SavedOnFirstUse):
    def __getitem__(self, index):
        self.notes.append(bytes(500))
        return super().__getitem__(index)


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc says what is allocated")
def test_a_datasets_own_files_are_not_taken_for_a_cache_in_each_workers_memory(tmp_path):
    dataset = NotedOnFirstUse(tmp_path)
    dataset.notes = []
    recipe = Recipe.of_loader(DataLoader(dataset, 4, shuffle=True))
    assert not measure_growth(Stage(recipe, None, Pristine(recipe.fetching).restored, lambda: None)).is_a_cache


class Noisy(Dataset):
    def __init__(self, folder, files):
        self.paths = [folder / f"{index * files // SAMPLES}.npy" for index in range(SAMPLES)]
        for path in set(self.paths):
            np.save(path, np.zeros(FILE_BYTES, np.uint8))
        time.sleep(0.03)  # a file is kept only once the file system's clock has ticked

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return np.load(self.paths[index])[0] + torch.rand(1)


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr("autotune.cache.parts._LEAST_CALLS_A_HIT", 0)


@pytest.mark.parametrize("files", [SAMPLES, 3])
def test_an_augmenting_dataset_is_sized_by_its_files_however_many_samples_share_them(tmp_path, files):
    recipe = Recipe.of_loader(DataLoader(Noisy(tmp_path, files), 4))
    check = Checker(recipe, None, Pristine(recipe.fetching).restored, lambda: None).check(CACHE, Settings())
    assert (check.veto, check.keeps_samples) == (None, False)
    assert check.sample_bytes * SAMPLES == pytest.approx(files * FILE_BYTES, rel=0.02)


def test_a_trial_of_a_half_full_cache_meets_as_many_misses_as_hits_in_every_epoch(tmp_path, monkeypatch):
    recipe = Recipe.of_loader(DataLoader(Noisy(tmp_path, SAMPLES), 4))
    plan = Plan(CACHE, CACHE, cache=open_cache(recipe.fetching.dataset, 1))
    fetch = CacheHits(recipe, plan, 0.5)(through_cache(recipe.fetching, plan.cache))
    hits, unpack = [], store.unpack
    monkeypatch.setattr(store, "unpack", lambda *entry: hits.append(1) or unpack(*entry))
    for ticket in [*recipe.tickets, *recipe.tickets]:
        fetch(ticket)
    assert len(hits) == SAMPLES


class Decoding(SimulatedMeasure):
    def check(self, settings, reference):
        return replace(super().check(settings, reference), sample_bytes=10_000, cache_spares=0.75, keeps_samples=False)


def test_the_report_gives_the_cost_and_gain_only_without_the_flag_and_where_the_cores_are_the_limit():
    def advice(costs):
        return [line for line in search(Decoding(costs, 0)).evidence.advice if line.startswith("--cache would")]

    (line,) = advice(BUSY)
    assert "decoded files" in line
    assert "spare 75% of the loading: its batches up to 4.0x" in line
    assert advice(REMOTE) == []


def test_with_the_flag_the_cache_is_tried_before_the_budget_goes_on_worker_counts():
    measure = Decoding(BUSY, 0)
    assert search(measure, cache=True).pipeline.cache_ram_gb
    tried = list(dict.fromkeys(window.settings for window in measure.windows))
    assert [one.num_workers for one in tried[:4] if one.cache_ram_gb] == [BUSY.cores]
