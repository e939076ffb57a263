import ctypes
import functools
import os
import random
import sqlite3
import sys
import time
import zipfile

import h5py
import lmdb
import numpy as np
import pytest
import torch
from torch.utils.data import Subset, get_worker_info

from autotune.tuning.settings import Settings
from tests.checks.kinds import CACHE, PERSISTENT, POOLED, WORKERS
from tests.datasets import Augmented, Curriculum, Numbers


class Holding(Numbers):
    """Reads through a handle that is opened up front, or on first use."""

    def __init__(self, opener, read, lazy=False):
        super().__init__(64)
        self.opener, self.read = opener, read
        self.handle = None if lazy else opener()

    def __getitem__(self, index):
        if self.handle is None:
            self.handle = self.opener()
        return self.read(self.handle, index) + torch.rand(1)  # augmentation must not hide a fault


def read_byte(file, index):
    file.seek(index)
    return file.read(1)[0]


@pytest.fixture
def stores(tmp_path):
    (tmp_path / "raw").write_bytes(bytes(range(64)))
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        for index in range(64):
            archive.writestr(str(index), bytes([index]) * 9000)
    with h5py.File(tmp_path / "h5", "w") as file:
        file["x"] = np.arange(64)
    with lmdb.open(str(tmp_path / "lmdb")) as env, env.begin(write=True) as transaction:
        for index in range(64):
            transaction.put(bytes([index]), bytes([index]))
    return {
        "file": (lambda: (tmp_path / "raw").open("rb", buffering=0), read_byte),
        "zip": (lambda: zipfile.ZipFile(tmp_path / "zip"), lambda archive, index: archive.read(str(index))[0]),
        "HDF5": (lambda: h5py.File(tmp_path / "h5"), lambda file, index: int(file["x"][index])),
        "LMDB": (
            lambda: lmdb.open(str(tmp_path / "lmdb"), readonly=True, lock=False),
            lambda env, index: env.begin().get(bytes([index]))[0],
        ),
        "SQLite": (
            lambda: sqlite3.connect(":memory:"),
            lambda db, index: db.execute("select ?", [index]).fetchone()[0],
        ),
    }


@pytest.mark.parametrize("kind", ["file", "zip", "HDF5", "LMDB", "SQLite"])
def test_a_handle_opened_before_the_fork_is_vetoed_and_named(check, stores, kind):
    veto = check(Holding(*stores[kind]), WORKERS)
    assert (veto.scope, "dataset.handle" in veto.cause, "first use" in veto.fix) == ("processes", True, True)


@pytest.mark.parametrize("kind", ["file", "zip", "HDF5", "LMDB", "SQLite"])
def test_a_handle_opened_on_first_use_gets_its_workers(check, stores, kind):
    assert check(Holding(*stores[kind], lazy=True), POOLED) is None


@pytest.mark.parametrize("settings", [WORKERS, Settings()], ids=["workers", "trainer"])
@pytest.mark.parametrize("buffer_bytes", [16, 48])
def test_a_buffered_file_reads_the_right_bytes_after_a_check(check, stores, tmp_path, settings, buffer_bytes):
    with (tmp_path / "raw").open("rb", buffering=buffer_bytes) as file:
        check(Holding(lambda: file, read_byte), settings, own=None if settings.processes else WORKERS, sampler=range(8))
        file.seek(7)
        assert file.read() == bytes(range(7, 64))


def test_positional_reads_and_reopening_in_worker_init_fn_are_fine(check, stores):
    opener, read = stores["file"]
    assert check(Holding(opener, lambda file, index: os.pread(file.fileno(), 1, index)[0]), WORKERS) is None

    def reopen(worker):
        get_worker_info().dataset.handle = opener()

    assert check(Holding(opener, read), WORKERS, worker_init_fn=reopen) is None


def test_the_users_own_workers_are_found_to_share_a_handle(check, stores):
    assert "share" in check(Holding(*stores["file"]), WORKERS, own=WORKERS).cause


class Drawing(Numbers):
    def __init__(self, generator, draw):
        super().__init__()
        self.generator, self.draw = generator, draw

    def __getitem__(self, index):
        return index + self.draw(self.generator) + torch.rand(1)


GENERATORS = [
    (np.random.default_rng(0), lambda generator: generator.random()),
    (np.random.RandomState(0), lambda generator: generator.rand()),
    (random.Random(0), lambda generator: generator.random() < 0.5),
    (torch.Generator(), lambda generator: torch.rand(1, generator=generator)),
]


