"""A batch that holds the dataset's own record must not get a copy, even of a frozen one."""

import functools
from dataclasses import dataclass

import pytest
from torch.utils.data import DataLoader

from autotune import wrap
from autotune.job.live import job
from tests.guess.forcing import forced, workers
from tests.guess.reading import Reading


@dataclass(frozen=True)
class Frozen:
    label: object


@dataclass(frozen=True, slots=True)
class FrozenSlots:
    label: object


@dataclass(slots=True)
class Slots:
    label: object


@dataclass(frozen=True, eq=False)
class ByIdentity:
    label: object


class Subclass(Frozen):
    """It takes attributes of its own."""


@dataclass(frozen=True)
class Remembering(Frozen):
    @functools.cached_property
    def visits(self):
        return []


def run(make, count=40):
    records = [make(index) for index in range(count)]
    with forced(workers(2)) as outcome:
        dataset = Reading(lambda self, index: self.records[index], records=records)
        batches = list(wrap(DataLoader(dataset, None)))
    assert batches == records[:40]
    return outcome, all(batch is record for batch, record in zip(batches, records, strict=False))


@pytest.mark.parametrize("kind", [Frozen, FrozenSlots])
def test_an_edit_of_a_frozen_record_reaches_the_dataset(kind):
    dataset = Reading(lambda self, index: self.records[index], records=[kind(index) for index in range(40)])
    with forced(workers(2)):
        for record in wrap(DataLoader(dataset, None)):
            object.__setattr__(record, "label", -1)
    assert dataset.records == [kind(-1)] * 40


@pytest.mark.parametrize("make", [Slots, ByIdentity, Subclass, Remembering, lambda index: Frozen([index])])
def test_other_records_arrive_themselves(make):
    outcome, are_the_datasets = run(make)
    assert (are_the_datasets, outcome.kinds[0]) == (True, "batch_is_the_datasets")


def test_a_loader_whose_every_batch_holds_a_record_is_not_tried_again_and_again():
    dataset = Reading(lambda self, index: self.records[index], 900, records=[Slots(index) for index in range(900)])
    with forced(workers(2)):
        list(wrap(DataLoader(dataset, None)))
    (tuner,) = job.current()._tuners.values()
    assert tuner.starts.count == 2


def test_the_cause_names_the_record_and_not_one_of_its_slots():
    outcome, _ = run(Slots)
    assert "] itself" in outcome.findings[0].cause
