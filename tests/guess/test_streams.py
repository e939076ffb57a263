"""A stream is read when the plain run would read it, while workers guess what its costly functions return."""

import contextlib
import fcntl
import functools
import gc
import http.server
import inspect
import io
import json
import os
import queue
import random
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count, islice

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import webdataset as wds
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from autotune import wrap
from autotune.job.live import job
from autotune.job.live.advice import advice
from autotune.job.live.obstacles import why_it_waits
from tests.datasets import Sharded
from tests.guess.forcing import forced, workers
from tests.guess.streams import CLOCK, Stream, compared, epochs, loader_of, square, work

pytestmark = pytest.mark.usefixtures("simulated_clock")


def test_an_endless_stream_is_never_sharded_and_stands_where_the_loop_left_it():
    def read(stream):
        try:
            for stream.position in count():
                yield square(stream.position), get_worker_info() is None
        finally:
            stream.is_closed = True

    def loop(loader):
        positions = [(batch, loader.dataset.position) for batch in islice(loader, 20)]
        return positions, loader.dataset.is_closed

    outcome = compared(loader_of(read), loop)
    assert (outcome.guessed, outcome.findings) == (68, [])


class Squaring:
    def __call__(self, number):
        return square(number)


def squares(numbers):
    return [square(number) for number in numbers]


@pytest.mark.parametrize(
    ("stage", "collate"), [(square, None), (Squaring(), None), (int, squares)], ids=["function", "object", "collate"]
)
@pytest.mark.parametrize("batches", [2, 3, 4, 20])
def test_a_stream_is_closed_as_the_loop_leaves_it_without_help_from_the_collector(stage, collate, batches):
    def read(stream):
        try:
            yield from map(stage, count())
        finally:
            stream.closed += 1

    def loop(loader):
        gc.disable()
        try:
            return [(list(islice(loader, batches)), loader.dataset.closed) for _ in range(2)]
        finally:
            gc.enable()

    compared(lambda: DataLoader(Stream(read, closed=0), 4, collate_fn=collate), loop)


def test_a_packed_text_stream_that_counts_its_passes(tmp_path):
    (tmp_path / "text").write_text("".join(f"{'word ' * (at % 7)}{at} {'x' * 300}\n" for at in range(200)))

    class Packed(IterableDataset):
        passes = 0

        def tokenize(self, line):
            work()
            return [len(word) + self.passes for word in line.split()]

        def __iter__(self):
            self.passes, self.tokens = self.passes + 1, []
            with open(tmp_path / "text") as lines:
                for line in lines:
                    self.tokens += self.tokenize(line)
                    while len(self.tokens) >= 8:
                        yield torch.tensor(self.tokens[:8])
                        del self.tokens[:8]

    outcome = compared(lambda: DataLoader(Packed(), 4), functools.partial(epochs, times=3))
    assert outcome.guessed > 550
    assert not outcome.findings


def scaled(stream, item):
    work()
    return item * stream.scale


def test_what_the_loop_changes_applies_from_the_very_next_item():
    def read(stream):
        for item in range(240):
            yield scaled(stream, item + stream.offset)

    def loop(loader):
        for step, batch in enumerate(loader):
            loader.dataset.scale += step == 20
            loader.dataset.offset += step == 40
            yield batch

    assert compared(loader_of(read, scale=1, offset=0), lambda loader: list(loop(loader)), 1).guessed > 200


def test_what_the_stream_changes_between_two_calls_applies_too():
    def read(stream):
        for item in range(240):
            stream.scale = 1 + item // 90
            yield scaled(stream, item)

    assert compared(loader_of(read)).guessed > 200


def test_items_that_depend_on_earlier_results_get_one_worker():
    def read(_):
        item = 2
        for _ in range(200):
            yield (item := square(item) % 1009 + 1)

    outcome = compared(loader_of(read))
    assert outcome.guessed > 100
    assert outcome.kinds == ["stream_unforeseen"]


def noisy(item):
    work()
    return item, random.random(), np.random.randn(), torch.rand(1)


def test_a_stage_makes_the_plain_runs_own_draws_from_generators_that_the_stream_shares():
    def read(_):
        for _ in range(99):
            yield noisy(random.randrange(1000))

    assert compared(loader_of(read), functools.partial(epochs, times=2)).guessed > 150


def test_a_loop_that_draws_from_the_stages_generator_holds_it():
    def loop(loader):
        return [(batch, torch.rand(1)) for batch in loader]

    outcome = compared(loader_of(lambda _: (noisy(item) for item in range(120))), loop)
    assert outcome.kinds == ["stream_draws_unforeseen"]


