"""A loader that saves its position is tuned, and a checkpoint describes the batch that was last delivered."""

import pickle
import random
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from autotune import wrap
from autotune.job.live import job
from tests.datasets import Augmented, Numbers, assert_same, seed_everything
from tests.guess.forcing import forced, workers


class Counting(Numbers):
    served = 0

    def __getitem__(self, index):
        self.served += 1
        return index, self.served

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


LOADERS = {
    "in order": lambda: StatefulDataLoader(Numbers(36), 3),
    "shuffled": lambda: StatefulDataLoader(Numbers(35), 3, shuffle=True),
    "by rank": lambda: StatefulDataLoader(data := Numbers(72), 3, sampler=StatefulDistributedSampler(data, 2, 1)),
    "with a state of the dataset": lambda: StatefulDataLoader(Counting(36), 3, shuffle=True),
}


def plain(loader):
    return loader


def two_epochs(loader):
    for _ in range(2):
        yield from loader


def stopped_and_resumed(make, stop, before, after):
    seed_everything()
    loader = before(make())
    seen = list(islice(two_epochs(loader), stop))
    state = pickle.loads(pickle.dumps(loader.state_dict()))
    seed_everything()
    loader = after(make())
    loader.load_state_dict(state)
    return seen, state, list(two_epochs(loader))


@settings(max_examples=16, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(list(LOADERS)), st.integers(0, 24), st.sampled_from([(wrap, wrap), (wrap, plain), (plain, wrap)])
)
def test_a_job_that_is_stopped_at_any_batch_and_resumed_sees_the_plain_runs_samples(new_job, kind, stop, ways):
    new_job()
    with forced(workers(1 if "state" in kind else 2)) as outcome:
        tuned = stopped_and_resumed(LOADERS[kind], stop, *ways)
    assert_same(tuned, stopped_and_resumed(LOADERS[kind], stop, plain, plain))
    assert not outcome.findings
    assert outcome.guessed or (stop < 6 and ways[1] is plain)


def test_a_resumed_run_with_its_generators_restored_draws_what_the_whole_run_drew(new_job):
    def generators():
        return random.getstate(), np.random.get_state(), torch.get_rng_state()

    with forced(workers(2)) as outcome:
        seed_everything()
        batches = iter(loader := wrap(StatefulDataLoader(Augmented(60), 3, shuffle=True)))
        first = list(islice(batches, 9))
        state, states = loader.state_dict(), generators()
        rest = list(batches)
        new_job()
        loader = wrap(StatefulDataLoader(Augmented(60), 3, shuffle=True))
        loader.load_state_dict(state)
        batches = iter(loader)
        for put, one in zip((random.setstate, np.random.set_state, torch.set_rng_state), states, strict=True):
            put(one)
        assert_same(list(batches), rest)
    draws = torch.cat([part.flatten() for batch in first + rest for part in batch[1:]])
    assert len(draws.unique()) == 180
    assert outcome.guessed > 20


def test_workers_that_are_not_forked_get_the_samplers_position():
    def resumed(change):
        loader = change(StatefulDataLoader(Numbers(60), 3, shuffle=True, generator=torch.Generator().manual_seed(1)))
        loader.load_state_dict(state)
        return list(loader)

    earlier = StatefulDataLoader(Numbers(60), 3, shuffle=True)
    next(iter(earlier))
    state = earlier.state_dict()
    with pytest.MonkeyPatch.context() as patch, forced(workers(1)) as outcome:
        patch.setattr("autotune.loading.recipe.Recipe.start_method", lambda *_: "spawn")
        assert_same(resumed(wrap), resumed(plain))
    assert outcome.guessed > 12


class Doubling(_SingleProcessDataLoaderIter):
    def __next__(self):
        return super().__next__() * 2


class Skipping(_SingleProcessDataLoaderIter):
    def _next_data(self):
        self._next_index()
        return super()._next_data()


@pytest.mark.parametrize(("iterator", "is_tuned"), [(Doubling, True), (Skipping, False)])
def test_a_subclass_with_its_own_iterator_is_tuned_where_torchs_code_does_the_loading(iterator, is_tuned):
    class Loader(DataLoader):
        def _get_iterator(self):
            return iterator(self)

    with forced(workers(2)) as outcome:
        assert_same(list(wrap(Loader(Numbers(40), 2))), list(Loader(Numbers(40), 2)))
    (tuner,) = job.current()._tuners.values()
    assert (outcome.guessed > 0, tuner.only_timed is None) == (is_tuned, is_tuned)
