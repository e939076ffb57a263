import io
import itertools
import math
import multiprocessing
import os
import queue
import random
import sqlite3
import threading
import time
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pyarrow
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from torch.utils.data import DataLoader, Subset

from autotune import AutotuneError, cached, wrap
from autotune.dataset.changes import Snapshot
from tests.datasets import LARGE, Augmented, Curriculum, Large, Numbers, Sharded, assert_same, pipeline

SAMPLE_GB = 4 * LARGE / 1e9


class Counting(Large):
    def __init__(self, length):
        super().__init__(length)
        self.loads = multiprocessing.Semaphore(0)  # a count that the cache cannot see

    def __getitem__(self, index):
        self.loads.release()
        return super().__getitem__(index)


def loads_in_an_epoch(loader, dataset):
    for values, indices in loader:
        assert values[:, 0].tolist() == indices.tolist()
        values.zero_()
    return sum(iter(lambda: dataset.loads.acquire(False), False))


@pytest.mark.parametrize("workers", [0, 3])
def test_later_epochs_load_only_spot_checks_even_with_new_workers(workers):
    dataset = Counting(60)
    loader = wrap(DataLoader(dataset, 4, shuffle=True, num_workers=min(1, workers)), pipeline(workers, cache_ram_gb=1))
    assert loads_in_an_epoch(loader, dataset) >= 60
    assert loads_in_an_epoch(loader, dataset) == 1


def test_a_cache_that_is_too_small_keeps_a_fixed_share_within_its_budget():
    dataset = Counting(60)
    cache = cached(dataset, ram_gb=20.5 * SAMPLE_GB)
    loader = DataLoader(cache, 4, shuffle=True, num_workers=2)
    loads = [loads_in_an_epoch(loader, dataset) for _ in range(3)]
    assert 20 <= cache._samples.store.held_bytes // (SAMPLE_GB * 1e9) <= 21  # two workers may add one at once
    assert all(39 <= count <= 42 for count in loads[1:])


def test_editing_a_sample_in_place_does_not_alter_the_cache():
    class Mixed(Numbers):
        def __getitem__(self, index):
            return {"tensor": torch.ones(LARGE), "array": np.ones(3), "list": [1]}

    cache = cached(Mixed(), ram_gb=0.01)
    for _ in range(4):
        sample = cache[0]
        assert_same(sample, Mixed()[0])
        sample["tensor"].zero_(), sample["array"].fill(0), sample["list"].clear()


class OwnGenerator(Numbers):
    generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.generator.random()


class RarelyRandom(Numbers):
    def __getitem__(self, index):
        return -1 if torch.rand(1) < 1e-9 else index


@pytest.mark.parametrize("dataset", [Augmented(), OwnGenerator(), RarelyRandom()])
def test_random_samples_are_served_but_never_cached(dataset):
    cache = cached(dataset, ram_gb=0.01)
    with pytest.warns(UserWarning, match="random.*beneath"):
        cache[0]
    cache[1]
    assert cache._samples.store.held_bytes == 0


def test_augmentation_above_the_cache_stays_random():
    class Noisy(Numbers):
        def __getitem__(self, index):
            return inner[index] + torch.rand(1)

    inner = cached(Numbers(), ram_gb=0.01)
    loader = DataLoader(Noisy(), 12)
    assert not torch.equal(next(iter(loader)), next(iter(loader)))
    assert inner._samples.hits == 12


def test_samples_that_depend_on_the_epoch_are_refused():
    with pytest.raises(AutotuneError, match="depend on the epoch"):
        cached(Subset(Curriculum(), [0, 1]), ram_gb=1)
    loader = wrap(DataLoader(Curriculum(2), None), pipeline(cache_ram_gb=1))
    assert list(loader) == [0, 1]
    loader.dataset.set_epoch(1)
    with pytest.warns(UserWarning, match="not caching.*epoch"):
        assert list(loader) == [1000, 1001]


