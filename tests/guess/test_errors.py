"""Loops that catch a batch's error and go on."""

import os
import random
import time

import pytest
from torch.utils.data import DataLoader

from autotune import wrap
from autotune.job.live import job
from autotune.job.live.obstacles import why_it_waits
from tests.guess.forcing import forced, workers
from tests.guess.reading import Reading


def survived(loader):
    """Return the samples, with each error's text in its place."""
    batches, seen = iter(loader), []
    for _ in range(len(loader)):
        try:
            seen.append(next(batches))
        except OSError as error:
            seen.append(str(error))
    return seen


def is_corrupt(index):
    return index > 4 and index % 4 == 0


def corrupt(_, index):
    if is_corrupt(index):
        raise OSError(f"bad {index}")
    return index


def test_the_same_workers_go_on_after_an_error_that_the_plain_run_has_too():
    with forced(workers(2)) as outcome:
        assert survived(wrap(DataLoader(Reading(corrupt), None))) == survived(DataLoader(Reading(corrupt), None))
    (tuner,) = job.current()._tuners.values()
    assert (outcome.kinds, tuner.starts.count) == ([], 1 + 2)  # one rehearses


@pytest.mark.parametrize("count", [1, 2])
def test_what_loading_wrote_before_it_failed_is_written_once_and_later_batches_see_it(count):
    def read(self, index):
        self.bad += [index] * is_corrupt(index)
        return corrupt(self, index), len(self.bad)

    plain, tuned = Reading(read, bad=[]), Reading(read, bad=[])
    with forced(workers(count)):
        assert survived(wrap(DataLoader(tuned, None))) == survived(DataLoader(plain, None))
    assert tuned.bad == plain.bad


def test_a_list_of_bad_samples_is_kept_without_restarting_the_workers():
    def read(self, index):
        if is_corrupt(index):
            self.bad.append(index)
        return corrupt(self, index)

    dataset = Reading(read, bad=[])
    with forced(workers(2)):
        survived(wrap(DataLoader(dataset, None)))
    (tuner,) = job.current()._tuners.values()
    assert (dataset.bad, tuner.starts.count) == (list(range(8, 40, 4)), 1 + 2)


class TestWithWorkersOfTheUsersOwn:
    @staticmethod
    def last_lines(loader):
        return [one.splitlines()[-1] if isinstance(one, str) else one for one in survived(loader)]

    def test_stand_ins_go_on_after_an_error(self):
        with forced(workers(4)) as outcome:
            tuned = self.last_lines(wrap(DataLoader(Reading(corrupt), None, num_workers=2)))
        (tuner,) = job.current()._tuners.values()
        assert tuned == self.last_lines(DataLoader(Reading(corrupt), None, num_workers=2))
        assert (outcome.guessed > 15, tuner.starts.count) == (True, 2 + 1 + 4)

    def test_what_a_worker_wrote_before_it_failed_reaches_its_later_batches(self):
        def read(self, index):
            if index in (20, 29):
                self.bad.append(index)
                raise OSError("bad")
            return len(self.bad)

        with forced(workers(4)):
            tuned = self.last_lines(wrap(DataLoader(Reading(read, bad=[]), None, num_workers=2)))
        assert tuned == self.last_lines(DataLoader(Reading(read, bad=[]), None, num_workers=2))


def test_a_batch_that_fails_only_in_a_worker_is_delivered():
    def read(self, index):
        if index > 9 and os.getpid() != self.pid:
            raise OSError("another process")
        return index

    with forced(workers(2)) as outcome:
        assert list(wrap(DataLoader(Reading(read, pid=os.getpid()), None))) == list(range(40))
    assert outcome.kinds == ["fails_elsewhere"]


def test_draws_around_errors_do_not_depend_on_the_workers(new_job):
    def run(settings):
        new_job()
        random.seed(0)
        with forced(settings):
            seen = survived(wrap(DataLoader(Reading(lambda self, at: (random.random(), corrupt(self, at))), None)))
        return seen, random.random()

    assert run(workers(3)) == run(workers(1)) == run(None)

    def test_errors_that_keep_restarting_stand_ins_are_named_as_the_cause(self):
        def read(self, index):
            if index % 20 == 15:
                self.bad.add(index)
                raise OSError("bad")
            return index

        with forced(workers(4)):
            survived(wrap(DataLoader(Reading(read, length=70, bad=set()), None, num_workers=2)))
        (tuner,) = job.current()._tuners.values()
        assert (why_it_waits(tuner).kind, why_it_waits(tuner).detail("path")) == ("writes_and_fails", "dataset.bad")


def test_the_time_of_a_load_that_failed_counts_with_the_next_batch(monkeypatch):
    delays, now = [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: now() + sum(delays))

    def read(self, index):
        delays.append(600 * is_corrupt(index))
        return corrupt(self, index)

    with forced(None):
        survived(wrap(DataLoader(Reading(read, length=10), None)))
    (tuner,) = job.current()._tuners.values()
    assert 600 < tuner.last_load.seconds < 1200


def test_a_worker_that_failed_otherwise_than_the_real_load_does_not_go_on_with_what_it_wrote():
    def read(self, index):
        if index == 20:
            self.skipped += 1 if os.getpid() == self.pid else 5  # as with flaky storage
            raise OSError("bad")
        return self.skipped

    with forced(workers(1)):
        seen = survived(wrap(DataLoader(Reading(read, skipped=0, pid=os.getpid()), None)))
    assert seen == [0] * 20 + ["bad"] + [1] * 19


def test_a_list_that_loading_reads_back_holds_what_the_real_load_added():
    def read(self, index):
        if index == 20:
            self.bad.append(3 if os.getpid() == self.pid else 7)
            raise OSError("bad")
        return sum(self.bad)

    with forced(workers(1)):
        seen = survived(wrap(DataLoader(Reading(read, bad=[], pid=os.getpid()), None)))
    assert seen == [0] * 20 + ["bad"] + [3] * 19