def test_a_stage_that_writes_a_file_does_so_once_and_in_turn(tmp_path):
    def logged(item):
        with open(tmp_path / "log", "a") as log:
            log.write(f"{item}\n")
        work()
        return square(item)

    def loop(loader):
        (tmp_path / "log").write_text("")
        return [(batch, (tmp_path / "log").read_text()) for batch in loader]

    assert compared(loader_of(lambda _: (logged(item) for item in range(160))), loop, 1).kinds == ["stream_fails_ahead"]


def test_what_a_stage_counts_and_prints_happens_once_and_in_turn(capsys):
    def counted(stream, item):
        stream.seen += 1
        print("stage", item)
        return square(item)

    def read(stream):
        for item in range(80):
            print("source", item)
            yield counted(stream, item)

    def loop(loader):
        return [(batch, loader.dataset.seen, capsys.readouterr().out) for batch in loader]

    assert compared(loader_of(read, seen=0), loop, 1).guessed > 50


def test_errors_come_at_their_item_and_those_that_the_stream_catches_cost_no_restart():
    def inverse(item):
        work()
        return 1 / (item % 11)

    def read(_):
        for item in range(1, 200):
            try:
                yield inverse(item)
            except ZeroDivisionError:
                if item > 150:
                    raise

    def loop(loader):
        seen = []
        with pytest.raises(ZeroDivisionError):
            seen.extend(loader)
        return seen

    outcome = compared(loader_of(read), loop)
    assert outcome.guessed > 120
    assert not outcome.findings


@dataclass
class Row:
    number: int


def test_a_stage_that_edits_its_argument_edits_the_streams_own():
    def tokenized(row, *, scale=2):
        work()
        row["ids"] = [row.pop("row").number * scale]
        row["tags"].append("done")
        return row

    def read(_):
        for item in range(80):
            row = {"row": Row(item), "tags": (tags := ["new"]), "array": (array := np.ones(2))}
            result = tokenized(row)
            yield row["ids"], len(tags), result is row, result["array"] is array, str(inspect.signature(tokenized))

    assert compared(loader_of(read), count=1).guessed > 60


@pytest.mark.parametrize("edit", [lambda array: array.fill(2), lambda array: array[:1]])
def test_a_stage_that_writes_into_an_array_or_returns_a_view_is_held(edit):
    def stage(array):
        work()
        return edit(array)

    def read(_):
        for item in range(120):
            view = stage(array := np.full(2, item))
            array += 1
            yield array, str(view)

    outcome = compared(loader_of(read))
    assert (outcome.guessed, outcome.kinds) == (0, ["stage_result_cannot_travel"])


def test_a_stage_that_returns_an_open_image_is_held(tmp_path):
    Image.new("L", (2, 2)).save(tmp_path / "clip.gif", save_all=True, append_images=[Image.new("L", (2, 2), 9)])

    def opened(_item):
        work()
        return Image.open(tmp_path / "clip.gif")

    outcome = compared(loader_of(lambda _: (opened(item).n_frames for item in range(120))))
    assert outcome.kinds == ["stage_result_cannot_travel"]


@pytest.mark.parametrize(
    "shaped",
    [
        lambda ones: ones,
        lambda ones: ones.numpy(),
        lambda ones: ones.permute(2, 0, 1),
        lambda ones: ones[None].contiguous(memory_format=torch.channels_last),
        lambda ones: ones.to(torch.float64 if ones[0, 0, 0] % 2 else torch.int32),
    ],
)
def test_large_samples_are_stacked_as_torch_would(shaped):
    def loop(loader):
        return [(batch["x"], batch["x"].stride()) for batch in loader]

    def read(_):
        return ({"x": shaped(torch.full((2, 128, 128), float(square(item))))} for item in range(24))

    assert compared(loader_of(read), loop, 1).guessed


def test_a_costly_collate_function_is_a_stage():
    def collate(items):
        work()
        return torch.tensor(items)

    assert compared(lambda: DataLoader(Stream(lambda _: iter(range(80))), 4, collate_fn=collate)).guessed > 10


@pytest.mark.parametrize(
    "ours",
    [
        *("stream.calls.checksum", "stream.calls.Call.remember", "stream.discovery.Discovery.best"),
        *("stream.guessing._Calls.advance", "stream.guessers.StageGuessers.pop", "stream.guessing.StageFeed._count"),
        *("own.InTrainer.load", "own.InTrainer.finish", "stream.diversion._trampoline"),
    ],
)
def test_an_error_of_ours_never_reaches_the_job(monkeypatch, ours):
    def counted(stream, item):
        stream.calls += 1
        return square(item)

    def fail(*_, **__):
        failures.append(ours)
        raise LookupError

    failures, stream = [], Stream(lambda stream: (counted(stream, item) for item in range(80)), calls=0)
    monkeypatch.setattr(f"autotune.guess.{ours}", fail)
    with contextlib.suppress(AssertionError), forced(workers(1)):  # which objects to such an error
        batches = list(wrap(DataLoader(stream, 4)))
    assert (torch.cat(batches).tolist(), stream.calls) == ([item * item for item in range(80)], 80)
    assert failures


