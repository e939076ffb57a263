"""Seeding by batch: nothing that the job sees may depend on the settings, or on what happens to a worker."""

import multiprocessing
import os
import random
import signal
import threading

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from autotune import wrap
from autotune.job.live import job
from autotune.tuning.settings import Settings
from tests.datasets import Augmented, Numbers, assert_same, next_draws, seed_everything
from tests.guess.forcing import QUEUE, forced, workers

SETTINGS = st.builds(
    lambda **values: Settings(stock=False).updated(**values),
    num_workers=st.integers(0, 4),
    prefetch_factor=st.integers(1, 3),
    collation_queue_size=st.sampled_from([0, 0, 2]),
    worker_kind=st.sampled_from(["process", "process", "thread"]),
    load_between_steps=st.booleans(),
)
SCHEDULES = st.dictionaries(st.integers(0, 23), SETTINGS | st.just("kill"), min_size=2, max_size=6)


class OwnGenerators(Numbers):
    def __init__(self, length):
        super().__init__(length)
        self.generators = np.random.default_rng(1), random.Random(2), torch.Generator().manual_seed(3)

    def __getitem__(self, index):
        return (
            index,
            self.generators[0].random(),
            self.generators[1].random(),
            torch.rand(1, generator=self.generators[2]),
        )


class SkippingBrokenSamples(Numbers):
    def __getitem__(self, index):
        return random.randrange(10**9) if index == 17 else index


class DrawingBatches:
    def __iter__(self):
        for _ in range(12):
            yield [random.randrange(24), random.randrange(24)]


def train(loader, schedule, trainer_draws=next_draws):
    seed_everything()
    seen, tuned = [], wrap(loader)
    with forced({0: None} | {at: event for at, event in schedule.items() if event != "kill"}):
        for batch in (batch for _ in range(2) for batch in tuned):
            seen.append((batch, trainer_draws()))
            if schedule.get(len(seen)) == "kill" and not loader.num_workers:
                for child in multiprocessing.active_children()[:1]:
                    os.kill(child.pid, signal.SIGKILL)
    return seen


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    schedule=SCHEDULES,
    kind=st.sampled_from([Augmented, OwnGenerators, SkippingBrokenSamples, Numbers]),
    own_workers=st.sampled_from([0, 0, 2]),
    order=st.sampled_from(["shuffle", "generator", "drawing"]),
    trainer_draws=st.sampled_from([next_draws, lambda: torch.rand(1)]),
)
def test_any_schedule_of_retunes_and_kills_gives_the_same_run(
    new_job, schedule, kind, own_workers, order, trainer_draws
):
    def run(schedule):
        new_job(threads=True)
        batching = {"batch_sampler": DrawingBatches()} if order == "drawing" else {"batch_size": 2, "shuffle": True}
        generator = torch.Generator().manual_seed(1) if order == "generator" else None
        loader = DataLoader(kind(24), num_workers=own_workers, generator=generator, **batching)
        return train(loader, schedule, trainer_draws=trainer_draws), next_draws()

    assert_same(run(schedule), run({}))


@pytest.mark.parametrize("kind", [Augmented, OwnGenerators])
@pytest.mark.parametrize("own_workers", [0, 1])
def test_no_two_batches_or_epochs_share_draws_unless_the_plain_runs_do(kind, own_workers):
    def distinct(seen):
        return len({value for batch, _ in seen for part in batch[1:] for value in part.flatten().tolist()})

    loader = DataLoader(kind(24), 2, num_workers=own_workers)
    plain = [(batch, None) for _ in range(2) for batch in loader]
    assert distinct(train(loader, {3: workers(2)})) == distinct(plain)


@pytest.fixture
def two_torch_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_torch_threads")
@pytest.mark.parametrize("afterwards", [None, workers(1, collation_queue_size=2)], ids=["own settings", "workers"])
def test_the_thread_that_loaded_for_the_queue_ends_with_its_use(afterwards):
    def loading_threads():
        return sum(thread.is_alive() for thread in loaded_in - earlier)

    def note_threads():
        loaded_in.update(one for one in threading.enumerate() if len(counts) == 4 and one.name == "autotune-queue")
        counts.append(loading_threads())

    earlier, loaded_in, counts = set(threading.enumerate()), set(), []
    train(DataLoader(Numbers(12), None), {2: QUEUE, 6: afterwards}, note_threads)
    assert counts[5] == 1
    assert not any(counts[10:])


@pytest.mark.usefixtures("two_torch_threads")
def test_the_thread_that_loaded_for_the_queue_ends_when_an_epoch_begins_without_it():
    earlier, loader = set(threading.enumerate()), wrap(DataLoader(Numbers(12), None))
    with forced(QUEUE):
        list(loader)
    waiting = [one for one in set(threading.enumerate()) - earlier if one.name == "autotune-queue"]
    with forced(None):
        list(loader)
    assert [one.is_alive() for one in waiting] == [False]


def test_the_counters_count_wherever_batches_are_loaded():
    train(loader := DataLoader(Numbers(24), 2), {4: workers(2)})
    (tuner,) = job.current()._tuners.values()
    counters = tuner.learn(loader.dataset).state.counters
    assert (counters.batches, counters.worker_starts) == (24, 1 + 2)  # a rehearsal, and two that stay
    assert min(counters.load_seconds, counters.size_bytes, counters.start_seconds) > 0
    assert counters.wait_seconds > counters.start_seconds
