"""What a loader that tunes itself delivers. By its clock, loading is so slow that workers are always tried."""

import copy
import ctypes
import gzip
import itertools
import json
import multiprocessing
import os
import random
import re
import signal
import socket
import sqlite3
import subprocess
import threading
import time
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from autotune import wrap
from autotune.job.live import footprint, job, tuner
from autotune.job.live.obstacles import why_it_waits
from autotune.job.live.remembered import recall
from autotune.job.live.summary import summary
from autotune.loading import pinning
from autotune.profiler.line_profile import LineProfile
from autotune.tuning.settings import Settings
from tests.datasets import Numbers, assert_same, next_draws, seed_everything
from tests.guess.forcing import forced

SIZE = 60
BLOWS = int(os.environ.get("BLOWS", 15))
pytestmark = pytest.mark.usefixtures("clock")


class Slow(Numbers):
    def __init__(self, read=lambda _, index: index, length=SIZE, **attributes):
        vars(self).update(attributes, read=read, length=length)

    def __getitem__(self, index):
        return self.read(self, index)


def train(loader, epochs=2, each_step=lambda step: None):
    seed_everything()
    seen = []
    for batch in itertools.chain.from_iterable(itertools.repeat(loader, epochs)):
        each_step(len(seen))
        seen.append((batch, next_draws()))
    return seen


def the_tuner():
    (only,) = job.current()._tuners.values()
    return only


def assert_like_plain(make, **options):
    assert_same(train(wrap(make()), **options), train(make(), **options))


def augmented(_, index):
    return index, random.random(), np.random.rand(), torch.rand(1)


