"""Workers that we added stay from one epoch to the next, where new ones would be the same."""

import functools
import multiprocessing
import threading

import pytest
from torch.utils.data import DataLoader

from autotune import wrap
from autotune.guess import shelf
from autotune.job.live import job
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