def test_a_change_under_another_name_is_noticed_at_the_next_epoch():
    class Staged(Numbers):
        stage = 0

        def __getitem__(self, index):
            return self.stage

    loader = wrap(DataLoader(Staged(3), None), pipeline(cache_ram_gb=1))
    assert list(loader) == [0, 0, 0]
    loader.dataset.stage = 1
    with pytest.warns(UserWarning, match="has changed"):
        assert list(loader) == [1, 1, 1]


def test_batched_indexing_loads_only_what_is_missing():
    class Batched(Numbers):
        def __getitems__(self, indices):
            asked.put(indices)
            return list(indices)

    asked, cache = queue.SimpleQueue(), cached(Batched(), ram_gb=0.01)
    cache.__getitems__([1, 2])
    assert cache.__getitems__([2, 3, 1]) == [2, 3, 1]
    assert [asked.get() for _ in range(asked.qsize())][-1] == [3]


@pytest.mark.parametrize(("dataset", "ram_gb"), [(Sharded(), 1), (Numbers(), 0), (Numbers(), "8")])
def test_bad_arguments_are_named(dataset, ram_gb):
    with pytest.raises(AutotuneError, match=r"map-style|ram_gb"):
        cached(dataset, ram_gb=ram_gb)


class Labelled(Numbers):
    def __init__(self, source):
        super().__init__()
        self.source = source

    def __getitem__(self, index):
        return int(self.source(index))


def test_a_change_that_nothing_can_watch_is_caught_by_loading_a_hit_again():
    label = multiprocessing.RawValue("i", 0)
    dataset = cached(Labelled(lambda _: label.value), ram_gb=0.01)
    assert dataset[0] == 0
    label.value = 1
    with pytest.warns(UserWarning, match="changed unseen"):
        assert dataset[0] == 1


def file_that_appears(folder):
    return lambda index: (folder / f"{index}.txt").exists(), (folder / "3.txt").touch


def folder_that_fills(folder):
    return lambda index: str(index) in os.listdir(folder), (folder / "3").touch


def memory_map(folder):
    np.save(folder / "labels.npy", np.zeros(999))
    labels = np.load(folder / "labels.npy", mmap_mode="r")
    return lambda index: labels[index], lambda: np.load(folder / "labels.npy", mmap_mode="r+").__setitem__(3, 1)


def database(folder):
    def ask(query):
        with closing(sqlite3.connect(folder / "labels.db", isolation_level=None)) as connection:
            return connection.execute(query).fetchone()

    ask("create table chosen(id)")
    return lambda index: ask(f"select count(*) from chosen where id = {index}")[0], lambda: ask(
        "insert into chosen values(3)"
    )


def database_in_memory(_folder):
    (connection := sqlite3.connect(":memory:")).execute("create table chosen(id)")

    def read(index):
        return connection.execute("select count(*) from chosen where id = ?", [index]).fetchone()[0]

    return read, lambda: connection.execute("insert into chosen values(3)")


def parquet_file(folder):
    def write(chosen):
        parquet.write_table(pyarrow.table({"chosen": [chosen]}), folder / "labels.parquet")

    write(-1)
    return lambda index: parquet.read_table(folder / "labels.parquet")["chosen"][0].as_py() == index, lambda: write(3)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "source", [file_that_appears, folder_that_fills, memory_map, database, database_in_memory, parquet_file]
)
@pytest.mark.filterwarnings("ignore:autotune has stopped caching")
def test_one_label_that_changes_outside_the_dataset_arrives(source, workers, tmp_path):
    read, change = source(tmp_path)
    time.sleep(0.03)  # a file is not kept within a clock tick of its last write
    dataset = cached(Labelled(read), ram_gb=0.01)
    loader = DataLoader(dataset, 4, num_workers=workers)
    assert sum(batch.sum() for batch in loader) == 0
    assert dataset._samples.store.held_bytes > 64 * len(dataset)
    change()
    assert sum(batch.sum() for batch in loader) == 1


def shared_number():
    label = multiprocessing.Value("i", 0)
    return lambda _: label.value, lambda: setattr(label, "value", 1)


