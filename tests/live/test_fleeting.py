"""Loops that make a new dataset for every brief pass."""

import random

import pytest
import torch
from torch.utils.data import DataLoader

from autotune import wrap
from autotune.job.iterator import LoaderIterator
from autotune.job.live import fleeting, job
from tests.guess.forcing import forced
from tests.guess.reading import Reading


def are_ours(datasets):
    """Return for each pass whether its iterator was ours."""
    kinds = []
    with forced(None):
        for dataset in datasets:
            batches = iter(wrap(DataLoader(dataset, None)))
            assert len(list(batches)) == len(dataset)
            kinds.append(isinstance(batches, LoaderIterator))
    return kinds


@pytest.fixture(autouse=True)
def every_pass_is_brief(monkeypatch):
    monkeypatch.setattr(fleeting, "_MOST_PASS_SECONDS", 600)


def test_after_a_few_they_are_left_to_torch_and_still_timed():
    assert are_ours(Reading(length=3) for _ in range(12)) == [True] * 8 + [False] * 4
    (tuner,) = job.current()._tuners.values()
    assert tuner.stopwatch.batches == 36


def test_a_dataset_that_comes_again_is_tuned():
    last = Reading(length=3)
    assert are_ours([*(Reading(length=3) for _ in range(10)), last, last, last])[-3:] == [False, True, True]


def test_passes_that_take_long_are_tuned(monkeypatch):
    monkeypatch.setattr(fleeting, "_MOST_PASS_SECONDS", 0)
    assert all(are_ours(Reading(length=3) for _ in range(12)))


def test_datasets_that_draw_keep_their_seeds():
    assert all(are_ours(Reading(lambda *_: random.random(), length=3) for _ in range(12)))


@pytest.mark.parametrize("draw", [random.random, lambda: torch.rand(1).item()])
def test_a_later_dataset_that_draws_gets_the_same_numbers_on_a_fast_machine_and_a_slow_one(monkeypatch, draw):
    def numbers(most_pass_seconds):
        monkeypatch.setattr(fleeting, "_MOST_PASS_SECONDS", most_pass_seconds)
        random.seed(0)
        torch.manual_seed(0)
        datasets = [*(Reading(length=3) for _ in range(10)), *(Reading(lambda *_: draw(), length=3) for _ in range(3))]
        with forced(None):
            return [list(wrap(DataLoader(dataset, None))) for dataset in datasets]

    assert numbers(600) == numbers(0)
