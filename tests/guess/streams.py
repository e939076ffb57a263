"""Streams for tests, and comparing a tuned run over one with the plain run."""

import time

import pytest
from torch.utils.data import DataLoader, IterableDataset

from autotune import wrap
from autotune.dataset.contents import Opaque
from autotune.guess.stream import discovery, feed
from tests.datasets import assert_same, next_draws, seed_everything
from tests.guess.forcing import forced, workers


class Clock(Opaque):
    """Only `work` takes time, so the stage that is found never depends on the machine."""

    now = 0
    thread_time = staticmethod(time.thread_time)

    def perf_counter(self):
        self.now += 1e-9  # so that a function takes longer than those within it
        return self.now

    def tick(self):
        self.now += 0.01


CLOCK = Clock()
work = CLOCK.tick


@pytest.fixture
def simulated_clock(monkeypatch):
    for module in (discovery, feed):
        monkeypatch.setattr(module, "time", CLOCK)
    monkeypatch.setattr(discovery, "_NO_STAGES", (*discovery._NO_STAGES, "tick"))
    monkeypatch.setattr(feed, "_MOST_SEARCHED", 4)


def square(item):
    work()
    return item * item


class Stream(IterableDataset):
    """Its samples are what a generator function of the stream yields."""

    def __init__(self, read, **attributes):
        vars(self).update(attributes, read=read)

    def __iter__(self):
        return self.read(self)


def epochs(loader, times=1):
    return [list(loader) for _ in range(times)]


def compared(make, loop=epochs, count=2):
    """Return the outcome of the tuned run, whose batches and generators must equal the plain run's."""
    seed_everything()
    expected = loop(make()), next_draws()
    seed_everything()
    with forced(workers(count)) as outcome:
        got = loop(wrap(make())), next_draws()
    assert_same(got, expected)
    return outcome


def loader_of(read, **attributes):
    return lambda: DataLoader(Stream(read, **attributes), 4)
