"""Each loader here spends nearly all its time in one line."""

import gc
import inspect
import json
import os
import random
import sys
import time
import traceback
import types

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, default_collate

from autotune.loading.state import LoaderState
from autotune.patches import surround, surround_in_place
from autotune.profiler.authors import Author, author_of
from autotune.profiler.blame import blame
from autotune.profiler.costly_lines import CostlyLine, Place
from autotune.profiler.line_profile import LineProfile, Stage
from autotune.profiler.stack_samples import Look, Samples
from autotune.tuning.settings import Settings
from tests.datasets import Numbers, next_draws, seed_everything
from tests.loading.feeding import epoch

SHUFFLED = random.Random(0).sample(range(100_000), 100_000)
PHOTO = Image.new("RGB", (1200, 1200))


class Reading(Numbers):
    def __init__(self, read):
        self.read, self.length = read, 5

    def __getitem__(self, index):
        self.read()
        return torch.zeros(1)  # it gives up the GIL, which must not draw the blame


def python_code():
    sum(number * number for number in range(300_000))  # costly


def native_code_that_keeps_the_gil():
    sorted(SHUFFLED)  # costly


def native_code_that_gives_it_up():
    np.array(SHUFFLED[:10]).repeat(100_000).argsort(kind="heapsort")  # costly


def storage():
    time.sleep(0.02)  # costly


def library_call():
    PHOTO.resize((900, 900), Image.Resampling.LANCZOS)  # costly


def collate(samples):
    sorted(SHUFFLED)  # costly
    return default_collate(samples)


def slow_for_each_index():
    for index in range(5):
        sorted(SHUFFLED)  # costly
        yield index


def slow_for_the_first_index():
    sorted(SHUFFLED * 3)  # costly
    yield from range(10)


def slow_to_start():
    sorted(SHUFFLED * 3)  # costly
    return iter(range(10))


def costliest(loader, settings=None):
    """After enough looks that a busy machine cannot tip the order."""
    state = LoaderState(lines=LineProfile(share_of_job=1000))
    for _ in range(6):  # one look that got no core in time can stand for all of an epoch
        list(epoch(loader, settings, state))
    while sum(tally.seen_seconds for stage in state.lines._stages for _, tally in stage.tallies(1)) < 0.1:
        list(epoch(loader, settings, state))
    return state.lines.costliest()[0]


def line_of(function):
    lines, first = inspect.getsourcelines(function)
    return f"test_costly_lines.py:{first + next(at for at, line in enumerate(lines) if '# costly' in line)}"


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("read", [python_code, native_code_that_keeps_the_gil, native_code_that_gives_it_up, storage])
def test_a_datasets_costly_line_is_named_first_and_waiting_is_told_from_computing(read, workers):
    line = costliest(DataLoader(Reading(read), num_workers=workers))
    assert (line.place.what, os.path.basename(line.place.where)) == (read.__name__, line_of(read))
    assert line.waiting is None if sys.platform != "linux" else (line.waiting > 0.5) == (read is storage)


@pytest.mark.parametrize("changes", [{"collation_queue_size": 2}, {"num_workers": 2, "worker_kind": "thread"}], ids=str)
def test_so_is_one_that_runs_in_threads_and_the_interpreter_is_left_as_it_was(changes):
    before = sys.getswitchinterval()
    line = costliest(DataLoader(Reading(storage)), Settings(stock=False).updated(**changes))
    assert line.place.where.endswith(line_of(storage))
    assert sys.getswitchinterval() == before


def test_a_librarys_function_is_named_with_the_line_that_calls_it():
    what, where = costliest(DataLoader(Reading(library_call), num_workers=1)).place
    assert (what, os.path.basename(where)) == ("resize", line_of(library_call))


@pytest.mark.parametrize("version", ["transforms", "transforms.v2"])
def test_a_costly_transform_is_named_with_or_without_a_line_of_the_users(version, tmp_path):
    transforms, datasets = (pytest.importorskip(f"torchvision.{name}") for name in (version, "datasets"))
    steps = [transforms.Resize(1500), transforms.CenterCrop(8), transforms.PILToTensor()]
    (tmp_path / "cats").mkdir()
    for number in range(8):
        Image.new("RGB", (32, 32)).save(tmp_path / "cats" / f"{number}.bmp")
    folder = datasets.ImageFolder(tmp_path, transforms.Compose(steps))
    folder[0]  # its first imports
    assert costliest(DataLoader(folder, num_workers=1)).place == ("Resize", "torchvision")
    what, where = costliest(DataLoader(Reading(lambda: folder[0]))).place
    assert (what, "test_costly_lines.py:" in where) == ("Resize", True)


def test_a_costly_collate_function_is_named_first():
    assert costliest(DataLoader(Numbers(5), num_workers=1, collate_fn=collate)).place.where.endswith(line_of(collate))


@pytest.mark.parametrize("indices", [slow_for_each_index, slow_for_the_first_index, slow_to_start])
def test_a_costly_sampler_is_named_first(indices):
    sampler = type("Sampler", (), {"__iter__": lambda _: indices()})()
    assert costliest(DataLoader(Numbers(), None, sampler=sampler, num_workers=1)).place.where.endswith(line_of(indices))


