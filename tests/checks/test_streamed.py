import itertools
import os
import random

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from autotune.search.checks import streamed
from tests.checks.kinds import PERSISTENT, POOLED, QUEUE, WORKERS

FOUR = WORKERS.updated(num_workers=4)


class Stream(IterableDataset):
    def __init__(self, records, augmented=False):
        self.records, self.augmented = records, augmented

    def __iter__(self):
        info = get_worker_info()
        for record in self.records(*((info.id, info.num_workers) if info else (0, 1))):
            yield record + torch.rand(1) / 2 if self.augmented else record


def shuffled(seed=None):
    records = list(range(64))
    (random.Random(seed) if seed is not None else random).shuffle(records)
    return records


def unseeded_shuffle(records):
    return sorted(records, key=lambda record: os.urandom(4))


@pytest.fixture(autouse=True)
def endless_streams_are_given_up_soon(monkeypatch, request):
    if "endless" in request.node.name or "wrap_around" in request.node.name:
        monkeypatch.setattr(streamed, "WHOLE_STREAM_SECONDS", 0.05)


either_way = pytest.mark.parametrize("augmented", [False, True], ids=["plain", "augmented"])


@either_way
@pytest.mark.parametrize(
    "records",
    [
        lambda me, workers: range(me, 61, workers),
        lambda me, workers: unseeded_shuffle(range(me, 64, workers)),
        lambda me, workers: shuffled(7)[me::workers],
        lambda me, workers: [record % 3 for record in range(me, 61, workers)],
    ],
    ids=["finite", "shuffled by entropy", "shuffled alike", "equal samples"],
)
def test_a_correctly_sharded_stream_gets_its_workers(check, records, augmented):
    assert check(Stream(records, augmented), POOLED) is None


@either_way
@pytest.mark.parametrize(
    "records",
    [
        lambda me, workers: range(60),
        lambda me, workers: itertools.count(),
        lambda me, workers: shuffled(),
        lambda me, workers: shuffled()[me::workers],
        lambda me, workers: unseeded_shuffle(range(64)),
    ],
    ids=["finite", "endless", "shuffled", "shuffled differently, then split", "shuffled by entropy"],
)
def test_a_stream_that_repeats_in_its_workers_is_vetoed(check, records, augmented):
    veto = check(Stream(records, augmented), WORKERS)
    assert (veto.scope, veto.undecided, "repeat" in veto.cause) == ("this_many", False, True)


@pytest.mark.parametrize("shuffle", [shuffled, lambda: unseeded_shuffle(range(64))])
def test_a_stream_that_is_split_after_its_shuffle_is_not_told_to_split(check, shuffle):
    assert check(Stream(lambda me, workers: list(shuffle())[me::workers]), WORKERS).kind == "shares_overlap"


def test_one_worker_or_the_queue_cannot_repeat_anything(check):
    stream = Stream(lambda me, workers: range(60))
    assert check(stream, WORKERS.updated(num_workers=1)) is None
    assert check(stream, QUEUE) is None


def test_the_users_own_workers_are_found_to_repeat(check):
    assert "repeat" in check(Stream(lambda me, workers: range(60)), FOUR, own=FOUR).cause


def test_fewer_shards_than_workers_caps_the_workers(check):
    stream = Stream(lambda me, workers: [100 * shard + n for shard in range(2)[me::workers] for n in range(32)])
    assert check(stream, WORKERS) is None
    assert check(stream, FOUR).detail("most_workers") == 2


def test_shards_that_wrap_around_are_vetoed(check):
    stream = Stream(lambda me, workers: itertools.count(me % 2, min(workers, 2)))
    assert check(stream, WORKERS).kind == "stream_too_long"
    assert "only 2 shards" in check(stream, FOUR).cause


def test_sharding_that_drops_the_remainder_is_vetoed(check):
    stream = Stream(lambda me, workers: range(me * (61 // workers), (me + 1) * (61 // workers)))
    assert "60 of 61" in check(stream, WORKERS).cause


def test_an_endless_stream_cannot_be_shown_to_keep_its_samples(check):
    veto = check(Stream(lambda me, workers: itertools.count(me, workers)), WORKERS)
    assert (veto.kind, veto.undecided) == ("stream_too_long", True)


def test_a_stream_that_repeats_only_late_is_vetoed(check):
    stream = Stream(lambda me, workers: [*range(me, 4000, workers), *range(4000, 4008)])
    assert check(stream, WORKERS).kind == "unsharded"


def test_an_epoch_that_each_worker_ends_by_its_own_count_would_grow(check):
    assert check(Stream(lambda me, workers: range(100 * me, 100 * me + 40)), WORKERS).kind == "longer_epoch"


@pytest.mark.parametrize(("drop_last", "batches"), [(False, 16), (True, 14)])
def test_the_remainders_of_several_workers_change_the_number_of_batches(check, drop_last, batches):
    veto = check(Stream(lambda me, workers: range(me, 60, workers)), WORKERS, drop_last=drop_last)
    assert (veto.detail("batches"), veto.detail("expected")) == (batches, 15)


def test_an_endless_random_stream_could_not_be_verified(check):
    assert check(Stream(lambda me, workers: iter(random.random, None)), WORKERS).undecided


class CountsItsEpochs(IterableDataset):
    passes = 0

    def __iter__(self):
        info = get_worker_info()
        self.passes += 1
        return iter(shuffled(self.passes)[info.id :: info.num_workers] if info else shuffled(self.passes))


def test_restarting_workers_would_freeze_a_stream_that_counts_its_own_epochs(check):
    assert check(CountsItsEpochs(), WORKERS).scope == "persistence"
    assert check(CountsItsEpochs(), PERSISTENT) is None