@pytest.mark.parametrize(("generator", "draw"), GENERATORS)
def test_a_generator_that_every_worker_copies_is_vetoed(check, generator, draw):
    assert "dataset.dataset.generator" in check(Subset(Drawing(generator, draw), range(8)), WORKERS).cause


def test_a_constant_seed_in_worker_init_fn_is_a_fault_in_the_users_settings(check):
    veto = check(Augmented(), WORKERS, own=WORKERS, worker_init_fn=lambda worker: np.random.seed(0))
    assert "NumPy's global generator" in veto.cause


def test_a_generator_seeded_for_each_worker_or_each_sample_is_fine(check):
    def reseed(worker):
        get_worker_info().dataset.generator = np.random.default_rng(get_worker_info().seed)

    class BySample(Numbers):
        generator = random.Random()

        def __getitem__(self, index):
            self.generator.seed(index)
            return self.generator.random()

    assert check(Drawing(*GENERATORS[0]), WORKERS, worker_init_fn=reseed) is None
    assert check(BySample(), WORKERS) is None


class FreshEntropy(Numbers):
    def __getitem__(self, index):
        return index, np.random.default_rng().random()


class Unseedable(Numbers):
    def __getitem__(self, index):
        return index, random.SystemRandom().random()


@pytest.mark.parametrize("settings", [WORKERS, POOLED], ids=lambda settings: settings.family)
@pytest.mark.parametrize("dataset", [Augmented(), FreshEntropy()], ids=["global generators", "fresh generator"])
def test_ordinary_augmentation_raises_no_alarm(check, dataset, settings):
    assert check(dataset, settings) is None


def test_randomness_that_no_seed_controls_still_gets_workers(check):
    assert check(Unseedable(), POOLED) is None


class LateCurriculum(Curriculum):
    def __getitem__(self, index):
        return index if self.epoch < 10 else -index


class Resampled(Numbers):
    offset = 0

    def next_stage(self):
        self.offset += 100

    def __getitem__(self, index):
        return self.offset + index


class SharedEpoch(Numbers):
    def __init__(self):
        super().__init__()
        self.shared = torch.zeros(1).share_memory_()

    def set_epoch(self, epoch):
        self.shared.fill_(epoch)

    def __getitem__(self, index):
        return self.shared + index


def test_persistence_that_would_freeze_the_epoch_is_vetoed(check):
    veto = check(Curriculum(), PERSISTENT)
    assert (veto.scope, veto.undecided, "set_epoch" in veto.cause) == ("persistence", False, True)
    assert check(Curriculum(), WORKERS) is None
    assert check(Curriculum(), PERSISTENT, own=PERSISTENT).scope == "persistence"


class Converting(Numbers):
    """Never reads its files back, so no comparison could catch a collision."""

    def __init__(self, file_for):
        super().__init__(64)
        self.file_for = file_for

    def __getitem__(self, index):
        if path := self.file_for(index):
            path.write_text(str(index))
        return index


@pytest.mark.parametrize("own", [None, WORKERS.updated(num_workers=1)])
@pytest.mark.parametrize(
    ("name_for", "is_shared"),
    [
        (lambda index: "sample.wav", True),
        (lambda index: index % 3 == 0 and "converted.wav", True),
        (lambda index: f"{index}.wav", False),
        (lambda index: f"{get_worker_info() and get_worker_info().id}.wav", False),
    ],
    ids=["for all samples", "for some", "one a sample", "one a worker"],
)
def test_a_scratch_file_rules_out_workers_only_if_they_share_it(check, tmp_path, name_for, is_shared, own):
    veto = check(Converting(lambda index: (name := name_for(index)) and tmp_path / name), WORKERS, own=own)
    assert (veto and (veto.kind, veto.scope)) == (("shared_scratch_file", "processes") if is_shared else None)


def test_a_scratch_file_that_the_users_own_workers_share_is_reported(checker, tmp_path):
    check = checker(Converting(lambda index: tmp_path / "sample.wav"))(WORKERS, WORKERS)
    assert (check.veto, any("sample.wav" in sentence for sentence in check.unchecked)) == (None, True)


class Counting(Numbers):
    loads = 0

    def __getitem__(self, index):
        self.loads += 1
        return self.loads


def test_two_workers_are_compared_with_the_users_one(check):
    assert check(Counting(), WORKERS, own=WORKERS.updated(num_workers=1)).scope == "processes"


