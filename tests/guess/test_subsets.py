"""A loop that makes a new subset, and a loader for it, in every round."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset

from autotune import Profile, wrap
from autotune.job.live import job
from autotune.job.live.obstacles import why_it_waits
from tests.guess.forcing import forced, workers
from tests.guess.reading import Reading
from tests.live.fixtures import clock  # noqa: F401


class Client(Dataset):
    def __init__(self, data, rows, **more):
        vars(self).update(more, data=data, rows=rows)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.data[self.rows[index]]


def rounds(make, count=4):
    """Return each round's samples, and how many of all were loaded the user's way."""
    with forced(workers(2)) as outcome:
        seen = [[int(one) for one in wrap(DataLoader(make(range(at, at + 10)), None))] for at in range(count)]
    return seen, 10 * count - outcome.guessed


@pytest.mark.parametrize("indices", [list, np.array, torch.tensor, lambda rows: rows])
@pytest.mark.parametrize("subset", [Subset, Client, lambda data, rows: Subset(Client(data, rows), range(10))])
def test_only_the_first_subset_of_a_dataset_is_on_probation(subset, indices):
    data = Reading(lambda _, index: int(index))
    assert rounds(lambda rows: subset(data, indices(rows))) == ([list(range(at, at + 10)) for at in range(4)], 3)


def test_a_subset_of_another_dataset_or_with_settings_of_its_own_is_new():
    data = Reading()
    assert rounds(lambda rows: Subset(Reading(), rows))[1] == 4 * 3
    assert rounds(lambda rows: Client(data, rows, transform=abs))[1] == 4 * 3


def test_a_change_to_the_dataset_between_rounds_is_seen():
    data = Reading(lambda self, _: self.label, label=0)

    def relabelled(rows):
        data.label = rows[0]
        return Subset(data, rows)

    assert rounds(relabelled)[0] == [[label] * 10 for label in range(4)]


def test_subsets_of_many_lengths_share_a_tuner_unless_they_live_side_by_side_or_serve_another_purpose(new_job):
    data = Reading()

    def count_tuners(lengths, shuffles, keep):
        new_job()
        for length, shuffle in zip(lengths, shuffles, strict=True):
            loader = wrap(DataLoader(Subset(data, range(length)), None, shuffle=shuffle))
            keep(loader)
            list(loader)
        return len(job.current()._tuners)

    assert count_tuners([5, 6, 7], [True] * 3, id) == 1
    assert count_tuners([5, 6, 7], [True] * 3, [].append) == 3
    assert count_tuners([5, 6, 7], [True, False, True], id) == 2


@pytest.mark.usefixtures("clock")
def test_a_loop_that_takes_few_batches_from_each_iterator_is_told_so():
    loader = wrap(DataLoader(Reading(), None))
    assert [next(iter(loader)) for _ in range(30)] == [0] * 30
    (tuner,) = job.current()._tuners.values()
    assert why_it_waits(tuner).kind == "epochs_are_short"


class Itself(Dataset):
    def __init__(self):
        self.source = self

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index


@pytest.mark.parametrize("make", [Itself, lambda: Subset(Itself(), range(6))])
def test_a_dataset_that_refers_to_itself_loads_under_a_profile(make):
    assert list(wrap(DataLoader(make(), None), Profile(loader={"num_workers": 1}))) == list(range(6))


def test_a_list_of_tensors_or_arrays_is_data_and_no_indices():
    data = Reading()
    assert rounds(lambda rows: Client(data, rows, labels=[torch.zeros(2)]))[1] == 4 * 3
    assert rounds(lambda rows: Client(data, rows, labels=[np.zeros(2)]))[1] == 4 * 3
