"""Workers that we added stay from one epoch to the next, where new ones would be the same."""

import dataclasses
import functools
import itertools
import multiprocessing
import random
import threading
import time

import numpy as np
import pytest
import soundfile
import torch
from torch.utils.data import DataLoader, get_worker_info

from autotune import Profile, wrap
from autotune.guess import guessers, shelf
from autotune.job.live import job
from tests.guess import parts
from tests.guess.forcing import forced, workers
from tests.guess.reading import Reading


def children():
    return {one.pid for one in multiprocessing.active_children()}


def epochs(loader, count, between=lambda epoch: None, *, stops_at_len=False):
    """Return each epoch's samples, and its workers."""
    earlier, samples, pids = children(), [], []
    for epoch in range(count):
        samples.append([])
        for number, sample in enumerate(loader):
            samples[-1].append(sample)
            if number == 20:
                pids.append(children() - earlier)
            if stops_at_len and number == len(loader) - 1:
                break
        between(epoch)
    return samples, pids


@pytest.mark.parametrize("stops_at_len", [False, True])
def test_the_same_workers_serve_every_epoch_and_end_with_the_loader(stops_at_len):
    with forced(workers(2)) as outcome:
        loader = wrap(DataLoader(Reading(), None, shuffle=True))
        samples, pids = epochs(loader, 3, stops_at_len=stops_at_len)
        del loader
    assert [sorted(one) for one in samples] == [list(range(40))] * 3
    assert samples[1] != samples[2]
    assert (pids[0] == pids[2], len(pids[0]), outcome.guessed > 110) == (True, 2, True)
    assert not children() & pids[0]


def test_a_profiles_workers_stay_too():
    samples, pids = epochs(wrap(DataLoader(Reading(), None), Profile(loader={"num_workers": 2})), 3)
    assert (samples, pids[0] == pids[2], len(pids[0])) == ([list(range(40))] * 3, True, 2)


class TestEpochsThatTheLoopCutsShort:
    @pytest.fixture(autouse=True)
    def load(self, monkeypatch):
        """What each guess is said to have taken."""
        load, pop = {"seconds": 0}, guessers.Prefetcher.pop
        monkeypatch.setattr(guessers.Prefetcher, "pop", lambda self: dataclasses.replace(pop(self), **load))
        return load

    @staticmethod
    def passes(loader):
        earlier, samples, pids = children(), [], []
        for _ in range(4):
            samples.append(list(itertools.islice(loader, 15)))
            pids.append(children() - earlier)
        return samples, pids

    def test_workers_stay_and_their_undelivered_batches_are_dropped(self):
        torch.manual_seed(0)
        plain, _ = self.passes(DataLoader(Reading(), None, shuffle=True))
        torch.manual_seed(0)
        with forced(workers(2)) as outcome:
            samples, pids = self.passes(wrap(DataLoader(Reading(), None, shuffle=True)))
        assert (samples, outcome.kinds, pids[0] == pids[3], len(pids[0])) == (plain, [], True, 2)

    @pytest.mark.parametrize("count", [1, 2])
    def test_a_worker_does_not_remember_a_batch_that_was_never_delivered(self, count):
        def read(self, index):
            is_known = index in self.seen
            self.seen[index] = True
            return index, is_known

        runs = []
        for change in (lambda loader: loader, wrap):
            torch.manual_seed(0)
            with forced(workers(count)):
                dataset = Reading(read, seen={})
                runs.append((self.passes(change(DataLoader(dataset, None, shuffle=True)))[0], dataset.seen))
        assert runs[0] == runs[1]

    def test_workers_that_would_be_busy_for_longer_than_a_start_takes_are_replaced(self, load):
        load["seconds"] = 600
        with forced(workers(2)):
            _, pids = self.passes(wrap(DataLoader(Reading(), None)))
        assert not pids[2] & pids[3]

    @pytest.mark.parametrize("dropped_last", [0, 1], ids=["the iterator goes last", "the loader goes last"])
    def test_stopping_workers_counts_as_waiting(self, monkeypatch, dropped_last):
        delays, now, close = [], time.perf_counter, guessers.Guessers.close
        monkeypatch.setattr(time, "perf_counter", lambda: now() + sum(delays))
        with forced(workers(2)):
            held = [wrap(DataLoader(Reading(), None))]
            held.insert(0, iter(held[0]))
            list(itertools.islice(held[0], 15))
            del held[1 - dropped_last]
            monkeypatch.setattr(guessers.Guessers, "close", lambda self: (delays.append(600), close(self)))
            held.clear()
        (tuner,) = job.current()._tuners.values()
        assert (tuner.stopwatch.idle_seconds > 600, job.current().timeline.step_seconds < 600) == (True, True)