class ErraticLater(SharedEpoch):
    def __getitem__(self, index):
        return index + self.shared * (os.getpid() if get_worker_info() else 0)


def test_data_that_goes_wrong_differently_each_time_is_not_blamed_on_persistence(check):
    for veto in check(ErraticLater(), PERSISTENT), check(ErraticLater(), POOLED):
        assert (veto.kind, veto.scope) == ("differs_in_workers", "processes")


def test_a_method_that_the_loop_may_never_call_is_no_evidence(check):
    assert check(Resampled(), PERSISTENT) is None


class Remembers(Numbers):
    @functools.cache  # noqa: B019  the fault under test
    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.full((4,), index)


class RemembersBytes(Numbers):
    def __getitem__(self, index):
        return torch.frombuffer(bytearray(_read(index)), dtype=torch.uint8).float()


@functools.cache
def _read(index):
    time.sleep(0.02)
    return bytes(10_000)


class KeepsTheLastTwo(Numbers):
    @functools.lru_cache(2)  # noqa: B019  bounded
    def __getitem__(self, index):
        return torch.full((50_000,), index)


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc says what is allocated")
def test_a_dataset_that_keeps_what_it_loads_gets_no_workers_unless_that_is_bounded(check):
    for dataset in Remembers(), RemembersBytes():
        veto = check(dataset, WORKERS, sampler=range(400))
        assert (veto.kind, "--cache" in veto.fix) == ("keeps_samples", True)
    assert check(KeepsTheLastTwo(), WORKERS) is None


class Decoding(Numbers):
    def __init__(self, decode):
        super().__init__(400)
        self.decode = decode

    def __getitem__(self, index):
        self.decode(index)
        return index


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc says what is allocated")
@pytest.mark.parametrize(
    "leak",
    [lambda index: ctypes.CDLL(None).malloc(50_000), lambda index, lost=[]: lost.append(torch.zeros(12_500))],
    ids=["native", "a list"],
)
def test_a_decoder_that_leaks_with_each_call_is_kept_in_workers_that_restart(checker, leak):
    check = checker(Decoding(leak))
    restarting = check(WORKERS, Settings())
    assert (restarting.veto, restarting.leaked_bytes) == (None, pytest.approx(4 * 50_000, rel=0.1))
    assert check(PERSISTENT, Settings()).veto.kind == check(Settings(), WORKERS).veto.kind == "leaks"
    assert check(POOLED, PERSISTENT).veto is None


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc says what is allocated")
def test_what_is_kept_once_for_each_sample_is_no_leak(checker):
    check = checker(Decoding(functools.cache(lambda index: bytes(50_000))))(PERSISTENT, WORKERS)
    assert (check.veto, check.leaked_bytes, check.growth_bytes > 150_000) == (None, 0, True)


def test_a_change_that_cannot_be_rehearsed_keeps_the_users_persistence(check):
    veto = check(LateCurriculum(), PERSISTENT)
    assert (veto.scope, veto.cause.startswith("could not verify")) == ("persistence", True)


def test_an_epoch_in_shared_memory_may_persist(check):
    assert check(SharedEpoch(), PERSISTENT) is None


def test_restarting_workers_would_forget_what_the_dataset_counts_itself(check):
    class Visits(Numbers):
        def __init__(self):
            super().__init__(64)
            self.visits = {}

        def __getitem__(self, index):
            self.visits[index] = self.visits.get(index, 0) + 1
            return self.visits[index]

    assert check(Visits(), WORKERS) is not None


def test_dropping_the_workers_that_worker_init_fn_needs_is_vetoed(check):
    def scale(worker):
        get_worker_info().dataset.offset = 5

    assert "worker_init_fn" in check(Resampled(), Settings(), own=WORKERS, worker_init_fn=scale).fix


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_under_spawn_the_attribute_that_cannot_be_pickled_is_named(check):
    dataset = Numbers()
    dataset.steps = [abs, lambda x: x]
    assert check(dataset, WORKERS, start_method="spawn").cause.startswith(
        "dataset.steps[1] (a lambda) cannot be pickled"
    )


@pytest.mark.parametrize(("dataset", "words"), [(Augmented(), "random"), (Curriculum(), "epoch")])
def test_samples_that_vary_may_not_be_cached(check, dataset, words):
    veto = check(dataset, CACHE)
    assert words in veto.cause
    assert "autotune.cached" in veto.fix