def test_without_a_line_of_the_users_the_librarys_own_is_named():
    place = costliest(DataLoader([tuple(SHUFFLED)] * 5, None, collate_fn=json.dumps)).place
    assert place.where.startswith("json/encoder.py:")


def stack_from(outermost):
    stack = list(traceback.walk_stack(sys._getframe(1)))[::-1]
    return stack[next(at for at, (frame, _) in enumerate(stack) if frame.f_code is outermost.__code__) :]


def through_a_patch(patch, file):
    """The stack from a line of the user's, through a patch of ours, to the function in `file` that it surrounds."""
    library = types.ModuleType("reader")
    exec(compile("def load(stack_from, root): return stack_from(root)", file, "exec"), vars(library))
    patch(library, "load", types.FunctionType.__call__)  # a wrapper that adds no frame of its own
    return library.load(stack_from, through_a_patch)  # costly


@pytest.mark.parametrize("patch", [surround, surround_in_place])
def test_a_patch_of_ours_between_the_user_and_a_library_is_never_blamed(patch):
    stack = through_a_patch(patch, "/venv/site-packages/reader.py")
    assert (blame(stack).what, os.path.basename(blame(stack).where)) == ("load", line_of(through_a_patch))
    assert blame(stack[1:]) == ("load", "reader.py:1")
    assert blame(stack[1:-1]) is None


def test_nor_is_the_standard_library_for_what_we_ask_of_it():
    assert blame(through_a_patch(surround, json.__file__)[1:]) is None


def test_code_is_told_apart_by_its_file():
    functions = storage, default_collate, json.dumps, os.path.abspath, blame
    authors = [Author.USER, Author.PACKAGE, Author.PYTHON, Author.PYTHON, Author.AUTOTUNE]
    assert [author_of(function.__code__.co_filename) for function in functions] == authors
    assert author_of("/home/me/autotune/random.py") is Author.USER


def test_looking_draws_no_random_number_and_lets_errors_through():
    seed_everything()
    expected = next_draws()
    seed_everything()
    with pytest.raises(KeyError):
        Samples().of(lambda: {}[time.sleep(0.02)])
    assert next_draws() == expected


def sampled(what, seconds):
    return Samples([Look(Place(what, ""), seconds / 10, False)] * 10, busy_seconds=seconds)


def test_a_batch_counts_for_those_that_were_not_sampled_and_workers_share_their_time():
    lines = LineProfile()
    lines.loading.count(1, sampled("import", 1), side_by_side=4)
    for number in range(1, 151):
        lines.loading.count(0.1, None if number % 50 else sampled("decode", 0.1), side_by_side=4)
    lines.first_ticket.count(6, sampled("shuffle", 6))
    shares = [(line.place.what, round(line.share, 3)) for line in lines.costliest()]
    assert shares == [("shuffle", 0.6), ("decode", 0.375)]


def test_sampling_keeps_to_its_share_of_the_job_and_leaves_quick_calls_alone(monkeypatch):
    def spent(call_seconds):
        stage, total = Stage(0.002), 0
        for number in range(6000):
            monkeypatch.setattr(time, "perf_counter", lambda number=number: number * 0.01)
            samples = Samples(sampled("", 1).looks, cpu_seconds=0.001) if stage.wants_samples() else None
            stage.count(call_seconds, samples)
            total += samples.cpu_seconds if samples else 0
        return total / 60

    assert 0 == spent(0.0001) < spent(0.01) < 0.002


def test_the_time_of_rare_calls_that_were_not_sampled_is_blamed_on_no_line():
    stage = Stage(0.002)
    for number in range(64):
        is_costly = number % 16 == 3
        stage.count(0.5 if is_costly else 0.002, None if is_costly else sampled("format", 0.002))
    assert sum(tally.seconds for _, tally in stage.tallies(1)) == pytest.approx(0.06, abs=0.01)


def test_a_line_says_what_is_known_of_it():
    words = [str(CostlyLine(Place("resize", "data.py:41"), 0.61, waiting)) for waiting in (None, 0.05, 0.4, 1)]
    endings = ["", " (computing)", " (60% computing, 40% waiting)", " (waiting)"]
    assert words == [f"61% resize, data.py:41{ending}" for ending in endings]


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="later Pythons collect only between bytecodes")
def test_no_collection_runs_while_another_threads_frames_are_read():
    """One would let that thread return from a frame that is half read, which crashes Python."""
    inside, usual = [], gc.get_threshold()

    def note(phase, _):
        callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())}
        inside.extend(callers & {"_beneath_the_call", "blame"})

    def until_looked_at(samples):
        while len(samples.looks) < 3:
            time.sleep(0.001)

    samples = Samples()
    gc.callbacks.append(note)
    gc.set_threshold(1)
    try:
        samples.of(until_looked_at, samples)
    finally:
        gc.set_threshold(*usual)
        gc.callbacks.remove(note)
    assert inside == []