def large_shared_tensor():
    labels = torch.zeros(2_000_000).share_memory_()
    return lambda _: labels[-2], lambda: labels[-2].fill_(1)


@pytest.mark.parametrize("source", [shared_number, large_shared_tensor])
@pytest.mark.filterwarnings("ignore:autotune has stopped caching")
def test_a_setting_in_shared_memory_reaches_persistent_workers_in_the_next_epoch(source):
    read, change = source()
    loader = DataLoader(Labelled(read), 2, num_workers=2, persistent_workers=True)
    loader = wrap(loader, pipeline(2, persistent_workers=True, cache_ram_gb=0.01))
    assert [sum(batch.sum() for batch in loader) for _ in range(2)] == [0, 0]
    change()
    assert sum(batch.sum() for batch in loader) == len(loader.dataset)


@pytest.mark.filterwarnings("ignore:autotune has stopped caching")
def test_a_worker_sees_a_change_to_a_small_shared_tensor_by_itself():
    label = torch.zeros(()).share_memory_()
    dataset = cached(Labelled(lambda _: label), ram_gb=0.01)
    loader = DataLoader(dataset, 2, num_workers=2, persistent_workers=True)
    assert [sum(batch.sum() for batch in loader) for _ in range(2)] == [0, 0]
    label.fill_(1)
    assert sum(batch.sum() for batch in loader) == len(dataset)


@pytest.mark.filterwarnings("ignore:.*not caching")
def test_samples_that_take_turns_from_an_iterator_are_not_kept():
    def epochs(wrapped):
        turns = itertools.cycle([0] * 28 + [1])
        loader = wrapped(DataLoader(Labelled(lambda _: next(turns)), 4))
        return [torch.cat(list(loader)).tolist() for _ in range(5)]

    assert epochs(lambda loader: wrap(loader, pipeline(cache_ram_gb=0.01))) == epochs(lambda loader: loader)


def test_samples_that_rarely_vary_by_a_new_generator_are_not_kept():
    dataset = cached(Labelled(lambda _: random.Random().random() < 1e-9), ram_gb=0.01)
    with pytest.warns(UserWarning, match="no fixed seed"):
        list(DataLoader(dataset))
    assert dataset._samples.store.held_bytes == 0


class Noting(Numbers):
    def __init__(self):
        super().__init__(12)
        self.odd_ones = []

    def __getitem__(self, index):
        if index == 3:
            self.odd_ones.append(index)
        return index


def test_a_sample_whose_loading_changes_the_dataset_is_not_loaded_twice():
    with pytest.warns(UserWarning, match="odd_ones"):
        list(DataLoader(cached(dataset := Noting(), ram_gb=0.01), 2))
    assert dataset.odd_ones == [3]


class Effects(Numbers):
    """Each of its methods is something that a load may do besides giving a sample."""

    def __init__(self, effect, only, folder):
        super().__init__(12)
        self.effect, self.only, self.log = effect, only, folder / "log"
        self.count, self.seen, self.visits, self.shared = 0, [], {}, multiprocessing.RawValue("i", 0)
        self.tally = np.zeros(10**6, "i4")
        self.log.touch()

    def __getitem__(self, index):
        if self.only in (None, index):
            getattr(self, self.effect)(index)
        return index

    def counts(self, _):
        self.count += 1

    def counts_in_a_new_attribute(self, _):
        self.late = getattr(self, "late", 0) + 1

    def counts_by_key(self, index):
        self.visits[index] = self.visits.get(index, 0) + 1

    def counts_in_a_large_array(self, index):
        self.tally[index + 77_777] += 1

    def counts_in_shared_memory(self, _):
        self.shared.value += 1

    def appends(self, index):
        self.seen.append(index)

    def prints(self, index):
        print(index, flush=True)

    def writes(self, _):
        with self.log.open("a") as log:
            log.write("x")

    def total(self):
        in_memory = self.count + getattr(self, "late", 0) + sum(self.visits.values()) + len(self.seen)
        return in_memory + self.tally.sum() + self.shared.value + self.log.stat().st_size


