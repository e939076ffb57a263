"""Autocast keeps its casts of weights in one cache for the process. An edit through `.data` does not reach it."""

import time

import pytest
import torch
from torch.utils.data import DataLoader

from autotune import wrap
from tests.guess.forcing import QUEUE, forced, workers
from tests.guess.reading import Reading


def teacher_labels(tuned, *, labels_in_loader, steps_a_block):
    torch.manual_seed(0)
    teacher, seen = torch.nn.Linear(2, 2), []

    @torch.no_grad()
    def label(_, index):
        return teacher(torch.full((2,), index / 7)).float()

    batches = iter(tuned(DataLoader(Reading(label if labels_in_loader else lambda _, index: index), None)))
    while len(seen) < 40:
        with torch.autocast("cpu"):
            for _ in range(steps_a_block):
                batch = next(batches)
                seen.append((batch if labels_in_loader else label(None, batch)).tolist())
                if len(seen) == 12:
                    teacher.weight.data.add_(1)
                time.sleep(0.002)
    return seen


@pytest.mark.parametrize("settings", [QUEUE, workers(2)], ids=["queue", "workers"])
@pytest.mark.parametrize("steps_a_block", [20, 40])
@pytest.mark.parametrize("labels_in_loader", [False, True])
def test_a_teacher_that_is_edited_under_autocast_labels_as_in_the_plain_run(settings, steps_a_block, labels_in_loader):
    job = {"labels_in_loader": labels_in_loader, "steps_a_block": steps_a_block}
    plain = teacher_labels(lambda loader: loader, **job)
    with forced(settings) as outcome:
        assert teacher_labels(wrap, **job) == plain
    assert labels_in_loader or outcome.guessed > 25
