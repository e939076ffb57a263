"""A `functools` cache holds what the plain run's would, whichever process filled it."""

import functools
import random
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from autotune import wrap
from autotune.guess.state.memos import Memos
from autotune.guess.state.parts import Memo
from autotune.guess.state.reach import Reach
from autotune.guess.state.records import Records
from tests.guess.forcing import QUEUE, forced, workers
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
def test_an_entry_moves_to_the_twin_under_the_arguments_that_made_it(arguments, options, typed, is_bounded):
    memo = functools.lru_cache(2 if is_bounded else None, typed)(lambda *given, **named: [given, named])
    kept, records = memo(*arguments, **options), Records(Reach({}))
    memos = Memos([Memo("the cache", memo)], [], records)
    for _ in range(2):
        assert memos.during(lambda: memo(*arguments, **options)) is kept
        assert [call.is_new for call in memos.calls] == [False]


class Shards(Reading):
    def shard(self, number):
        return {"label": 0}


CACHES = {
    "a function": lambda dataset, cache: cache(lambda number: {"label": 0}),
    "a method": lambda dataset, cache: functools.partial(cache(Shards.shard), dataset),
    "a bound method": lambda dataset, cache: cache(dataset.shard),
}


@pytest.mark.parametrize("limit", [None, 64])
@pytest.mark.parametrize("way", CACHES)
def test_the_loops_edits_of_cached_results_are_read(way, limit):
    dataset = Shards(lambda own, index: own.cached(index % 30)["label"], 60)
    dataset.cached = CACHES[way](dataset, functools.lru_cache(limit))
    with forced(workers(2)) as outcome:
        loader, labels = wrap(DataLoader(dataset, None)), []
        for index, label in enumerate(loader):
            labels.append(label)
            if index == 44:
                dataset.cached(16)["label"] = 1
        assert labels == [index == 46 for index in range(60)]
        for number in range(30):
            dataset.cached(number)["label"] = 2
        assert list(loader) == 60 * [2]
    assert outcome.guessed > 100


@pytest.mark.parametrize("read", [np.loadtxt, lambda path: int(path.read_text())], ids=["array", "number"])
@pytest.mark.parametrize("change", [lambda path: path.unlink(), lambda path: path.write_text("99")])
def test_what_workers_cached_outlasts_its_file(tmp_path, read, change):
    paths = [tmp_path / f"{number}.txt" for number in range(8)]
    for number, path in enumerate(paths):
        path.write_text(str(number))
    shard = functools.cache(lambda number: read(paths[number]))
    with forced(workers(2)) as outcome:
        loader = wrap(DataLoader(Reading(lambda _, index: int(shard(index // 5))), None))
        first = list(loader)
        for path in paths:
            change(path)
        assert list(loader) == first == [index // 5 for index in range(40)]
    assert outcome.guessed > 60


@pytest.mark.parametrize("limit", [3, 16])
@pytest.mark.parametrize("made", [int, lambda scale: np.full(4, scale)], ids=["number", "array"])
def test_a_cache_that_evicts_serves_the_older_results_that_the_plain_run_gets(limit, made):
    def run(wrapped):
        dataset, seen = Reading(lambda own, index: own.shard(index // 8), 192, scale=0), []
        dataset.shard = functools.lru_cache(limit)(lambda _: made(dataset.scale))
        loader = wrapped(DataLoader(dataset, 8, shuffle=True, generator=torch.Generator().manual_seed(0)))
        for dataset.scale in (0, 0, 1, 2, 3):
            seen += [batch.tolist() for batch in loader]
        return seen

    with forced(workers(3)) as outcome:
        assert run(wrap) == run(lambda loader: loader)
    assert outcome.guessed > 40


def test_the_queue_reads_no_cached_result_ahead_of_the_loops_edit():
    meta = functools.cache(lambda _: [0])
    for number in range(40):
        meta(number)
    labels = []
    with forced(QUEUE):
        for index, label in enumerate(wrap(DataLoader(Reading(lambda _, index: meta(index)[0]), None))):
            labels.append(label)
            time.sleep(0.002)
            meta(index + 1)[0] = 1
    assert labels == [0] + 39 * [1]


def test_loading_that_edits_a_cached_result_does_so_once():
    def read(_, index):
        if index > 20:
            tally(index % 2).append(index)
        return index

    tally = functools.cache(lambda _: [])
    with forced(workers(2)):
        assert list(wrap(DataLoader(Reading(read), None))) == list(range(40))
    assert tally(0) == list(range(22, 40, 2))