IN_MEMORY = ["counts", "counts_in_a_new_attribute", "counts_by_key", "counts_in_a_large_array", "appends"]
OUTSIDE = ["counts_in_shared_memory", "prints", "writes"]


@pytest.mark.filterwarnings("ignore:autotune")
def test_a_load_that_wrote_to_a_large_array_is_not_repeated_to_time_it(tmp_path, monkeypatch):
    dataset = Effects("counts_in_a_large_array", 10, tmp_path)
    monkeypatch.setattr("autotune.cache.dataset_watch._SHARE_OF_TIME", 0)
    monkeypatch.setattr("autotune.cache.slowdown._NOTABLE_SHARE", math.inf)
    for number, _ in enumerate(wrap(DataLoader(dataset, 2), pipeline(cache_ram_gb=1))):
        if number == 4:  # the next batch is the first whose watching seems dear
            monkeypatch.setattr("autotune.cache.slowdown._NOTABLE_SHARE", -1)
    assert dataset.total() == 1


@pytest.fixture
def slow_looks(monkeypatch):
    """A clock on which a whole look takes 0.2 s, and nothing else any time."""
    clock, writes = SimpleNamespace(now=0.0), Snapshot.writes

    def slow_writes(snapshot, seconds=0):
        clock.now += 0.2 * (seconds == math.inf)
        return writes(snapshot, seconds)

    monkeypatch.setattr(Snapshot, "writes", slow_writes)
    monkeypatch.setattr("autotune.cache.dataset_watch.time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr("autotune.cache.dataset_watch._SHARE_OF_TIME", 0)
    return clock


class LargeTable(Numbers):
    def __init__(self):
        super().__init__(12)
        self.labels = np.zeros(10**6, "i4")

    def __getitem__(self, index):
        return self.labels[index + 77_777]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore:autotune")
def test_an_edit_between_epochs_that_are_shorter_than_a_look_arrives(workers, slow_looks):
    dataset = LargeTable()
    loader = DataLoader(cached(dataset, ram_gb=0.01), 4, num_workers=workers)
    for _ in range(3):
        assert not torch.cat(list(loader)).any()
        slow_looks.now += 0.02
    dataset.labels[77_777 + 7] = 1
    assert torch.cat(list(loader)).nonzero().tolist() == [[7]]


@pytest.mark.parametrize("only", [1, 3, 7])
@pytest.mark.filterwarnings("ignore:autotune")
def test_a_load_that_wrote_to_a_large_array_is_not_repeated_where_looks_are_slow(only, slow_looks, tmp_path):
    dataset = Effects("counts_in_a_large_array", only, tmp_path)
    list(DataLoader(cached(dataset, ram_gb=0.01), 2))
    assert dataset.total() == 1


@pytest.mark.parametrize("only", [None, 0, 10], ids=["all", "the first", "a late one"])
@pytest.mark.parametrize(("effect", "workers"), [(one, 0) for one in IN_MEMORY + OUTSIDE] + [("writes", 1)])
@pytest.mark.filterwarnings("ignore:autotune")
def test_an_effect_of_loading_is_neither_lost_nor_doubled(effect, workers, only, tmp_path, capfd):
    dataset = Effects(effect, only, tmp_path)
    loader = wrap(DataLoader(dataset, 4, num_workers=workers), pipeline(workers, cache_ram_gb=1))
    for _ in range(3):
        assert torch.cat(list(loader)).tolist() == list(range(12))
    assert dataset.total() + len(capfd.readouterr().out.split()) == 3 * (12 if only is None else 1)


class Lazy(Numbers):
    table = file = None
    opened_by = -1

    def __init__(self, path):
        super().__init__(12)
        self.path = path

    def __getitem__(self, index):
        if self.opened_by != os.getpid():
            self.file, self.opened_by = self.path.open("rb"), os.getpid()
        if self.table is None and index > 2:
            self.table = [1]
        return index * (self.table[0] if index > 2 else 1)


def test_loading_may_set_things_up_and_those_are_then_watched_too(tmp_path):
    (tmp_path / "a").write_text("a")
    time.sleep(0.03)
    cache = cached(dataset := Lazy(tmp_path / "a"), ram_gb=0.01)
    with closing(cache[0] or dataset.file):
        assert [cache[index] for _ in range(3) for index in range(12)] == list(range(12)) * 3
        assert cache._samples.hits == 23
        dataset.table[0] = 2
        with pytest.warns(UserWarning, match="table"):
            assert cache[5] == 10


class Answering(BaseHTTPRequestHandler):
    def answer(self):
        self.server.requests.append(self.command)
        self.send_response(204)
        self.end_headers()

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(("method", "in_a_later_epoch"), [("GET", 1), ("POST", 12)])
@pytest.mark.filterwarnings("ignore:autotune")
def test_a_sample_that_is_fetched_is_kept_and_one_that_is_reported_is_not(method, in_a_later_epoch):
    def status(_):
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(method, "/")
            return connection.getresponse().status

    with HTTPServer(("127.0.0.1", 0), Answering) as server:
        port, server.requests = server.server_port, []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        loader = wrap(DataLoader(Labelled(status), 4), pipeline(0, cache_ram_gb=1))
        try:
            for _ in range(3):
                server.requests.clear()
                assert torch.cat(list(loader)).tolist() == [204] * 12
        finally:
            server.shutdown()
    assert len(server.requests) == in_a_later_epoch


class Records(Numbers):
    def __init__(self, record):
        super().__init__(3000)
        self.records = [record() for _ in range(3000)]

    def __getitem__(self, index):
        return {"index": index, "target": self.records[index]}


@pytest.mark.parametrize("record", [lambda: {0: 1}, lambda: [1], lambda: np.ones(1), lambda: torch.ones(1)])
@pytest.mark.filterwarnings("ignore:autotune")
def test_the_loops_edits_to_the_datasets_own_records_stay(record):
    loader = wrap(DataLoader(Records(record), 4, sampler=range(500, 540), collate_fn=list), pipeline(cache_ram_gb=1))
    for epoch in range(4):
        for target in (sample["target"] for batch in loader for sample in batch):
            assert target[0] == max(1, epoch)
            target[0] += epoch > 0


def test_samples_that_hold_the_datasets_records_are_kept_if_collating_copies_those():
    dataset = Records(lambda: torch.ones(1))
    loader = wrap(DataLoader(dataset, 4, sampler=range(40)), pipeline(cache_ram_gb=1))
    assert len(list(loader) + list(loader)) == 20
    assert loader.timeout.record.plan.cache.samples.hits == 40


class Cut(Numbers):
    def __init__(self, path):
        super().__init__(12)
        Image.effect_noise((64, 64), 50).save(path, "JPEG")
        self.content = path.read_bytes()[:1000]

    def __getitem__(self, index):
        try:
            return index == 7 and Image.open(io.BytesIO(self.content)).load() is not None
        except OSError:
            return False


def test_a_sample_follows_pillows_tolerance_of_truncated_files(tmp_path, monkeypatch):
    loader = wrap(DataLoader(Cut(tmp_path / "cut"), None), pipeline(cache_ram_gb=1))
    for is_tolerant in (True, True, False, True):
        monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", is_tolerant)
        assert list(loader)[7] == is_tolerant


class Strict:
    __slots__ = ("index",)

    def __getattr__(self, name):
        raise KeyError(name)

    def __reduce__(self):
        return Strict, ()


def holding_itself():
    sample = {}
    sample["whole"] = sample
    return sample


@pytest.mark.parametrize("make", [holding_itself, Strict])
@pytest.mark.filterwarnings("ignore:autotune")
def test_a_sample_that_cannot_be_looked_into_is_still_delivered(make):
    class Odd(Numbers):
        def __getitem__(self, index):
            return make()

    loader = wrap(DataLoader(Odd(4), 2, collate_fn=len), pipeline(cache_ram_gb=1))
    assert list(loader) + list(loader) == 4 * [2]
