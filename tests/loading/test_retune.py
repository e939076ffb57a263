"""Seeding by batch: nothing that the job sees may depend on the settings, or on what happens to a worker."""

import multiprocessing
import os
import random
import signal
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from autotune.loading.feed import Feed
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.loading.state import LoaderState
from autotune.model.settings import Settings
from tests.datasets import Augmented, Numbers, Sharded, assert_same, next_draws, seed_everything

SETTINGS = st.builds(
    lambda **values: Settings().updated(**values),
    num_workers=st.integers(0, 3),
    prefetch_factor=st.integers(1, 3),
    collation_queue_size=st.sampled_from([0, 0, 2]),
    worker_kind=st.sampled_from(["process", "process", "thread"]),
    stock=st.booleans(),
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


def train(loader, schedule, seeding="batch", trainer_draws=next_draws, state=None):
    seed_everything()
    own, state, seen = Settings.of_loader(loader), state or LoaderState(), []
    for _ in range(2):
        feed = Feed(Recipe.of_loader(loader), Plan(own, own, seeding), state)
        feed.start_epoch()
        if own.num_workers:
            feed.begin()
        while True:
            if (event := schedule.get(len(seen))) == "kill":
                for child in multiprocessing.active_children()[:1]:
                    os.kill(child.pid, signal.SIGKILL)
            elif event:
                feed.retune(event)
            try:
                seen.append((feed.take(), trainer_draws()))
            except StopIteration:
                break
    return seen


@settings(max_examples=25)
@given(
    schedule=SCHEDULES,
    kind=st.sampled_from([Augmented, OwnGenerators, SkippingBrokenSamples, Numbers]),
    own_workers=st.sampled_from([0, 0, 2]),
    order=st.sampled_from(["shuffle", "generator", "drawing"]),
    trainer_draws=st.sampled_from([next_draws, lambda: torch.rand(1)]),
)
def test_any_schedule_of_retunes_and_kills_gives_the_same_run(schedule, kind, own_workers, order, trainer_draws):
    def run(schedule):
        batching = {"batch_sampler": DrawingBatches()} if order == "drawing" else {"batch_size": 2, "shuffle": True}
        generator = torch.Generator().manual_seed(1) if order == "generator" else None
        loader = DataLoader(kind(24), num_workers=own_workers, generator=generator, **batching)
        return train(loader, schedule, trainer_draws=trainer_draws), next_draws()

    assert_same(run(schedule), run({}))


@settings(max_examples=10)
@given(schedule=SCHEDULES, own_workers=st.sampled_from([0, 2]), kind=st.sampled_from([SkippingBrokenSamples, Numbers]))
def test_exact_seeding_gives_the_plain_run(schedule, own_workers, kind):
    loader = DataLoader(kind(24), 2, num_workers=own_workers)
    schedule = {at: event for at, event in schedule.items() if event != "kill" and at < 8}
    seed_everything()
    expected = [(batch, next_draws()) for _ in range(2) for batch in loader]
    assert_same(train(loader, schedule, "exact"), expected)


def test_no_two_batches_epochs_or_ranks_share_draws(monkeypatch):
    drawn = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        for kind in (Augmented, OwnGenerators):
            batches = train(DataLoader(kind(24), 2), {3: Settings().updated(num_workers=2)})
            drawn += [value for batch, _ in batches for part in batch[1:] for value in part.flatten().tolist()]
    assert len(set(drawn)) == len(drawn) == 2 * 2 * 48 * 3


class Logging(Numbers):
    def __init__(self, length, path):
        super().__init__(length)
        self.path = path

    def __getitem__(self, index):
        with open(self.path, "a") as log:
            print(index, file=log)
        return index


@pytest.mark.parametrize("in_order", [True, False])
def test_a_retune_neither_loses_a_batch_nor_loads_one_twice(tmp_path, in_order):
    steps = [(3, 0), (1, 2), (0, 2), (2, 0), (0, 0), (3, 2)]
    schedule = {
        2 + 3 * at: Settings(stock=False).updated(num_workers=workers, collation_queue_size=queue)
        for at, (workers, queue) in enumerate(steps)
    }
    seen = train(DataLoader(Logging(24, tmp_path / "log"), None, in_order=in_order), schedule)
    twice_each = Counter(2 * list(range(24)))
    assert Counter(batch for batch, _ in seen) == twice_each
    assert Counter(map(int, (tmp_path / "log").read_text().split())) == twice_each


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_goes_on_where_it_was(workers):
    class Counting(Sharded):
        def __iter__(self):
            return iter(self.indices())

    loader = DataLoader(Counting(31), 2, num_workers=workers)
    deeper = Settings(stock=False).updated(num_workers=3, prefetch_factor=4, collation_queue_size=2)
    seen = train(loader, {3: deeper, 9: Settings.of_loader(loader)}, "worker")
    assert_same([batch for batch, _ in seen], [*loader, *loader])


@pytest.fixture
def two_torch_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_torch_threads")
@pytest.mark.parametrize(
    "afterwards",
    [{6: Settings()}, {6: Settings(stock=False).updated(num_workers=1, collation_queue_size=2)}, {}],
    ids=["own settings", "workers", "the next epoch"],
)
def test_the_thread_that_loaded_for_the_queue_ends_with_its_use(afterwards):
    class Naming(Numbers):
        def __getitem__(self, index):
            threads.add(threading.current_thread())
            return index

    def others_alive():
        return sum(thread.is_alive() for thread in threads - {threading.current_thread()})

    threads, schedule = set(), {2: Settings(stock=False, collation_queue_size=2), **afterwards}
    alive = [count for _, count in train(DataLoader(Naming(12), None), schedule, trainer_draws=others_alive)]
    assert alive[5] == 1
    assert not any(alive[10 if afterwards else 12 :])


def test_the_counters_count_wherever_batches_are_loaded():
    state = LoaderState()
    train(DataLoader(Numbers(24), 2), {4: Settings(stock=False).updated(num_workers=2)}, state=state)
    counters = state.counters
    assert (counters.batches, counters.worker_starts) == (24, 2)
    assert min(counters.load_seconds, counters.size_bytes, counters.start_seconds) > 0
    assert counters.wait_seconds > counters.start_seconds
