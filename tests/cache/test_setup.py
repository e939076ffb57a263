"""What the user's own workers read or set up for themselves."""

import functools
import json
import logging
import multiprocessing
import os
import zipfile

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from autotune import cached, wrap
from tests.cache.fixtures import settle
from tests.datasets import pipeline

pytestmark = [pytest.mark.usefixtures("own_place"), pytest.mark.filterwarnings("ignore:autotune")]
LENGTH, CHANGED = 12, 7  # no spot check meets that sample
TABLE = dict.fromkeys(range(LENGTH), 0)


def read(path):
    return json.loads(path.read_text())


def from_the_seed():
    return [0] * CHANGED + [get_worker_info().seed % 1000] * (LENGTH - CHANGED)


read_once, from_the_seed_once = functools.lru_cache(read), functools.lru_cache(from_the_seed)


class Labels(Dataset):
    def __init__(self, path):
        self.path, self.length, self.labels, self.array = path, LENGTH, None, np.zeros(LENGTH, int)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.label(index)

    def label(self, index):
        return (self.labels or [0] * LENGTH)[index] + self.array[index]


class Lazy(Labels):
    def label(self, index):
        self.labels = self.labels or read(self.path)
        return self.labels[index]


class LazySeed(Labels):
    def label(self, index):
        self.labels = self.labels or from_the_seed()
        return self.labels[index]


class Property(Labels):
    @functools.cached_property
    def table(self):
        return np.array(read(self.path))

    def label(self, index):
        return self.table[index]


class Memo(Labels):
    def label(self, index):
        return read_once(self.path)[index]


class MemoOfSeed(Labels):
    def label(self, index):
        return from_the_seed_once()[index]


def own_copy():
    return getattr(dataset := get_worker_info().dataset, "dataset", dataset)


def init_reads(_):
    own_copy().labels = read(own_copy().path)


def init_fills_in_place(_):
    own_copy().array[:] = read(own_copy().path)


def init_uses_the_seed(_):
    own_copy().labels = from_the_seed()


def init_fills_the_memo(_):
    read_once(own_copy().path)


def epochs(loader, path, count=3):
    torch.manual_seed(0)
    seen = []
    for epoch in range(count):
        path.write_text(json.dumps([epoch * (index == CHANGED) for index in range(LENGTH)]))
        settle()
        seen.append(torch.cat(list(loader)).tolist())
    return seen


@pytest.mark.parametrize(
    ("kind", "init"),
    [
        *((kind, None) for kind in (Lazy, LazySeed, Property, Memo, MemoOfSeed)),
        *((Labels, init) for init in (init_reads, init_fills_in_place, init_uses_the_seed)),
        (Memo, init_fills_the_memo),
    ],
)
def test_what_a_worker_sets_up_is_an_input_of_its_samples(kind, init, tmp_path):
    loader = DataLoader(kind(path := tmp_path / "labels"), 2, num_workers=1, worker_init_fn=init)
    expected = epochs(loader, path)
    assert expected[0] != expected[1]
    assert epochs(wrap(loader, pipeline(1, cache_ram_gb=1)), path) == expected


def test_so_it_is_in_a_spawned_worker(tmp_path):
    dataset = cached(Labels(path := tmp_path / "labels"), ram_gb=0.01)
    loader = DataLoader(dataset, 2, num_workers=1, worker_init_fn=init_reads, multiprocessing_context="spawn")
    assert [labels[CHANGED] for labels in epochs(loader, path, 2)] == [0, 1]


class Global(Labels):
    def label(self, index):
        return TABLE[index]


def test_a_global_that_only_a_helper_method_names_is_watched(monkeypatch):
    loader = wrap(DataLoader(Global(None), 2), pipeline(0, cache_ram_gb=1))
    assert sum(map(sum, loader)) == 0
    monkeypatch.setitem(TABLE, CHANGED, 1)
    assert sum(map(sum, loader)) == 1


class Chatty(Labels):
    def label(self, index):
        logging.getLogger("chatty").debug("loading %s", index)
        return index


def test_logging_that_is_enabled_later_is_not_lost(caplog):
    loader = wrap(DataLoader(Chatty(None), 2), pipeline(0, cache_ram_gb=1))
    list(loader)
    with caplog.at_level(logging.DEBUG, "chatty"):
        list(loader)
    assert len(caplog.records) == LENGTH


class Handles(Labels):
    def __init__(self, path, opener):
        super().__init__(path)
        self.length = 4 * LENGTH
        self.opener, self.handles, self.opened_by = opener, None, None
        self.loads = multiprocessing.Semaphore(0)  # a count that the cache cannot see

    def open(self):
        self.handles, self.opened_by = {"data": self.opener(self.path)}, os.getpid()
        self.rng = np.random.default_rng()

    def label(self, index):
        self.loads.release()
        if self.opened_by != os.getpid():
            self.open()
        return index


@pytest.mark.parametrize("init", [None, lambda _: own_copy().open()], ids=["lazily", "in worker_init_fn"])
@pytest.mark.parametrize("opener", [open, h5py.File, zipfile.ZipFile, np.memmap])
def test_workers_that_open_a_handle_each_still_share_their_samples(opener, init, tmp_path):
    (zipfile.ZipFile if opener is zipfile.ZipFile else h5py.File)(path := tmp_path / "data", "w").close()
    settle()
    dataset = Handles(path, functools.partial(opener, mode="r"))
    loader = DataLoader(dataset, 2, shuffle=True, num_workers=2, worker_init_fn=init)
    loader = wrap(loader, pipeline(2, cache_ram_gb=1))
    torch.manual_seed(0)
    for _ in range(3):
        assert sorted(torch.cat(list(loader)).tolist()) == list(range(len(dataset)))
        loads = sum(iter(lambda: dataset.loads.acquire(False), False))
    assert loads <= LENGTH // 2