@pytest.mark.parametrize("own", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_a_dataset_that_draws_nothing_gives_the_plain_run(own):
    assert_like_plain(lambda: DataLoader(Slow(), 2, shuffle=True, **own))
    assert the_tuner().starts.count > 2


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_draws_gives_the_same_run_whatever_is_tuned(workers, capsys, new_job, clock):
    tuned = train(wrap(DataLoader(Slow(augmented), 2, shuffle=True, num_workers=workers)))
    assert the_tuner().starts.count > 2
    assert capsys.readouterr().err.count("draws random numbers") == 1
    new_job(fresh=True)
    clock.load = 0
    assert_same(train(wrap(DataLoader(Slow(augmented), 2, shuffle=True, num_workers=workers))), tuned)


def seldom_odd(_, index):
    if index % 401 == 400:
        raise KeyError(index)
    return index, random.random() + float(torch.rand(1)) if index > 900 and index % 50 == 0 else 0.0


def test_brief_batches_that_go_unmeasured_keep_their_order_draws_and_errors(new_job, clock):
    def run():
        seed_everything()
        loader, seen = wrap(DataLoader(Slow(seldom_odd, 1300), None)), []
        for batches in iter(loader), iter(loader):
            for _ in loader.sampler:
                try:
                    seen.append((next(batches), random.random()))
                except KeyError as error:
                    seen.append(error.args)
            assert next(batches, None) is next(batches, None) is None
        return seen

    with_workers = run()
    assert the_tuner().starts.count
    new_job(fresh=True)
    clock.load, clock.step = 0, 0.0015
    assert run() == with_workers
    assert the_tuner().known.state.counters.batches < the_tuner().stopwatch.batches == 2 * 1297
    new_job(fresh=True)
    clock.load, clock.delivery, clock.step = 0.0012, 0.0015, 0.01  # workers are tried, and lose
    assert run() == with_workers
    assert the_tuner().starts.count
    assert the_tuner().known.state.counters.batches < the_tuner().stopwatch.batches


@pytest.mark.parametrize("step", [0.003, 0.01])
def test_a_short_wait_that_no_trial_cured_is_seldom_measured_for_the_rest_of_the_epoch(clock, step):
    clock.load, clock.delivery, clock.step = 0.0012, 0.0015, step
    earlier = set(multiprocessing.active_children())
    batches = iter(wrap(DataLoader(Slow(lambda _, index: index, 4000), None)))
    assert list(itertools.islice(batches, 3000)) == list(range(3000))
    counters = the_tuner().known.state.counters
    assert counters.worker_starts
    for worker in set(multiprocessing.active_children()) - earlier:
        worker.join(30)
    measured = counters.batches
    assert list(batches) == list(range(3000, 4000))
    assert counters.batches - measured < 500


def test_a_script_that_resets_its_seeds_repeats_its_epoch_whatever_is_tuned():
    loader = wrap(DataLoader(Slow(augmented), 2, shuffle=True))
    assert_same(train(loader, 1), train(loader, 1))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("read", [augmented, lambda _, i: random.random() if i == 50 else 0.0], ids=["all", "one"])
def test_exact_keeps_the_plain_runs_draws(new_job, workers, read):
    new_job(exact=True)
    assert_like_plain(lambda: DataLoader(Slow(read), 2, num_workers=workers))


def test_a_worker_init_fn_that_the_plain_run_never_calls_is_not_called():
    assert_like_plain(lambda: DataLoader(Slow(), 2, worker_init_fn=lambda _: os._exit(1)))
    assert the_tuner().controller.kept.processes


def count(self, index):
    self.calls += 1
    return self.calls


def count_later(self, index):
    self.calls += index >= 40
    return self.calls


@pytest.mark.parametrize("workers", [0, 1])
def test_loading_that_counts_its_calls_stays_in_one_process(workers):
    assert_like_plain(lambda: DataLoader(Slow(count, calls=0), 2, num_workers=workers))
    assert the_tuner().controller.settings.processes <= 1


@pytest.mark.parametrize("workers", [0, 1])
def test_loading_sees_the_worker_that_it_would_have(workers):
    def read(*_):
        return (info.id, info.num_workers) if (info := get_worker_info()) else (-1, 0)

    assert_like_plain(lambda: DataLoader(Slow(read), 2, num_workers=workers))
    assert the_tuner().controller.kept.processes > 1


def test_loading_that_begins_to_write_later_is_caught_at_that_batch(capsys):
    assert_like_plain(lambda: DataLoader(Slow(count_later, calls=0), 2))
    assert "back to your settings: loading reads dataset.calls" in capsys.readouterr().err


def test_a_loop_that_writes_to_its_dataset_is_followed_at_once_and_keeps_its_workers():
    def run(change):
        dataset = Slow(lambda self, _: self.level, level=0)
        return train(change(DataLoader(dataset, 2)), each_step=lambda step: setattr(dataset, "level", step // 20))

    assert_same(run(wrap), run(lambda loader: loader))
    assert the_tuner().controller.kept.processes


@pytest.mark.parametrize("persistent", [False, True])
def test_added_workers_never_see_a_change_that_the_users_own_would_miss(persistent):
    def run(change):
        dataset = Slow(lambda self, _: self.level, level=0)
        loader = change(DataLoader(dataset, 2, num_workers=1, persistent_workers=persistent))
        return train(loader, each_step=lambda step: setattr(dataset, "level", step // 20))

    assert_same(run(wrap), run(lambda loader: loader))


def test_a_sampler_is_not_asked_for_a_length_that_the_plain_run_never_needs():
    class Buckets:
        def __iter__(self):
            return ([index] for index in random.sample(range(SIZE), SIZE))

        def __len__(self):
            return len(list(iter(self)))

    assert_like_plain(lambda: DataLoader(Slow(), batch_sampler=Buckets()))


def test_a_native_generator_that_workers_would_copy_is_noticed():
    native = ctypes.CDLL(None).rand
    drawn = [int(batch) for batch, _ in train(wrap(DataLoader(Slow(lambda *_: native()), None)))]
    assert len(set(drawn)) == len(drawn)


def test_fresh_entropy_is_no_reason_to_stop():
    seen = train(wrap(DataLoader(Slow(lambda _, index: (index, np.random.default_rng().random())), 2)))
    assert [int(index) for (indices, _), _ in seen for index in indices] == 2 * list(range(SIZE))
    assert why_it_waits(the_tuner()) is None


def test_a_handle_that_is_opened_on_first_use_is_opened_again_by_each_worker(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["rows"] = np.arange(SIZE)

    def read(self, index):
        if self.file is None:
            self.file, self.opener = h5py.File(tmp_path / "rows.h5"), os.getpid()
        assert self.opener == os.getpid()
        return self.file["rows"][index]

    assert_like_plain(lambda: DataLoader(Slow(read, file=None), 2))
    assert the_tuner().controller.kept.processes


def test_what_loading_adds_to_a_database_that_was_opened_before_is_all_there():
    database = sqlite3.connect(":memory:")
    database.execute("create table seen (i)")

    def read(self, index):
        return index < 40 or self.held.execute("insert into seen values (?)", [index]).rowcount

    train(wrap(DataLoader(Slow(read, held=database), 2)), epochs=1)
    assert [index for (index,) in database.execute("select i from seen")] == list(range(40, SIZE))


@pytest.mark.parametrize(("opener", "mode", "mark"), [(open, "w", "."), (open, "ab", b"."), (gzip.open, "wt", ".")])
def test_a_log_that_was_opened_before_gets_one_entry_for_each_sample(tmp_path, opener, mode, mark):
    with opener(tmp_path / "log", mode) as log:
        train(wrap(DataLoader(Slow(lambda s, _: s.held.write(mark), held=log), 2)), epochs=1)
    assert bool(the_tuner().controller.kept.processes) == (opener is open)
    with opener(tmp_path / "log", "rt") as log:
        assert log.read() == SIZE * "."


def test_a_socket_that_native_code_holds_is_not_shared():
    ours, theirs = socket.socketpair()

    def echo():
        while asked := theirs.recv(1):
            theirs.send(asked)

    def read(self, index):
        os.write(self.descriptor, bytes([index]))
        time.sleep(0.002)
        return os.read(self.descriptor, 1)[0]

    threading.Thread(target=echo, daemon=True).start()
    with ours:
        assert_like_plain(lambda: DataLoader(Slow(read, descriptor=ours.fileno()), 2), epochs=1)


def test_workers_hold_neither_the_loops_file_lock_nor_its_pipe(tmp_path):
    file, encoder = h5py.File(tmp_path / "out.h5", "w"), subprocess.Popen("cat", stdin=subprocess.PIPE)
    for step, _ in enumerate(wrap(DataLoader(Slow(length=80), 2))):
        if step == 35:
            assert multiprocessing.active_children()
            file.close()
            h5py.File(tmp_path / "out.h5", "a").close()
            encoder.communicate(timeout=60)
    assert encoder.returncode == 0


def test_one_scratch_file_for_all_samples_keeps_the_users_settings(tmp_path):
    def read(_, index):
        (tmp_path / "scratch").write_text(str(index))
        time.sleep(0.002)
        return (tmp_path / "scratch").read_text()

    assert_like_plain(lambda: DataLoader(Slow(read), 2), epochs=1)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_endless_sampler_that_shuffles_again_keeps_its_turn_at_the_generator(workers):
    class Repeating:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    def run(change):
        batches = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(range(SIZE)), 2, False)
        loader = change(DataLoader(Slow(), batch_sampler=Repeating(batches), num_workers=workers))
        seed_everything()
        return [(batch, next_draws()) for batch in itertools.islice(loader, 70)]

    assert_same(run(wrap), run(lambda loader: loader))


def test_a_new_batch_size_in_mid_epoch_applies_when_it_would_have():
    def run(change):
        loader = change(DataLoader(Slow(length=200), 2))
        return train(loader, 1, lambda step: setattr(loader.batch_sampler, "batch_size", 2 + step // 20))

    assert_same(run(wrap), run(lambda loader: loader))


def test_a_background_thread_never_seeds_the_trainers_generators():
    batches, seen = iter(wrap(DataLoader(Slow(lambda *_: random.random()), None))), []
    random.seed(1)
    thread = threading.Thread(target=lambda: seen.extend(batches))
    thread.start()
    thread.join()
    expected = random.Random(1)
    assert seen == [expected.random() for _ in range(SIZE)]


def test_the_datasets_own_error_arrives_at_its_batch():
    def read(_, index):
        return {}[index] if index == 45 else index

    seen = []
    with pytest.raises(KeyError, match=r"^45$"):
        seen.extend(wrap(DataLoader(Slow(read), None)))
    assert seen == list(range(45))


@pytest.mark.parametrize("workers", [0, 1])
def test_added_workers_that_are_killed_or_hang_lose_no_batch(monkeypatch, workers):
    monkeypatch.setattr("autotune.guess.guessers._LEAST_PATIENCE_SECONDS", 1)
    seen, blows, length = [], 0, 12 * BLOWS + 20
    batches = iter(wrap(DataLoader(Slow(length=length), None, num_workers=workers)))
    own = set(multiprocessing.active_children())
    with forced(Settings(stock=False).updated(num_workers=2, prefetch_factor=1)):
        for batch in batches:
            seen.append(batch)
            the_tuner()._caps.clear()
            if batch >= 12 * blows + 8 and blows < BLOWS and (added := set(multiprocessing.active_children()) - own):
                os.kill(added.pop().pid, signal.SIGKILL if blows % 5 else signal.SIGSTOP)
                blows += 1
    assert (seen, blows) == (list(range(length)), BLOWS)


def test_the_death_of_one_of_the_users_own_workers_is_torchs_error():
    batches = iter(wrap(DataLoader(Slow(lambda _, index: index < 1 or os._exit(1)), None, num_workers=1)))
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(batches)


def test_an_error_in_the_tuner_ends_only_the_tuning(monkeypatch, capsys):
    monkeypatch.setattr("autotune.tuning.controller.propose", None)
    assert_like_plain(lambda: DataLoader(Slow(), 2), epochs=1)
    assert "autotune failed with TypeError" in capsys.readouterr().err


@pytest.mark.parametrize("short", ["RAM", "file descriptors"])
def test_workers_are_shed_before_a_limit(monkeypatch, capsys, short):
    def tighten(step):
        if step == 40:
            assert the_tuner().controller.settings.processes
            name, value = ("available_ram_bytes", 10**6) if short == "RAM" else ("open_file_limit", 5)
            monkeypatch.setattr(footprint, name, lambda: value)
        job.current()._footprint.due = 0

    seen = train(wrap(DataLoader(Slow(length=80), None)), 1, tighten)
    assert [batch for batch, _ in seen] == list(range(80))
    assert the_tuner().controller.settings == Settings()
    assert f" {short} " in capsys.readouterr().err


def test_a_ram_budget_without_room_adds_no_worker(new_job):
    new_job(ram_budget_bytes=10**6)
    train(wrap(DataLoader(Slow(), 2)), 1)
    assert (the_tuner().starts.count, why_it_waits(the_tuner()).kind) == (0, "no_room_for_workers")


@pytest.mark.parametrize("cause", ["VRAM is free", "times as slow", "another cause"])
def test_on_a_simulated_windows_gpu_it_unpins_and_warns_if_pinning_is_to_blame(monkeypatch, capsys, cause, clock):
    monkeypatch.setattr(pinning, "can_pin", lambda: True)
    monkeypatch.setattr(pinning, "vram_can_spill", lambda: True)
    monkeypatch.setattr(pinning, "release_pinned_memory", lambda: None)
    monkeypatch.setattr(pinning, "free_vram_share", lambda: 0.02 if "VRAM" in cause and pinned[-1] else 0.5)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.double())
    pinned, clock.load = [], 0
    for batch in wrap(DataLoader(Numbers(100_000), 1, pin_memory=True)):
        pinned.append(batch.dtype is torch.double)
        is_slow = the_tuner().controller.first and (pinned[-1] or cause == "another cause")
        clock.step = 0.2 if is_slow else 0.002
        if len(pinned) > 2000:
            break
    said = capsys.readouterr().err
    assert (pinned[0], all(pinned)) == (True, False)
    assert pinned[-1] == (cause == "another cause") == ("no longer pinned" not in said)
    assert pinned[-1] or cause in said


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("exact", [False, True])
def test_busy_native_threads_are_capped_unless_every_bit_must_stay(new_job, clock, workers, exact):
    new_job(exact=exact)
    clock.native = 0.2
    assert_like_plain(lambda: DataLoader(Slow(), 1, num_workers=workers), epochs=1)
    assert the_tuner().controller.kept.cap_native_threads != exact
    assert not (exact and workers) or why_it_waits(the_tuner()).kind == "cap_under_exact"


def summary_of_the_job():
    timeline = job.current().timeline
    return summary(replace(job.current().options, began=timeline.first_asked), time.time(), timeline, [the_tuner()])


def fetch_from_afar(_, index):
    time.sleep(0.01)
    return index


@pytest.mark.parametrize("watch", [False, True])
def test_the_summary_names_the_costly_line(new_job, monkeypatch, watch):
    new_job(watch=watch)
    monkeypatch.setattr(tuner, "LineProfile", lambda: LineProfile(share_of_job=1000))
    train(wrap(DataLoader(Slow(fetch_from_afar, 30), 2)), 1)
    line = fetch_from_afar.__code__.co_firstlineno + 1
    assert re.search(rf"Loading time of .*: \d+% fetch_from_afar, \S*test_data.py:{line}", summary_of_the_job())


@pytest.mark.parametrize("load", [0, 0.1])
def test_advice_for_the_step_on_a_simulated_gpu_comes_only_when_that_is_the_limit(new_job, monkeypatch, clock, load):
    new_job(watch=True)
    monkeypatch.setattr(pinning, "training_cuda_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    clock.load, clock.step, model = load, 0.1, torch.nn.Linear(1, 1)
    for batch in wrap(DataLoader(Slow(length=20), 1, shuffle=True)):
        model(batch.float()[None]).sum().backward()
    job.current().timeline.step_seconds += 1000
    assert ("the limit, and it multiplies in float32" in summary_of_the_job()) == (not load)


def test_remade_and_copied_loaders_share_one_tuner():
    for _ in range(3):
        train(copy.deepcopy(wrap(DataLoader(Slow(length=20), 2))), 1)
    assert the_tuner().stopwatch.batches == 30


def test_the_next_run_starts_from_what_was_found_unless_told_not_to(new_job, tmp_path):
    def first_count(fresh):
        new_job(fresh=fresh)
        counts = []
        train(wrap(DataLoader(Slow(), 2)), 1, lambda _: counts.append(the_tuner().controller.settings.processes))
        the_tuner().save()
        (file,) = (tmp_path / "state" / "runs").iterdir()
        file.write_text(json.dumps({**json.loads(file.read_text()), "pipeline": {"num_workers": 5}}))
        return next(filter(None, counts))

    assert [first_count(fresh) == 5 for fresh in (False, False, True)] == [False, True, False]


@pytest.mark.parametrize(
    "damage",
    [b"", b"\xff", b"[]", b'{"format": 2}', b'{"format": 1, "seconds_a_batch": 1, "pipeline": {"num_workers": -1}}'],
)
def test_a_damaged_memory_is_none(tmp_path, damage):
    (tmp_path / "file").write_bytes(damage)
    assert recall(tmp_path / "file", Settings()) is None


def test_a_state_folder_that_cannot_be_written_costs_nothing_else(tmp_path, capsys):
    (tmp_path / "state").touch()
    assert_like_plain(lambda: DataLoader(Slow(), 2), epochs=1)
    assert "failed" not in capsys.readouterr().err
