"""A `functools` cache of a random result holds one value for a key. A worker that we add must not draw another."""

import functools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from autotune import wrap
from autotune.guess.state.memos import Memos
from autotune.guess.state.parts import Memo
from tests.guess.forcing import forced, workers
from tests.guess.reading import Reading

DRAWS = {"random": random.random, "NumPy": lambda: np.random.rand(), "torch": lambda: torch.rand(()).item()}


def two_epochs(read, **options):
    with forced({0: None, 8: workers(3)}) as outcome:
        loader = wrap(DataLoader(Reading(read, 60), None, **options))
        return [sample for _ in range(2) for sample in loader], outcome


def assert_one_value_a_key(samples):
    assert len({tuple(sample) for sample in samples}) == len({key for key, _ in samples})


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=["none", "persistent"])
def test_a_random_result_stays_the_same_for_its_key(draw, options):
    offset = functools.cache(lambda _: draw())
    samples, outcome = two_epochs(lambda _, index: (index // 5, offset(index // 5)), **options)
    assert_one_value_a_key(samples)
    assert outcome.findings


def test_so_does_one_that_only_late_samples_ask_for():
    offset = functools.lru_cache(8)(lambda _: random.random())

    def read(_, index):
        random.random()
        return index > 40, index > 40 and offset("rare")

    assert_one_value_a_key(two_epochs(read)[0])


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=["none", "persistent"])
def test_a_plain_result_beside_random_augmentation_still_gets_workers(options):
    shard = functools.lru_cache(2)(lambda number: number * 10)
    samples, outcome = two_epochs(lambda _, index: shard(index // 10) + random.random(), **options)
    assert [int(sample) for sample in samples] == 2 * [index // 10 * 10 for index in range(60)]
    assert outcome.guessed > 90


VALUES = st.integers() | st.text(max_size=2) | st.tuples(st.integers())


@given(st.lists(VALUES, max_size=3), st.dictionaries(st.sampled_from("abc"), VALUES), st.booleans(), st.booleans())
def test_an_entry_is_made_again_from_the_arguments_that_made_it(arguments, options, typed, is_bounded):
    calls = []
    memo = functools.lru_cache(2 if is_bounded else None, typed)(lambda *given, **named: calls.append((given, named)))
    memo(None)
    memo(*arguments, **options)
    part = Memo("the cache", memo)
    assert not Memos([part], []).draws(part)
    assert calls[1:] == 2 * [(tuple(arguments), options)]