def test_a_stream_that_waits_despite_its_workers_gets_its_cure(monkeypatch):
    compared(loader_of(lambda _: map(square, range(40))))
    (only,) = job.current()._tuners.values()
    monkeypatch.setattr("autotune.job.live.advice.why_it_waits", lambda _: None)
    assert "Set num_workers" in advice([only], only.stopwatch.idle_seconds)[0]


def test_a_stream_without_a_stage_is_held_with_its_cure():
    outcome = compared(lambda: DataLoader(Sharded(), 2))
    assert (outcome.guessed, outcome.kinds) == (0, ["stream_has_no_stage"])


def on_rows(_):
    def doubled(row):
        work()
        return row.to_numpy() * 2

    for _, row in pd.DataFrame({"x": range(60)}).iterrows():
        yield doubled(row)


def on_open_files(_):
    def length(file):
        work()
        return len(file.read())

    return (length(io.StringIO("x" * size)) for size in range(60))


def on_large_arrays(_):
    def first(array):
        work()
        return int(array[0])

    return (first(np.full(3_000_000, item, "u1")) for item in range(24))


def in_brief_calls(_):
    def brief(item):
        CLOCK.now += 0.0001
        return item

    return (brief(item) for item in range(60))


def in_other_threads(_):
    def waited_for(item):
        while not sys._current_frames()[reader].f_code.co_filename.endswith("threading.py"):
            time.sleep(0.001)
        return square(item)

    reader = threading.get_ident()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        for item in range(60):
            yield pool.submit(waited_for, item).result()


@pytest.mark.parametrize(
    ("read", "words"),
    [
        (on_rows, "doubled gets a new Series in each call"),
        (on_open_files, "length gets a new StringIO in each call"),
        (on_large_arrays, "first gets too much data in each call"),
        (in_brief_calls, "brief takes under 0.6 ms a call"),
        (in_other_threads, "waits for other threads"),
    ],
)
def test_a_stream_that_has_a_function_is_told_why_that_cannot_run_ahead(read, words):
    (finding,) = compared(loader_of(read)).findings
    assert words in finding.cause


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), lambda: np.errstate(all="ignore")]
)
@pytest.mark.parametrize("loops_mode", [contextlib.nullcontext, torch.no_grad])
def test_a_stage_runs_ahead_under_the_modes_that_are_set_around_it(mode, loops_mode):
    def product(item):
        work()
        return torch.eye(2) @ torch.full((2, 2), item / 7), torch.is_grad_enabled(), np.geterr()["divide"]

    def read(_):
        for item in range(60):
            with mode():
                result = product(item)
            yield *result, result[0].is_inference()

    def loop(loader):
        with loops_mode():
            return list(loader)

    outcome = compared(loader_of(read), loop, 1)
    assert outcome.guessed > 40
    assert not outcome.findings


def test_a_teacher_labels_ahead_and_its_weights_are_not_blamed():
    teacher = torch.nn.Linear(2, 2)

    @torch.no_grad()
    def label(item):
        work()
        return teacher(torch.full((2,), item / 7))

    def loop(loader):
        return list(islice(loader, 20))

    assert compared(loader_of(lambda _: map(label, count())), loop).guessed > 60
    assert [one.known.evidence.last_miss for one in job.current()._tuners.values()] == [None]


def test_a_stage_that_leaves_a_mode_changed_does_so_in_the_trainer():
    def stage(item):
        work()
        torch.set_grad_enabled(False)
        return item

    def loop(loader):
        with torch.enable_grad():
            return [(batch, torch.is_grad_enabled(), bool(torch.set_grad_enabled(True))) for batch in loader]

    compared(loader_of(lambda _: (stage(item) for item in range(80))), loop, 1)


def test_a_stream_with_workers_of_its_own_is_only_timed():
    compared(lambda: DataLoader(Sharded(), 2, num_workers=2))
    assert [why_it_waits(one).kind for one in job.current()._tuners.values()] == ["is_a_stream"]


def from_a_queue(_):
    items = queue.Queue(2)
    threading.Thread(target=lambda: [items.put(item) for item in [*range(90), None]], daemon=True).start()
    yield from iter(items.get, None)


