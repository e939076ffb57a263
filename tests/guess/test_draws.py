"""Draws that were equal in the plain run stay equal, and those that differed stay different."""

import functools
import os
import random

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, get_worker_info

from autotune import wrap
from tests.datasets import Augmented, assert_same, next_draws, seed_everything
from tests.guess.forcing import forced, workers
from tests.guess.reading import Reading


def draws_of(loader):
    return [value for batch in loader for part in batch[1:] for value in part.flatten().tolist()]


def seed_by_rank(_):
    seed_everything((torch.initial_seed() + 1000 * int(os.environ["RANK"])) % 2**32)


@pytest.mark.parametrize(
    ("options", "are_equal"),
    [({}, True), ({"num_workers": 2}, True), ({"num_workers": 2, "worker_init_fn": seed_by_rank}, False)],
)
def test_ranks_that_tune_differently_draw_alike_just_where_they_would_have(monkeypatch, new_job, options, are_equal):
    drawn = []
    for rank, schedule in enumerate([{0: None, 9: workers(4)}, {0: workers(2, prefetch_factor=3)}]):
        monkeypatch.setenv("RANK", str(rank))
        new_job()
        seed_everything()
        with forced(schedule) as outcome:
            drawn.append(draws_of(wrap(DataLoader(Augmented(60), 2, shuffle=True, **options))))
        assert outcome.guessed
    assert drawn[0] == drawn[1] if are_equal else set(drawn[0]).isdisjoint(drawn[1])


def test_two_seeds_share_no_draws_though_the_loader_has_a_fixed_generator():
    drawn = []
    for seed in (1, 2):
        seed_everything(seed)
        with forced(workers(2)):
            drawn += draws_of(wrap(DataLoader(Augmented(24), 2, generator=torch.Generator().manual_seed(0))))
    assert len(set(drawn)) == len(drawn)


@pytest.mark.parametrize("draws_at", [range(40), [21, 30]], ids=["always", "seldom"])
def test_validation_that_is_seeded_before_each_pass_gets_the_same_masks(draws_at):
    loader = wrap(DataLoader(Reading(lambda _, index: np.random.rand() if index in draws_at else 0.0, 40), 2))
    passes = set()
    with forced(workers(2)) as outcome:
        for _ in range(3):
            np.random.seed(0)
            passes.add(tuple(torch.cat(list(loader)).tolist()))
    assert (len(passes), outcome.guessed > 0) == (1, True)


@pytest.mark.parametrize("way", ["seeded", "restored", "own generators"])
def test_paired_loaders_get_the_same_crops(way):
    def crop(self, _):
        return self.generator.random() if way == "own generators" else torch.rand(1).item()

    images, masks = (iter(wrap(DataLoader(Reading(crop, 40, generator=random.Random(3)), 2))) for _ in range(2))
    seen = []
    with forced(workers(2)):
        for step in range(20):
            torch.manual_seed(step) if way == "seeded" else torch.rand(100)
            state, image = torch.get_rng_state(), next(images)
            torch.set_rng_state(state)
            assert torch.equal(image, next(masks))
            seen += image.tolist()
    assert len(set(seen)) == 40


def test_a_native_generator_keeps_the_plain_runs_draws():
    def run(change):
        cv2.setRNGSeed(1)
        noisy = Reading(lambda _, index: cv2.randn(np.zeros(2), 0, 1) if index > 20 else np.zeros(2), 40)
        loader = change(DataLoader(noisy, 2))
        return [*loader, *loader]

    with forced(workers(2)) as outcome:
        assert_same(run(wrap), run(lambda loader: loader))
    assert outcome.kinds == ["draws_natively"]


@pytest.mark.parametrize("own_workers", [0, 1])
def test_a_job_that_asks_for_determinism_gets_the_plain_runs_draws(monkeypatch, own_workers):
    def run(change):
        seed_everything()
        return [(batch, next_draws()) for batch in change(DataLoader(Augmented(24), 2, num_workers=own_workers))]

    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with forced(workers(2)):
        assert_same(run(wrap), run(lambda loader: loader))


def test_a_generator_that_each_worker_makes_on_first_use_is_not_copied():
    def draw(self, _):
        self.generator = self.generator or np.random.default_rng(get_worker_info().seed)
        return self.generator.random()

    with forced(workers(4)):
        drawn = torch.cat(list(wrap(DataLoader(Reading(draw, 80, generator=None), 2, num_workers=2)))).tolist()
    assert len(set(drawn)) == 80


def test_each_of_many_joined_datasets_may_have_its_own_generator():
    def part(seed):
        return Reading(lambda self, _: self.own.random(), 2, own=random.Random(seed), pixels=np.zeros(50_000))

    loader = wrap(DataLoader(ConcatDataset(map(part, range(40))), None))
    with forced(workers(2)) as outcome:
        assert len({*loader, *loader}) == 160
    assert outcome.guessed > 70


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_generators_of_one_dataset_that_were_seeded_alike_may_each_draw_at_their_own_pace(new_job, make):
    def draw(self, index):
        return self.image.random(), self.mask.random(), self.noise.random() if index % 7 == 3 else 0.0

    runs = []
    for settings in (None, workers(2)):
        new_job()
        loader = wrap(DataLoader(Reading(draw, 60, image=make(5), mask=make(5), noise=make(5)), None))
        with forced(settings) as outcome:
            runs.append([*loader, *loader, *loader])
    images, masks, noise = zip(*runs[1], strict=True)
    assert (runs[0], images) == (runs[1], masks)
    assert (len(set(images)), len(set(noise) - {0})) == (180, 27)
    assert (outcome.kinds, outcome.guessed > 150) == ([], True)


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng])
@pytest.mark.parametrize("holder", ["a memo", "a dict with objects for keys"])
def test_generators_that_share_a_path_draw_apart(make, holder):
    keys = [object() for _ in range(3)]
    by_key, memo = {key: make(at) for at, key in enumerate(keys)}, functools.cache(lambda number: make(number))

    def draw(_, index):
        return (memo(index % 3) if holder == "a memo" else by_key[keys[index % 3]]).random()

    with forced(workers(2)):
        assert len(set(torch.cat(list(wrap(DataLoader(Reading(draw, 120), 4)))).tolist())) == 120


SEEDED = {
    "NumPy": (lambda seed: np.random.seed(seed), np.random.rand),
    "Python": (lambda seed: random.seed(seed), random.random),
    "torch": (lambda seed: torch.manual_seed(seed), lambda: torch.rand(1).item()),
}


@pytest.mark.parametrize(("seed", "draw"), SEEDED.values(), ids=SEEDED)
@pytest.mark.parametrize("in_every_sample", [False, True])
def test_a_dataset_that_seeds_itself_gives_the_plain_runs_draws_in_every_pass(seed, draw, in_every_sample):
    def read(_, index):
        if in_every_sample or index == 0:
            seed(index)
        return draw()

    loader = DataLoader(Reading(read), 2)
    plain = torch.cat(list(loader)).tolist()
    with forced(workers(2)) as outcome:
        tuned = wrap(loader)
        assert [torch.cat(list(tuned)).tolist() for _ in range(3)] == 3 * [plain]
    assert (outcome.guessed > 50) == in_every_sample
