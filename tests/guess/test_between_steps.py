"""Workers that load only while the trainer waits."""

import multiprocessing
import time

import pytest
from torch.utils.data import DataLoader

from autotune import wrap
from autotune.loading import processes
from tests.datasets import Numbers, pipeline
from tests.guess.forcing import forced, workers

_SETTLED = 8  # batches of probation and rehearsal, and those that were under way


class Timed(Numbers):
    def __getitem__(self, index):
        began = time.monotonic()
        time.sleep(0.004)
        return index, began, time.monotonic()


class Fed(Numbers):
    """Each sample waits for the loop to have taken the one before."""

    def __init__(self, length):
        super().__init__(length)
        self.taken = multiprocessing.Value("i", 0)

    def __getitem__(self, index):
        while self.taken.value < index:
            time.sleep(0.001)
        return index


def loads_during_steps(loader):
    loads, steps = [], []
    for _ in range(2):
        for index, began, ended in loader:
            assert index == len(loads) % len(loader)
            loads.append((began, ended))
            now = time.monotonic()
            time.sleep(0.004)
            steps.append((now, time.monotonic()))
    assert len(loads) == 2 * len(loader)
    return sum(began < end and start < ended for began, ended in loads[_SETTLED:] for start, end in steps)


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(processes, "_IDLE_PATIENCE_RATIO", 1e4)


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("is_between", [True, False])
@pytest.mark.parametrize(("own", "count"), [(0, 2), (2, 2), (1, 2)])
def test_no_load_runs_during_a_step(own, count, is_between):
    with forced(workers(count, load_between_steps=is_between)) as outcome:
        overlaps = loads_during_steps(wrap(DataLoader(Timed(23), None, num_workers=own)))
    assert (overlaps == 0) == is_between
    assert outcome.guessed > 30 or own == count


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("own", [0, 3])
def test_a_profile_can_ask_for_it(own):
    loader = wrap(DataLoader(Timed(23), None, num_workers=own), pipeline(2, load_between_steps=True))
    assert loads_during_steps(loader) == 0


def test_a_later_batch_that_waits_for_the_loop_does_not_hang_it():
    dataset, seen = Fed(10), []
    with forced({0: None, 3: workers(2, load_between_steps=True)}):
        for index in wrap(DataLoader(dataset, None, num_workers=2)):
            seen.append(index)
            dataset.taken.value += 1
    assert seen == list(range(10))
