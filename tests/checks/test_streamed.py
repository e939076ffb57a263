import itertools
import random

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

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
    records = list(range(60))
    (random.Random(seed) if seed is not None else random).shuffle(records)
    return records


either_way = pytest.mark.parametrize("augmented", [False, True], ids=["plain", "augmented"])


@either_way
@pytest.mark.parametrize(
    "records",
    [
        lambda me, workers: range(me, 61, workers),
        lambda me, workers: itertools.count(me, workers),
        lambda me, workers: shuffled(7)[me::workers],
        lambda me, workers: [record % 3 for record in range(me, 61, workers)],
    ],
    ids=["finite", "endless", "shuffled alike", "equal samples"],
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
    ],
    ids=["finite", "endless", "shuffled", "shuffled differently, then split"],
)
def test_a_stream_that_repeats_in_its_workers_is_vetoed(check, records, augmented):
    veto = check(Stream(records, augmented), WORKERS)
    assert (veto.scope, veto.undecided, "repeat" in veto.cause) == ("this_many", False, True)


def test_one_worker_or_the_queue_cannot_repeat_anything(check):
    stream = Stream(lambda me, workers: range(60))
    assert check(stream, WORKERS.updated(num_workers=1)) is None
    assert check(stream, QUEUE) is None


def test_the_users_own_workers_are_found_to_repeat(check):
    assert "repeat" in check(Stream(lambda me, workers: range(60)), FOUR, own=FOUR).cause


def test_fewer_shards_than_workers_caps_the_workers(check):
    stream = Stream(lambda me, workers: [100 * shard + n for shard in range(2)[me::workers] for n in range(30)])
    assert check(stream, WORKERS) is None
    assert check(stream, FOUR).detail("most_workers") == 2


def test_shards_that_wrap_around_are_vetoed(check):
    stream = Stream(lambda me, workers: itertools.count(me % 2, min(workers, 2)))
    assert check(stream, WORKERS) is None
    assert "only 2 shards" in check(stream, FOUR).cause


def test_sharding_that_drops_the_remainder_is_vetoed(check):
    stream = Stream(lambda me, workers: range(me * (61 // workers), (me + 1) * (61 // workers)))
    assert "60 of 61" in check(stream, WORKERS).cause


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
