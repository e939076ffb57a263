"""Several loaders in one job, on a simulated GPU and clock."""

import re

import pytest
from torch.utils.data import DataLoader

from autotune import wrap
from autotune.job.live import job
from tests.guess.forcing import forced
from tests.live.test_device_clock import STEP, closing_report, gpu, report_of  # noqa: F401


def tuners():
    return list(job.current()._tuners.values())


def made_on_one_line(count, **options):
    return [wrap(DataLoader(range(20), **options)) for _ in range(count)]


@pytest.mark.parametrize(("side_by_side", "batches"), [(True, [40, 40, 40]), (False, [120])])
def test_like_loaders_get_a_tuner_each_only_if_they_are_read_side_by_side(side_by_side, batches):
    loaders = made_on_one_line(3)
    for _ in range(2):
        if side_by_side:
            list(zip(*loaders, strict=True))
        else:
            list(map(list, loaders))
    assert [one.stopwatch.batches for one in tuners()] == batches


@pytest.mark.parametrize(("own_workers", "is_zipped", "saved"), [(1, True, 5), (0, True, 8), (1, False, 8)])
def test_waits_that_the_users_workers_would_have_shared_are_saved_once(gpu, own_workers, is_zipped, saved):  # noqa: F811
    first = wrap(DataLoader(range(20), num_workers=own_workers))
    second = wrap(DataLoader(range(21), num_workers=own_workers))
    with forced(None):
        for _ in zip(first, second, strict=False) if is_zipped else (one for each in (first, second) for one in each):
            gpu.step(STEP, "2")
    for tuner, seconds in zip(tuners(), (3, 5), strict=True):
        savings = tuner.controller.savings
        savings._seconds = savings._waiting_seconds = seconds
        savings.tuned.batches, tuner.controller.has_changed = 20, True
    assert float(re.search(r"saved about ([\d.]+) s", closing_report(gpu))[1]) == saved


def test_the_time_between_epochs_is_part_of_the_time(gpu, new_job):  # noqa: F811
    new_job(watch=True)
    for _ in range(10):
        report_of(gpu, 0.1, "0", batches=10)
        gpu.sleep(2.5)
    assert closing_report(gpu).startswith("The GPU waited for data 27% of the time.")
