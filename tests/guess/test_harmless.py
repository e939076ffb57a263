"""What is harmless keeps its workers."""

import contextlib
import copy
import functools
import http.server
import logging
import os
import sqlite3
import subprocess
import sys
import threading
import time
import types
import urllib.request

import cv2
import h5py
import lmdb
import numpy as np
import pandas as pd
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.utils import data
from torch.utils.data import DataLoader, Subset
from torchvision.transforms import v2

from autotune import seccomp, wrap
from autotune.stamps import TICK_SECONDS
from tests.datasets import assert_same
from tests.guess.forcing import QUEUE, forced, workers
from tests.guess.reading import Reading

SIZE, LOG = 40, logging.getLogger("harmless")


def assert_keeps(settings, make, epochs=2):
    def run(change):
        loader = change(DataLoader(make(), 2))
        return [batch for _ in range(epochs) for batch in loader]

    time.sleep(TICK_SECONDS)
    with forced(settings) as outcome:
        assert_same(run(wrap), run(lambda loader: loader))
    assert outcome.findings == []
    assert outcome.guessed >= epochs * SIZE / 2 - 5


def test_a_class_whose_instances_loading_copies_keeps_its_workers():
    def make():
        headers = [type("Header", (), {"scale": scale})() for scale in range(10)]
        return Reading(lambda self, index: copy.copy(self.headers[index // 4]).scale, headers=headers)

    assert_keeps(workers(2), make)


def memo_in_a_dict(self, index):
    if index not in self.memo:
        self.memo[index] = np.full(3, index)
    return self.memo[index] + 1


def memo_in_a_list(self, index):
    if self.memo[index] is None:
        self.memo[index] = str(index)
    return self.memo[index]


@functools.cache
def shard(number):
    return np.arange(10) + 10 * number


def assigns_first(self, index):
    self.parameters = {"shift": index}
    return self.parameters["shift"]


def logs(_, index):
    LOG.debug("sample %d", index)
    return index


def seeds_itself(_, index):
    torch.manual_seed(index)
    return torch.rand(1)


def seeds_opencv(_, index):
    cv2.setRNGSeed(index)
    return cv2.randn(np.zeros(2), 0, 1)


HARMLESS = {
    "a seed for OpenCV for each sample": lambda: Reading(seeds_opencv),
    "a seed for each sample": lambda: Reading(seeds_itself),
    "a config with links to its parents": lambda: Reading(
        lambda s, i: i * s.config.a.b, config=OmegaConf.create({"a": {"b": 2}})
    ),
    "a memo in a dict": lambda: Reading(memo_in_a_dict, memo={}),
    "a memo in a list": lambda: Reading(memo_in_a_list, memo=[None] * SIZE),
    "a functools cache": lambda: Reading(lambda _, index: shard(index // 10)[index % 10]),
    "an attribute for the sample at hand": lambda: Reading(assigns_first),
    "debug logging": lambda: Reading(logs),
    "a table": lambda: Reading(lambda s, i: s.table.iloc[i]["y"], table=pd.DataFrame({"y": range(999), "z": "a"})),
    "records": lambda: Subset(Reading(lambda s, i: s.rows[i]["y"], rows=[{"y": y} for y in range(100_000)]), range(40)),
    "a large array": lambda: Reading(lambda s, i: s.pixels[i].sum(), pixels=np.ones((SIZE, 200_000))),
    "transforms": lambda: Reading(
        lambda s, i: s.f(Image.new("L", (9, 9), i)), f=v2.Compose([v2.ToImage(), v2.Resize(4)])
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_it_keeps_its_workers(name, caplog):
    caplog.set_level(logging.DEBUG, LOG.name)
    assert_keeps(workers(3), HARMLESS[name])


@pytest.mark.parametrize("name", ["", "found.by.its.name"])
def test_a_change_of_a_loggers_level_reaches_the_next_batch(name, caplog):
    def run(change):
        caplog.clear()
        dataset = Reading(lambda _, index: logging.getLogger(name).info("%d", index) or index)
        caplog.set_level(logging.INFO)
        for number, _ in enumerate(change(DataLoader(dataset, 1))):
            caplog.set_level([logging.INFO, logging.WARNING][number // 12 % 2])
        return caplog.messages

    with forced(workers(2)) as outcome:
        assert run(wrap) == run(lambda loader: loader)
    assert outcome.guessed > SIZE / 2


def test_a_logger_that_was_made_by_hand_keeps_its_records(tmp_path):
    def run(change):
        logger = logging.Logger("by hand")
        logger.addHandler(handler := logging.FileHandler(tmp_path / "log", "w"))
        with contextlib.closing(handler):
            list(change(DataLoader(Reading(lambda _, index: logger.warning("%d", index) or index), 1)))
        return (tmp_path / "log").read_text()

    with forced(workers(2)):
        assert run(wrap) == run(lambda loader: loader)


SAMPLERS = {
    "shuffled": lambda: {"shuffle": True},
    "with a generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(1, SIZE), SIZE)},
    "with replacement": lambda: {"sampler": data.RandomSampler(range(SIZE), True, generator=torch.Generator())},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(SIZE), 1, 0)},
    "a list": lambda: {"sampler": list(range(SIZE))[::-1]},
    "its own": lambda: {"sampler": np.arange(SIZE)[::-1]},
}


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("own_workers", [0, 1])
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_that_nothing_disturbs_is_foreseen(name, own_workers, batch_size):
    def run(change):
        torch.manual_seed(0)
        loader = change(DataLoader(Reading(), batch_size, num_workers=own_workers, **SAMPLERS[name]()))
        return [(batch, torch.rand(1)) for _ in range(2) for batch in loader]

    with forced(workers(2)) as outcome:
        assert_same(seen := run(wrap), run(lambda loader: loader))
    assert outcome.guessed >= len(seen) - 6


def test_a_handle_that_the_loop_closes_after_each_epoch_is_there_to_close(tmp_path):
    def read(self, index):
        self.file = self.file or h5py.File(tmp_path / "rows")
        return self.file["rows"][index]

    write_rows("hdf5", tmp_path / "rows")
    time.sleep(TICK_SECONDS)
    loader = wrap(DataLoader(Reading(read, file=None), None))
    with forced(workers(2)) as outcome:
        for _ in range(4):
            assert list(loader) == list(range(SIZE))
            loader.dataset.file.close()
            loader.dataset.file = None
    assert outcome.guessed > 3 * SIZE


def test_an_attribute_whose_name_is_like_a_draws_keeps_the_queue():
    assert_keeps(QUEUE, lambda: Reading(lambda self, index: self.strand[index], strand=np.ones(SIZE)))


def test_a_memo_that_workers_fill_is_left_in_the_dataset():
    dataset = Reading(memo_in_a_dict, memo={})
    with forced(workers(2)):
        list(wrap(DataLoader(dataset, 2)))
    assert_same(dataset.memo, {index: np.full(3, index) for index in range(SIZE)})


def write_rows(kind, path):
    if kind == "hdf5":
        with h5py.File(path, "w") as file:
            file["rows"] = np.arange(SIZE)
    elif kind == "sqlite":
        with sqlite3.connect(path) as database:
            database.execute("create table rows (i)")
            database.executemany("insert into rows values (?)", [[index] for index in range(SIZE)])
        database.close()
    elif kind == "lmdb":
        with lmdb.open(path) as database, database.begin(write=True) as rows:
            [rows.put(b"%d" % index, bytes([index])) for index in range(SIZE)]
    else:
        np.arange(SIZE, dtype=np.uint8).tofile(path)


HANDLES = {
    "hdf5": (h5py.File, lambda file, index: file["rows"][index]),
    "sqlite": (sqlite3.connect, lambda database, i: database.execute("select i from rows where i=?", [i]).fetchone()),
    "lmdb": (functools.partial(lmdb.open, readonly=True, lock=False), lambda rows, i: rows.begin().get(b"%d" % i)),
    "file": (functools.partial(open, mode="rb"), lambda file, index: (file.seek(index), file.read(1))),
    "map": (functools.partial(np.memmap, mode="r"), lambda rows, index: int(rows[index])),
}


@pytest.mark.parametrize("kind", HANDLES)
def test_a_handle_that_is_opened_on_first_use_keeps_its_workers(tmp_path, kind):
    def read(self, index):
        if self.handle is None:
            self.handle = opener(self.path)
        return reader(self.handle, index)

    def make():
        write_rows(kind, path := str(tmp_path / str(len(os.listdir(tmp_path)))))
        time.sleep(TICK_SECONDS)
        return Reading(read, path=path, handle=None)

    opener, reader = HANDLES[kind]
    assert_keeps(workers(2), make)


def test_a_handle_that_each_process_opens_again_keeps_its_workers(tmp_path):
    def read(self, index):
        if self.opener != os.getpid():
            self.file, self.opener = open(tmp_path / "rows", "rb"), os.getpid()  # noqa: SIM115
        return os.pread(self.file.fileno(), 1, index)

    write_rows("file", tmp_path / "rows")
    with open(tmp_path / "rows", "rb") as file:
        assert_keeps(workers(2), lambda: Reading(read, file=file, opener=os.getpid()))


@pytest.mark.skipif(not seccomp.is_available(), reason="needs seccomp")
def test_a_program_that_only_reads_keeps_its_workers_and_one_that_writes_runs_once(tmp_path):
    assert_keeps(workers(2), lambda: Reading(lambda _, index: subprocess.check_output(["echo", str(index)])), epochs=1)
    command = f"echo $0 >> {tmp_path / 'log'}; true"
    with forced(workers(2)):
        list(wrap(DataLoader(Reading(lambda _, i: i > 20 and subprocess.call(["sh", "-c", command, str(i)])), None)))
    assert (tmp_path / "log").read_text().split() == list(map(str, range(21, SIZE)))


def test_web_storage_keeps_its_workers_and_what_is_posted_is_posted_once():
    class Storage(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.path.encode())

        def do_POST(self):
            posted.append(int(self.rfile.read(2)))
            self.do_GET()

        def log_message(self, *_):
            pass

    def ask(index, data=None):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address}/{index}", data) as answer:
            return answer.read()

    posted = []
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Storage) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert_keeps(workers(2), lambda: Reading(lambda _, index: ask(index)), epochs=1)
        with forced(workers(2)):
            list(wrap(DataLoader(Reading(lambda _, index: index > 20 and ask(index, b"%d" % index)), None)))
        server.shutdown()
    assert posted == list(range(21, SIZE))


def test_views_of_one_tensor_still_share_their_memory():
    def shifted(samples):
        tokens = torch.tensor(samples).repeat(3)
        return tokens[:-1], tokens[1:]

    with forced(workers(2)) as outcome:
        for inputs, labels in wrap(DataLoader(Reading(), 2, collate_fn=shifted)):
            labels[0] = -100
            assert inputs[1] == -100
    assert outcome.guessed


@pytest.mark.usefixtures("forked")
def test_no_library_is_patched_in_a_job_that_caches_nothing(autotune_cli):
    code = """import numpy, os, time, torch; from PIL import Image
def functions(): return [(one, getattr(one, "__code__", None)) for one in (Image.open, numpy.load, torch.load, os.stat)]
before = functions()
loader = torch.utils.data.DataLoader(range(30), collate_fn=lambda samples: time.sleep(0.02))
[*loader, *loader]; print(before == functions())"""
    assert autotune_cli("run", "--", sys.executable, "-c", code).stdout == "True\n"


@pytest.mark.parametrize("own_workers", [0, 1])
@pytest.mark.parametrize("uses_it", [False, True])
def test_a_model_that_loading_holds_matters_only_if_it_is_used(uses_it, own_workers):
    def read(self, index):
        return float(self.model.bias.detach()) if uses_it and index > 9 else self.model.weight.shape[0]

    def run(change):
        model, seen = torch.nn.Linear(1, 1), []
        model.bias.data.zero_()
        for batch in change(DataLoader(Reading(read, model=model), None, num_workers=own_workers)):
            seen.append(batch)
            model.bias.data += 1
        return seen

    with forced(workers(2)) as outcome:
        assert run(wrap) == run(lambda loader: loader)
    assert (outcome.guessed > 30) != uses_it


def test_a_new_token_reaches_the_very_next_batch_however_large_the_vocabulary():
    tokenizer = Tokenizer(WordLevel({str(at): at for at in range(50_000)}, "0"))
    seen = []
    with forced(workers(2)):
        for batch in wrap(DataLoader(Reading(lambda *_: tokenizer.token_to_id("new") or 0), None)):
            seen.append(batch)
            tokenizer.add_tokens(["new"] * (len(seen) == 20))
    assert seen == [0] * 20 + [50_000] * 20


def test_errors_that_the_plain_run_has_too_are_not_blamed_on_workers():
    batches = iter(wrap(DataLoader(Reading(lambda _, index: {}[index] if index > 9 and index % 2 else index), None)))
    with forced(workers(2)) as outcome:
        for _ in range(SIZE):
            with contextlib.suppress(KeyError):
                next(batches)
    assert outcome.findings == []


def test_a_standard_output_that_can_only_write_and_flush_gets_workers_and_their_prints(monkeypatch):
    written = []
    monkeypatch.setattr("sys.stdout", types.SimpleNamespace(write=written.append, flush=lambda: None))
    with forced(workers(2)) as outcome:
        list(wrap(DataLoader(Reading(lambda _, index: print(index, end="") or index), None)))
    assert ("".join(written), outcome.guessed > 30) == ("".join(map(str, range(40))), True)
