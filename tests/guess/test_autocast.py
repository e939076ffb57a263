"""Autocast keeps its casts of weights in one cache for the process. An edit through `.data` does not reach it."""

import time

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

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


class Labelling(IterableDataset):
    """From its thirtieth sample it stays under autocast, where the teacher's cast is kept."""

    def __init__(self):
        self.teacher = torch.nn.Linear(2, 2)

    def label(self, index):
        time.sleep(0.003)
        return self.teacher(torch.full((2,), index / 7)).float().tolist()

    def __iter__(self):
        yield from map(self.label, range(30))
        with torch.autocast("cpu"):
            yield from map(self.label, range(30, 90))


def test_a_stream_that_enters_autocast_late_labels_as_in_the_plain_run():
    def run(tuned):
        torch.manual_seed(0)
        stream, seen = Labelling(), []
        for label in tuned(DataLoader(stream, None)):
            seen.append(label)
            if len(seen) == 45:
                stream.teacher.weight.data.add_(1)
        return seen

    plain = run(lambda loader: loader)
    with forced(workers(2)) as outcome:
        assert run(wrap) == plain
    assert outcome.guessed > 5
