"""Each sample of webdataset's stages draws under a seed of its own, so that several workers can share them."""

import random

import numpy as np
import pytest
import torch
import webdataset as wds
from torch.utils.data import DataLoader

from autotune import wrap
from tests.datasets import seed_everything
from tests.guess.forcing import forced, workers
from tests.guess.test_streams import simulated_clock, work  # noqa: F401

SAMPLES = 64


class Augment:
    def __init__(self):
        self.own = np.random.default_rng(0)

    def __call__(self, number):
        work()
        tries = [torch.rand(1).item() for _ in range(random.randrange(1, 4))]
        return number, tries[-1], random.random(), np.random.randn(), self.own.random()


def thinned_at_random(samples):
    for sample in samples:
        if random.random() < 0.8:
            yield sample


def run(change, *earlier_stages, seed=0):
    """Return the rows of two epochs."""
    seed_everything(seed)
    stream = wds.DataPipeline(lambda: range(SAMPLES), *earlier_stages, wds.map(Augment()))
    loader = change(DataLoader(stream, 4, collate_fn=list))
    return [row for _ in range(2) for batch in loader for row in batch]


def plain(*earlier_stages):
    return run(lambda loader: loader, *earlier_stages)


def tuned(schedule, *earlier_stages, seed=0):
    with forced(schedule) as outcome:
        return run(wrap, *earlier_stages, seed=seed), outcome


def test_a_seeded_run_repeats_whatever_is_tuned(new_job):
    untuned, _ = tuned({0: None})
    for schedule in (workers(3), {0: None, 5: workers(1), 12: workers(2), 25: None}):
        new_job()
        rows, outcome = tuned(schedule)
        assert rows == untuned
        assert (outcome.guessed > 50, outcome.findings) == (True, [])


def test_the_order_is_the_plain_runs_and_no_samples_epochs_or_seeds_share_draws():
    rows, other_rows = tuned({0: None})[0], tuned({0: None}, seed=1)[0]
    assert [row[0] for row in rows] == [row[0] for row in plain()]
    assert len({draw for row in rows for draw in row[1:]}) == 4 * len(rows)
    assert {row[1:4] for row in rows}.isdisjoint(row[1:4] for row in other_rows)


def test_a_generator_that_also_chooses_the_samples_keeps_the_plain_runs_draws():
    rows, outcome = tuned(workers(2), thinned_at_random)
    assert [(row[0], row[2]) for row in rows] == [(row[0], row[2]) for row in plain(thinned_at_random)]
    assert outcome.kinds == ["stage_draws"]


@pytest.mark.parametrize("count", [1, 2])
def test_a_job_that_asks_for_determinism_gets_the_plain_runs_draws(monkeypatch, count):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    rows, outcome = tuned(workers(count))
    assert rows == plain()
    assert outcome.guessed > 50
