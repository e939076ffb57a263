"""Loaders that must stay as they are, wholly or in part, and the line that says why."""

import functools
import itertools
import json
import multiprocessing
import os
import random
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, get_worker_info

from autotune import Profile, seccomp, wrap
from autotune.guess import guessers
from autotune.guess.sandbox.monitor import Monitor
from autotune.job.live import footprint, job
from autotune.job.live.obstacles import why_it_waits
from autotune.tuning.settings import Settings
from autotune.units import GB, MB
from tests.guess.forcing import QUEUE, forced, workers
from tests.guess.reading import Reading
from tests.live.fixtures import clock  # noqa: F401

EVERY = list(range(40))


def tuners():
    return list(job.current()._tuners.values())


@pytest.mark.parametrize("settings", [workers(2), QUEUE])
def test_a_collective_in_loading_runs_once_for_each_batch_in_the_trainer(tmp_path, settings):
    def agree(samples):
        dist.all_reduce(longest := torch.tensor(samples))
        return int(longest)

    dist.init_process_group("gloo", f"file://{tmp_path / 'meet'}", rank=0, world_size=1)
    try:
        with forced(settings) as outcome:
            assert list(wrap(DataLoader(Reading(), collate_fn=agree))) == EVERY
        assert dist.group.WORLD._get_sequence_number_for_group() == 40
    finally:
        dist.destroy_process_group()
    assert (outcome.guessed, tuners()[0].starts.count, why_it_waits(tuners()[0]).kind) == (
        0,
        0,
        "loading_is_collective",
    )


def test_items_from_a_producers_queue_are_all_delivered():
    items = multiprocessing.Queue()
    [items.put(index) for index in EVERY]
    with forced(workers(2)):
        assert list(wrap(DataLoader(Reading(lambda self, _: self.items.get(timeout=30), items=items), None))) == EVERY


@pytest.mark.parametrize("has_seccomp", [True, False])
def test_a_cache_on_disk_is_written_by_the_trainer_and_read_by_workers_from_the_second_epoch(
    tmp_path, monkeypatch, has_seccomp
):
    def read(_, index):
        if not (path := tmp_path / str(index)).exists():
            path.write_text(str(os.getpid()))
        return int(path.read_text())

    monkeypatch.setattr(guessers, "_can_monitor", lambda: has_seccomp and seccomp.is_available())
    loader = wrap(DataLoader(Reading(read), None))
    with forced(workers(2)) as outcome:
        assert {pid for _ in range(2) for pid in loader} == {os.getpid()}
    assert outcome.guessed > 30


@pytest.mark.parametrize("effect", ["file", "print", "shared value"])
def test_a_worker_init_fn_with_an_effect_runs_only_in_the_users_own_workers(tmp_path, capfd, effect):
    def start(worker):
        if effect == "file":
            with open(tmp_path / "log", "a") as log:
                log.write("started\n")
        elif effect == "print":
            os.write(1, b"started\n")
        else:
            starts[worker] += 1

    starts = multiprocessing.RawArray("i", 2)
    (tmp_path / "log").touch()
    with forced(workers(4)) as outcome:
        assert list(wrap(DataLoader(Reading(), None, num_workers=2, worker_init_fn=start))) == EVERY
    assert ((tmp_path / "log").read_text() + capfd.readouterr().out).count("started") + sum(starts) == 2
    assert effect == "shared value" or outcome.kinds == ["init_has_effect"]


def test_added_workers_stand_in_for_the_one_whose_batch_it_is():
    def deal(worker):
        get_worker_info().dataset.share = 100 * worker

    dataset = Reading(lambda self, index: self.share + index)
    with forced(workers(6)) as outcome:
        seen = list(wrap(DataLoader(dataset, None, num_workers=3, worker_init_fn=deal)))
    assert (seen, outcome.guessed > 20) == ([100 * (index % 3) + index for index in EVERY], True)