def test_a_change_between_epochs_gets_new_workers_and_is_no_miss():
    dataset = Reading(lambda self, _: self.epoch, epoch=0)
    with forced(workers(2)) as outcome:
        samples, pids = epochs(wrap(DataLoader(dataset, None)), 5, lambda done: setattr(dataset, "epoch", done + 1))
    assert samples == [[epoch] * 40 for epoch in range(5)]
    assert (pids[0] & pids[1], outcome.kinds, outcome.guessed > 190) == (set(), [], True)


def test_a_cache_that_is_cleared_after_every_epoch_is_cleared_for_the_workers(tmp_path):
    label = functools.cache(lambda _: (tmp_path / "label").read_text())

    def relabel(done):
        (tmp_path / "label").write_text(str(done + 1))
        label.cache_clear()

    relabel(-1)
    with forced(workers(2)):
        samples, pids = epochs(wrap(DataLoader(Reading(lambda _, index: label(index)), None)), 4, relabel)
    assert samples == [[str(epoch)] * 40 for epoch in range(4)]
    assert not pids[2] & pids[3]


def test_a_memo_that_only_the_trainer_fills_and_a_native_function_let_workers_stay(tmp_path):
    label, library = functools.cache(lambda: (tmp_path / "label").read_text()), soundfile._snd.sf_version_string

    def relabel(done):
        if done in (-1, 2):
            (tmp_path / "label").write_text(str(done))
            label.cache_clear()
            label()

    relabel(-1)
    with forced(workers(2)):
        samples, pids = epochs(wrap(DataLoader(Reading(lambda *_: library() and label()), None)), 4, relabel)
    assert samples == [["-1"] * 40] * 3 + [["2"] * 40]
    assert pids[0] == pids[2] != pids[3]


def test_idle_workers_end_by_themselves(monkeypatch):
    monkeypatch.setattr(shelf, "_KEPT_SECONDS", 0)
    with forced(workers(2)):
        loader = wrap(DataLoader(Reading(), None))
        _, (pids,) = epochs(loader, 1)
        for timer in [one for one in threading.enumerate() if one.name == "autotune shelf"]:
            timer.join()
        assert (len(pids), children() & pids) == (2, set())


def test_epochs_too_short_to_start_workers_for_still_get_them(clock):
    clock.load, clock.step = 0.02, 0.001
    loader = wrap(DataLoader(Reading(length=8), None))
    assert [list(loader) for _ in range(25)] == [list(range(8))] * 25
    (tuner,) = job.current()._tuners.values()
    assert tuner.controller.kept.processes > 1


def with_own_workers(make, between=lambda dataset, done: None, **options):
    """Return five epochs of the plain run, the same where stand-ins may stay, and whether they stayed to the last."""
    runs = []
    for change in (lambda loader: loader, wrap):
        torch.manual_seed(0)
        dataset = make()
        with forced(workers(2, persistent_workers=True)):
            loader = change(DataLoader(dataset, None, shuffle=True, num_workers=2, **options))
            samples, pids = epochs(loader, 5, functools.partial(between, dataset))
            del loader
        runs.append(samples)
    assert not children() & pids[4]
    return *runs, pids[3] == pids[4]


