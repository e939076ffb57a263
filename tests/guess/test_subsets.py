"""A loop that makes a new subset, and a loader for it, in every round."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset

from autotune import wrap
from tests.guess.forcing import forced, workers
from tests.guess.reading import Reading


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