def from_a_pipe(_):
    reading, writing = os.pipe()
    os.write(writing, bytes(range(90)))
    os.close(writing)
    with open(reading, "rb", buffering=0) as pipe:
        while item := pipe.read(1):
            yield item[0]


def from_a_named_pipe(folder):
    if not (path := folder / "fifo").exists():
        os.mkfifo(path)
    with open(path, "r+b", buffering=0) as both_ends:
        both_ends.write(bytes(range(90)))
        for _ in range(90):
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
                yield pipe.read(1)[0]


def from_a_folder(folder):
    """Its names take several reads of the folder."""
    for number in range(400):
        (folder / f"{number:0200}").touch()
    for entry in os.scandir(folder):
        yield int(entry.name)


def from_unclaimed_files(folder):
    for number in range(90):
        (folder / str(number)).touch()
    for number in range(90):
        with open(folder / str(number)) as file, contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield number
        time.sleep(0.001)  # for the copy to get ahead


def from_a_pool(_):
    with ThreadPoolExecutor(1) as pool:
        for item in range(90):
            yield pool.submit(abs, item).result()


@pytest.mark.parametrize(
    "source", [from_a_queue, from_a_pipe, from_a_named_pipe, from_a_folder, from_unclaimed_files, from_a_pool]
)
def test_a_copy_of_a_stream_takes_no_item_from_the_real_one(source, tmp_path):
    outcome = compared(loader_of(lambda _: (square(item) for item in source(tmp_path))), count=1)
    assert source not in (from_a_pool, from_unclaimed_files) or outcome.guessed > 60


@pytest.mark.parametrize("is_the_stage", [False, True])
def test_no_item_is_taken_from_a_server(is_the_stage):
    class Next(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"%d" % next(self.server.items))

        def log_message(self, *_):
            pass

    def take(url):
        if is_the_stage:
            work()
            work()
        return int(urllib.request.urlopen(url).read())

    def loop(loader):
        server.items = count()
        return list(loader), next(server.items)

    with http.server.HTTPServer(("127.0.0.1", 0), Next) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/next"
        assert compared(loader_of(lambda _: (square(take(url)) for _ in range(80))), loop, 1).guessed == 0
        server.shutdown()


def test_webdatasets_stages_run_as_one_and_keep_their_handlers(tmp_path):
    with wds.TarWriter(str(tmp_path / "0.tar")) as shard:
        for key in range(160):
            np.save(array := io.BytesIO(), np.full(3, key))
            shard.write({"__key__": f"{key:03}", "npy": array.getvalue(), "cls": key})

    def checked(label):
        work()
        if label % 9 == 4:
            raise LookupError
        return label // (label != 150)

    def make():
        samples = wds.WebDataset(str(tmp_path / "0.tar"), shardshuffle=False).shuffle(8, seed=0).decode()
        samples = samples.select(lambda one: one["cls"] % 7).to_tuple("npy", "cls")
        samples = samples.map_tuple(square, checked, handler=lambda error: type(error) is LookupError)
        return DataLoader(samples.repeat(2), 4)

    outcome = compared(make, functools.partial(epochs, times=2))
    assert outcome.guessed > 540
    assert not outcome.findings


def streamed_rows(folder):
    for part in range(2):
        (folder / f"{part}.jsonl").write_text("".join(json.dumps({"x": 60 * part + at}) + "\n" for at in range(60)))
    files = [str(folder / f"{part}.jsonl") for part in range(2)]
    rows = datasets.IterableDataset.from_generator(lambda files: rows_in(files), gen_kwargs={"files": files})
    return rows.shuffle(0, buffer_size=8).map(lambda row: {"y": square(row["x"])})


def rows_in(files):
    for file in files:
        with open(file) as lines:
            yield from map(json.loads, lines)


def test_a_hugging_face_stream_has_the_plain_runs_state_at_each_batch(tmp_path):
    def loop(loader):
        return [(batch, loader.dataset.state_dict()["epoch"]) for batch in loader], loader.dataset.state_dict()

    assert compared(lambda: DataLoader(streamed_rows(tmp_path), 4), loop).guessed > 70


class Resumable(IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 60:
            self.position += 1
            yield square(self.position)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 20), st.booleans())
def test_a_stream_that_is_stopped_at_any_batch_resumes_there(new_job, stop, saves_itself):
    def make():
        return StatefulDataLoader(
            Resumable() if saves_itself else Stream(lambda _: (square(x) for x in range(1, 61))), 3
        )

    new_job()
    with forced(workers(2)) as outcome:
        seen = list(islice(first := wrap(make()), stop))
        (second := wrap(make())).load_state_dict(first.state_dict())
        seen += second
    assert torch.cat(seen).tolist() == [item * item for item in range(1, 61)]
    assert outcome.guessed > 30
