"""Stand-ins relieve the user's own workers and hand back to them. Each must go on from what the other has written."""

import os
import random

import numpy as np
import pytest
from torch.utils.data import DataLoader

from autotune import wrap
from tests.guess.forcing import forced, workers
from tests.guess.reading import Reading

LARGE, HUGE = 190_000, 2_000_000  # numbers of 8 bytes
THERE_AND_BACK = {0: None, 8: workers(4), 30: None}


def both(make, schedule=THERE_AND_BACK, epochs=1, **options):
    """Return the plain run's samples, the tuned run's, and how many of those were guessed."""

    def run(change):
        loader = change(DataLoader(make(), None, num_workers=2, collate_fn=np.asarray, **options))
        return [sample.tolist() for _ in range(epochs) for sample in loader]

    plain = run(lambda loader: loader)
    with forced(schedule) as outcome:
        return plain, run(wrap), outcome.guessed


def replaces_a_bad_row(dataset, index):
    middle = len(dataset.rows) // 2
    if index == 3:
        dataset.rows[middle] = 7
    return dataset.rows[middle] * (index > 20)


def mixes_with_an_earlier_sample(dataset, index):
    middle = len(dataset.rows) // 2
    if index > 18:
        dataset.rows[middle + index] = index
    return dataset.rows[middle + index - 2]


@pytest.mark.parametrize("read", [replaces_a_bad_row, mixes_with_an_earlier_sample])
@pytest.mark.parametrize("size", [LARGE, HUGE])
def test_a_write_to_an_array_of_any_size_is_not_lost(read, size):
    plain, tuned, _ = both(lambda: Reading(read, rows=np.ones(size)))
    assert tuned == plain


def test_a_write_to_an_array_that_the_worker_has_made_itself_is_not_lost():
    def init(_):
        dataset.rows = np.ones(HUGE)

    dataset = Reading(replaces_a_bad_row)
    plain, tuned, _ = both(lambda: dataset, worker_init_fn=init)
    assert tuned == plain


def skips_a_shard_with_a_bad_sample(dataset, index):
    if index == 3:
        dataset.bad.add(index % 4)
    return -1 if index > 20 and index % 4 in dataset.bad else index


def counts_its_failures(dataset, index):
    if index == 3:
        dataset.failed.append(index)
    return len(dataset.failed) * (index > 20)


def takes_a_spare_for_a_bad_sample(dataset, index):
    if index == 3:
        return dataset.spares.pop()
    return dataset.spares[-1] * (index > 20)


def pairs_with_the_first_of_its_class(dataset, index):
    if index in (3, 23):
        return dataset.anchors.setdefault("rare", np.full(2, index))
    return index


def meets_a_class_late(dataset, index):
    if index in (23, 25, 39):
        return dataset.anchors.setdefault("rare", np.full(2, index))
    return index


def falls_back_on_the_last_good_sample(dataset, index):
    if index not in (26, 27):
        dataset.last = (index, index)
    return dataset.last


def falls_back_on_the_last_good_index(dataset, index):
    if index not in (15, 16):
        dataset.last = index
    return dataset.last


@pytest.mark.parametrize(
    "read",
    [
        skips_a_shard_with_a_bad_sample,
        counts_its_failures,
        takes_a_spare_for_a_bad_sample,
        pairs_with_the_first_of_its_class,
        meets_a_class_late,
        falls_back_on_the_last_good_sample,
        falls_back_on_the_last_good_index,
    ],
)
def test_what_one_worker_has_noted_reaches_the_one_that_goes_on(read):
    plain, tuned, _ = both(lambda: Reading(read, bad=set(), failed=[], spares=[1, 2, 3], anchors={}, last=None))
    assert tuned == plain


def test_a_crop_that_persistent_workers_draw_once_stays_the_same():
    def read(dataset, index):
        if index not in dataset.crops:
            dataset.crops[index] = np.full(2, random.random())
        return dataset.crops[index]

    _, tuned, guessed = both(lambda: Reading(read, crops={}), {0: None, 8: workers(4)}, 2, persistent_workers=True)
    assert tuned[:40] == tuned[40:]
    assert guessed


def remembers_each_sample(dataset, index):
    return dataset.kept.setdefault(index, np.full(2, dataset.rows[index]))


def remembers_each_shard(dataset, index):
    return dataset.kept.setdefault(f"shard {index // 8}", np.full(2, index // 8))


def lists_its_failures(dataset, index):
    if index == 3:
        dataset.failed.append(index)
    return dataset.rows[index]


def sets_itself_up(dataset, index):
    if dataset.pid != os.getpid():
        dataset.pid, dataset.scale = os.getpid(), 2
    return dataset.scale * index


@pytest.mark.parametrize("read", [remembers_each_sample, remembers_each_shard, lists_its_failures, sets_itself_up])
def test_workers_are_added_despite_memos_logs_and_large_arrays(read):
    plain, tuned, guessed = both(
        lambda: Reading(read, pid=None, kept={}, failed=[], rows=np.arange(HUGE)), {0: None, 8: workers(4)}
    )
    assert tuned == plain
    assert guessed > 20