class TestWhereTheUsersOwnWorkersRestart:
    def test_stand_ins_stay_and_have_each_epochs_seed(self):
        plain, tuned, have_stayed = with_own_workers(lambda: Reading(lambda _, at: [at, get_worker_info().seed]))
        assert (tuned, have_stayed) == (plain, True)

    def test_they_draw_anew_in_each_epoch_unless_the_generator_is_the_datasets(self):
        def make():
            return Reading(lambda self, _: [random.random(), self.own.random()], own=np.random.default_rng(0))

        _, tuned, have_stayed = with_own_workers(make)
        pythons, owns = ([[sample[at] for sample in epoch] for epoch in tuned] for at in (0, 1))
        assert (len({draw for epoch in pythons for draw in epoch}), owns[3] == owns[4], have_stayed) == (
            200,
            True,
            True,
        )

    def test_a_generator_of_the_datasets_that_the_loop_moves_gives_new_draws(self):
        def make():
            return Reading(lambda self, _: self.own.random(), own=np.random.default_rng(0))

        _, tuned, _ = with_own_workers(make, lambda dataset, done: done == 3 and dataset.own.random())
        assert not set(tuned[3]) & set(tuned[4])

    def test_a_late_change_deep_in_a_package_reaches_the_next_epoch(self):
        def make():
            parts.installed_lab.LEVEL = 0
            return Reading(lambda _, index: parts.installed_lab.level_from_afar())

        plain, tuned, _ = with_own_workers(make, lambda _, done: setattr(parts.installed_lab, "LEVEL", done // 3))
        assert (tuned, tuned[4]) == (plain, [1] * 40)

    def test_what_a_worker_has_noted_is_forgotten_with_its_epoch(self):
        def read(self, index):
            is_known = index in self.seen
            self.seen[index] = [index]
            return is_known

        plain, tuned, _ = with_own_workers(lambda: Reading(read, seen={}))
        assert tuned == plain

    def test_a_rare_effect_is_left_to_the_users_own_which_have_that_epochs_seed_and_dataset(self, tmp_path):
        def read(self, index):
            if (tmp_path / "late").exists() and index == 7:
                with (tmp_path / "log").open("a") as log:
                    log.write("x")
            return [index, get_worker_info().seed]

        def between(_, done):
            (tmp_path / "late").touch() if done == 3 else (tmp_path / "late").unlink(missing_ok=True)

        plain, tuned, _ = with_own_workers(lambda: Reading(read), between)
        assert (tuned, (tmp_path / "log").read_text()) == (plain, "xx")

    def test_the_tuner_turns_to_them_where_epochs_are_short(self, clock):
        clock.load, clock.step, clock.restart = 0.001, 0.01, 0.05
        loader = wrap(DataLoader(Reading(length=8), None, num_workers=2))
        assert [list(loader) for _ in range(25)] == [list(range(8))] * 25
        (tuner,) = job.current()._tuners.values()
        assert tuner.controller.kept.persistent_workers

    def test_worker_init_fn_still_runs_in_every_epoch(self, tmp_path):
        def note(_):
            with (tmp_path / "log").open("a") as log:
                log.write("x")

        with_own_workers(Reading, worker_init_fn=note)
        assert len((tmp_path / "log").read_text()) == 2 * 5 * 2


@pytest.mark.parametrize("waits", [False, True], ids=["computing", "waiting for storage"])
def test_workers_that_outnumber_the_cores_resume_a_few_at_a_time_unless_they_wait(monkeypatch, waits):
    monkeypatch.setattr(guessers, "usable_cores", lambda: 1)
    monkeypatch.setattr(guessers, "_LEAST_COMPUTING_SHARE", 1000 * waits)
    with forced(workers(3)):
        loader = wrap(DataLoader(Reading(), None))
        list(loader)
        batches, ahead = iter(loader), []
        for index in range(5):
            assert next(batches) == index
            ahead.append(len(batches._feed._guessers._queue.coming))
        assert list(batches) == list(range(5, 40))
    assert ahead == ([6] * 5 if waits else [0, 1, 2, 6, 6])