def test_a_pool_that_a_library_keeps_for_each_thread_does_not_hang_a_worker():
    def read(_, index):
        pools = library["pools"]
        if threading.get_ident() not in pools:
            pools[threading.get_ident()] = ThreadPoolExecutor(1)
        return pools[threading.get_ident()].submit(int, index).result()

    library = {"pools": {}}
    with forced(workers(2)) as outcome:
        assert list(wrap(DataLoader(Reading(read), None))) == EVERY
    assert (outcome.findings, outcome.guessed > 30) == ([], True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.usefixtures("clock")
def test_a_fork_that_deadlocks_is_not_tried_again_in_this_run_or_the_next(new_job, tmp_path, monkeypatch):
    def run():
        with ThreadPoolExecutor(1) as pool:
            loader = wrap(DataLoader(Reading(lambda self, i: self.pool.submit(int, i).result(), pool=pool), None))
            assert [*loader, *loader] == 2 * EVERY
        tuners()[0].save()
        return tuners()[0].starts.count, why_it_waits(tuners()[0]).kind

    monkeypatch.setattr("autotune.guess.guessers._LEAST_PATIENCE_SECONDS", 600)
    runs = []
    for _ in range(2):
        new_job()
        runs.append(run())
    assert runs == [(2, "fork_deadlocks"), (0, "fork_deadlocks")]
    assert json.loads(next((tmp_path / "state" / "runs").iterdir()).read_text())["format"] == 1


@pytest.mark.usefixtures("clock")
def test_all_loaders_of_a_job_share_one_limit_on_workers(monkeypatch):
    monkeypatch.setattr(footprint, "MOST_WORKERS_ON_FEW_CORES", 7)
    others = len(multiprocessing.active_children())
    tasks = [iter(wrap(DataLoader(type(f"Task{at}", (Reading,), {})(), None))) for at in range(6)]
    counts = [len(multiprocessing.active_children()) for _ in EVERY for task in tasks if next(task) >= 0]
    assert 3 < max(counts) - others <= 7


def test_a_workers_price_is_measured_with_the_cache_that_it_fills():
    def fill(_, index):

        vars(functools).setdefault("kept", []).append(b"x" * (index > 2) * 2 * MB)
        return index

    batches = iter(wrap(DataLoader(Reading(fill), None)))
    with forced(workers(1)):
        [next(batches) for _ in range(38)]
        tuners()[0].controller.impose(workers(1))
        del vars(sys.modules["functools"])["kept"]
        assert tuners()[0].room().worker_bytes > 60 * MB


def test_no_worker_is_forked_where_the_trainer_could_not_rewrite_its_memory(monkeypatch):
    monkeypatch.setattr(footprint, "available_ram_bytes", lambda: 20 * GB)
    monkeypatch.setattr(footprint, "proc_sizes", lambda _: {"RssAnon": trainers_bytes})
    fits = []
    for trainers_bytes in (2 * GB, 30 * GB):  # noqa: B007
        fits.append(footprint.Footprint(None).room(0, forks=True).fits(workers(2), Settings()))
    assert fits == [True, False]


def test_a_dataset_that_grows_keeps_its_tuner():
    dataset = Reading(length=4)
    for _ in range(12):
        dataset.length += 1
        list(wrap(DataLoader(dataset)))
    assert [one.length for one in tuners()] == [16]


def test_a_dataset_that_is_made_anew_at_ever_new_lengths_never_ends_the_tuning():
    for length in range(1, 30):
        list(wrap(DataLoader(Reading(length=length))))
    assert (len(tuners()), sum(one.stopwatch.batches for one in tuners())) == (8, sum(range(30)))


def test_an_effect_in_every_batch_still_overlaps_with_the_step():
    def count(self, index):
        self.calls += 1
        return self.calls

    dataset = Reading(count, 400, calls=0)
    with forced(workers(2)) as outcome:
        for step, batch in enumerate(wrap(DataLoader(dataset, None)), 1):
            assert batch == dataset.calls == step
    assert outcome.guessed > 150


@pytest.mark.parametrize(
    "statement", ["self.total += index > 20", "self.counts[0] += index > 20", "self.seen.extend(range(index - 20))"]
)
def test_a_write_that_changes_nothing_at_first_keeps_loading_out_of_a_thread(statement):
    exec(f"def read(self, index): {statement}; return index", scope := {})
    with forced(QUEUE) as outcome:
        assert list(wrap(DataLoader(Reading(scope["read"], total=0, counts=[0], seen=[]), None))) == EVERY
    assert outcome.guessed == 0


class ReadsLabels(Dataset):
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return float(self.read(index))


@pytest.mark.parametrize("way", ["its own map", "an open file", "the path"])
def test_labels_that_the_loop_writes_through_a_memory_map_are_never_stale(tmp_path, way):
    path = tmp_path / "labels"
    written = np.memmap(path, np.uint8, "w+", shape=60)
    written[:] = 0  # later writes leave the file's stamp alone
    time.sleep(0.03)
    with open(path, "rb", buffering=0) as file:
        if way == "its own map":
            read = np.memmap(path, np.uint8, "r").__getitem__
        elif way == "an open file":
            read = partial(lambda file, index: os.pread(file.fileno(), 1, index)[0], file)
        else:
            read = partial(lambda path, index: path.read_bytes()[index], path)
        with forced(workers(2)):
            seen = []
            for number, label in enumerate(wrap(DataLoader(ReadsLabels(read), None))):
                seen.append(label)
                written[:] = (number + 1) // 20
    assert seen == [number // 20 for number in range(60)]


@pytest.mark.filterwarnings("ignore:autotune")
@pytest.mark.parametrize(
    "broken", ["guess.draws.TrainerDraws.begin", "guess.draws.TrainerDraws.move_on", "loading.indices._copied"]
)
def test_an_error_in_our_seeding_or_our_copy_of_the_sampler_loads_every_batch_once(monkeypatch, broken):
    loaded = []
    dataset = ReadsLabels(lambda index: loaded.append(index) or index + 0 * random.random())
    monkeypatch.setattr(f"autotune.{broken}", None)
    assert list(wrap(DataLoader(dataset, None), Profile(loader={"num_workers": 2}))) == loaded == list(range(60))


class Tally:
    count = 0


def numbering(way):
    """Return a function that numbers words as they come, and one that gives the next number."""
    counter, tallies = itertools.count(1), {Tally()}
    if way == "a member of a set":

        def number(word):
            for tally in tallies:
                tally.count += word % 9 == 0
            return word

        return number, lambda: [tally.count for tally in tallies]
    vocabulary = defaultdict(counter.__next__ if way == "a counter's method" else lambda: next(counter))
    return lambda word: vocabulary[word // 9], lambda: vocabulary["new"]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("way", ["a counter's method", "a closure", "a member of a set"])
def test_state_that_only_a_container_holds_is_left_as_the_plain_run_leaves_it(way, count):
    def run(change):
        number, last = numbering(way)
        return list(change(DataLoader(ReadsLabels(number), None))), last()

    with forced(workers(count)):
        assert run(wrap) == run(lambda loader: loader)


@pytest.mark.parametrize("length", [40, 20_000])
@pytest.mark.parametrize("base", [list, dict])
def test_a_dataset_that_is_a_list_or_a_dict_is_not_indexed_by_the_checks(tmp_path, base, length):
    class Logged(base):
        def __getitem__(self, index):
            with (tmp_path / "log").open("a") as log:
                log.write(f"{index} ")
            return index

    entries = {list: list(range(length)), dict: {key: [key] for key in range(length)}}[base]
    dataset = Logged(entries)
    dataset.records = [[key] for key in range(20_000)]
    assert list(wrap(DataLoader(dataset, None, sampler=range(40)))) == EVERY
    assert (tmp_path / "log").read_text().split() == list(map(str, EVERY))


def test_a_monitor_whose_trainer_has_ended_before_it_starts_ends_too(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        started = Monitor()
    assert started._process.wait(30) == 0


def test_many_open_iterators_of_one_line_share_the_jobs_limit_on_workers(monkeypatch):
    monkeypatch.setattr("autotune.guess.guessers.MOST_WORKERS_ON_FEW_CORES", 5)
    monkeypatch.setattr("autotune.guess.guessers.usable_cores", lambda: 1)
    earlier, dataset, most = len(multiprocessing.active_children()), Reading(), 0
    with forced(workers(2)) as outcome:
        iterators = [iter(wrap(DataLoader(dataset, None))) for _ in range(6)]
        for index in range(5):
            for one in iterators:
                assert next(one) == index
                most = max(most, len(multiprocessing.active_children()) - earlier)
    assert (most, outcome.kinds[0]) == (4, "no_room_for_workers")


def test_a_dataset_that_several_workers_cannot_load_costs_few_starts_to_find_out_and_to_confirm():
    def count(self, _):
        self.counts[0] += 1
        return self.counts[0]

    loader = wrap(DataLoader(Reading(count, length=150, counts=[0]), None))
    with forced(workers(8)) as outcome:
        assert list(loader) == list(range(1, 151))
        at_first = tuners()[0].starts.count
        assert list(loader) == list(range(151, 301))
    assert outcome.kinds == ["loading_keeps_state"] * 2
    # A rehearsal, all eight, two cautious starts, and one worker. Later seven join it, and one start confirms.
    assert (at_first, tuners()[0].starts.count - at_first) == (1 + 8 + 2 + 2 + 1, 7 + 8 + 1)


def test_a_sampler_that_writes_a_file_is_named_as_the_cause(tmp_path):
    class Logging:
        def __iter__(self):
            for index in range(40):
                with (tmp_path / "log").open("a") as log:
                    log.write("x")
                yield index

    with forced(workers(2)) as outcome:
        assert list(wrap(DataLoader(Reading(), None, sampler=Logging()))) == EVERY
    assert (outcome.kinds, (tmp_path / "log").read_text()) == (["sampler_has_effect"], 40 * "x")


def test_a_buffer_that_batches_share_is_named_as_the_script_has_it():
    class Stacking:
        def __init__(self):
            self.buffer = torch.zeros(2, 1)

        def __call__(self, samples):
            return torch.stack([torch.ones(1) * one for one in samples], out=self.buffer)

    with forced(workers(2)) as outcome:
        list(wrap(DataLoader(Reading(), 2, collate_fn=Stacking())))
    assert "hold collate_fn.buffer itself" in str(outcome.findings[0])
