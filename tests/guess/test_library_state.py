"""State that a library or the file system keeps for loading, and that the loop changes."""

import csv
import functools
import io
import linecache
import logging
import mimetypes
import os
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from autotune import seccomp, wrap
from autotune.guess.guessers import GuessersStandby
from tests.cache.fixtures import settle
from tests.datasets import Numbers
from tests.guess.forcing import forced, workers
from tests.guess.reading import Reading


class Lines(Numbers):
    def __init__(self, path):
        self.length, self.path = 24, str(path)

    def __getitem__(self, index):
        return linecache.getline(self.path, index + 1).strip()


@pytest.mark.parametrize("forget", [linecache.clearcache, linecache.checkcache])
@pytest.mark.parametrize(
    ("own_workers", "settings"), [(0, workers(2)), (1, workers(2)), (2, workers(2, persistent_workers=True))]
)
def test_labels_that_linecache_reads_anew_reach_the_next_epoch(tmp_path, forget, own_workers, settings):
    loader, seen = wrap(DataLoader(Lines(tmp_path / "labels"), None, num_workers=own_workers)), []
    with forced(settings) as outcome:
        for epoch in range(6):
            (tmp_path / "labels").write_text(24 * f"{epoch}\n")
            forget()
            settle()
            seen.append(set(loader))
    assert seen == [{str(epoch)} for epoch in range(6)]
    assert (outcome.kinds, outcome.guessed > 0) == ([], True)


def test_lines_that_linecache_was_not_told_to_forget_stay_as_they_were(tmp_path):
    loader, seen = wrap(DataLoader(Lines(tmp_path / "labels"), None)), []
    with forced(workers(2)) as outcome:
        for epoch in range(4):
            (tmp_path / "labels").write_text(24 * f"{epoch}\n")
            settle()
            seen += loader
    assert (set(seen), outcome.guessed > 60) == ({"0"}, True)


def test_a_log_level_that_is_set_between_epochs_is_no_wrong_guess(request):
    logger = logging.getLogger("between epochs")
    request.addfinalizer(lambda: logger.setLevel(logging.NOTSET))
    loader = wrap(DataLoader(Reading(lambda *_: logging.getLogger("between epochs").isEnabledFor(logging.INFO)), None))
    with forced(workers(2)) as outcome:
        for level in 2 * (logging.INFO, logging.ERROR):
            logger.setLevel(level)
            assert set(loader) == {level == logging.INFO}
    assert outcome.guessed == 4 * 40 - 3  # all but probation and the rehearsal


def rewrite(dataset, _patch):
    dataset.file.seek(0)
    dataset.file.write(b"b")


def contrast(own, _index):
    return int(own.clahe.apply(np.random.default_rng(0).integers(0, 60, (128, 128), "uint8")).sum())


CHANGES = {
    "a file in memory": (lambda own, _: own.file.getvalue(), rewrite),
    "a file in memory, through a view": (
        lambda own, _: own.file.getvalue(),
        lambda dataset, _: dataset.file.getbuffer().__setitem__(0, 0),
    ),
    "an OpenCV parameter": (contrast, lambda dataset, _: dataset.clahe.setClipLimit(8)),
    "an OpenCV pair": (contrast, lambda dataset, _: dataset.clahe.setTilesGridSize((2, 2))),
    "sys.argv": (lambda *_: sys.argv[-1], lambda _, patch: patch.setattr(sys, "argv", ["changed"])),
    "mimetypes": (
        lambda *_: str(mimetypes.guess_type("a.tif")[0]),
        lambda _, patch: patch.setitem(mimetypes.types_map, ".tif", "image/changed"),
    ),
}


@pytest.mark.parametrize(("read", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_reaches_the_very_next_batch(monkeypatch, read, change):
    dataset, seen = Reading(read, file=io.BytesIO(b"a"), clahe=cv2.createCLAHE(1) if read is contrast else None), []
    with forced(workers(2)) as outcome:
        for sample in wrap(DataLoader(dataset, None)):
            seen.append(sample)
            if len(seen) == 20:
                change(dataset, monkeypatch)
    assert seen[0] != seen[-1]
    assert (seen, outcome.guessed > 25) == (20 * seen[:1] + 20 * seen[-1:], True)


def test_a_parameter_that_a_rare_sample_sets_holds_for_the_later_ones():
    def read(own, index):
        if index % 13 == 12:
            own.clahe.setClipLimit(1 + index // 13 * 4)
        return contrast(own, index)

    def run(wrapped):
        return list(wrapped(DataLoader(Reading(read, 60, clahe=cv2.createCLAHE(1)), None)))

    with forced(workers(2)):
        assert run(wrap) == run(iter)


def type_of_a_tif(*_):
    return mimetypes.guess_type("a.tif")[0]


def test_what_a_package_keeps_under_a_private_name_reaches_spawned_workers(monkeypatch):
    monkeypatch.setattr("autotune.loading.recipe.Recipe.start_method", lambda *_: "spawn")
    mimetypes.init()
    seen = []
    with forced(workers(1)) as outcome:
        for sample in wrap(DataLoader(Reading(type_of_a_tif), None)):
            seen.append(sample)
            if len(seen) == 20:
                monkeypatch.setitem(mimetypes.types_map, ".tif", "image/changed")
    assert (seen, outcome.guessed > 25) == (20 * ["image/tiff"] + 20 * ["image/changed"], True)


def drawn_through_the_view(own, index):
    own.view[: index % 13 // 12] = 1
    total = float(own.canvas.sum())
    own.view[:] = 0
    return total


VIEWS = {
    "a row of an array": (np.zeros, lambda canvas: canvas[1]),
    "a column of an array": (np.zeros, lambda canvas: canvas[::-1, 3]),
    "an array of a tensor": (torch.zeros, lambda canvas: canvas.numpy()[1]),
    "a tensor of an array": (np.zeros, lambda canvas: torch.from_numpy(canvas[1])),
    "a row of a tensor": (torch.zeros, lambda canvas: canvas[1]),
}


def test_what_shares_memory_in_the_trainer_does_so_in_a_spawned_worker(monkeypatch):
    monkeypatch.setattr("autotune.loading.recipe.Recipe.start_method", lambda *_: "spawn")
    standby = GuessersStandby.shared()  # keeps the worker warm
    for name, (make, view) in VIEWS.items():
        loader = DataLoader(Reading(drawn_through_the_view, canvas=(canvas := make((2, 8))), view=view(canvas)), None)
        with forced(workers(1)) as outcome:
            assert list(wrap(loader)) == list(loader), name
        assert outcome.guessed > 30, name
    del standby


def length_of_a_field(own, index):
    try:
        return len(next(csv.reader(["x" * (200_000 if index % 13 == 12 else int(own.lengths[index]))]))[0])
    except csv.Error:
        return -1


@pytest.mark.parametrize("limit", [10**6, csv.field_size_limit()])
def test_a_spawned_worker_that_lacks_a_native_setting_delivers_no_rare_sample(monkeypatch, request, limit):
    monkeypatch.setattr("autotune.loading.recipe.Recipe.start_method", lambda *_: "spawn")
    request.addfinalizer(functools.partial(csv.field_size_limit, usual := csv.field_size_limit(limit)))
    loader = DataLoader(Reading(length_of_a_field, lengths=torch.arange(1, 41)), None)
    expected = list(loader)
    with forced(workers(1)) as outcome:
        assert list(wrap(loader)) == expected
    assert (outcome.guessed > 30) == (limit == usual)


@pytest.mark.skipif(not seccomp.is_available(), reason="Python tells nobody that it has read a link")
@pytest.mark.parametrize("resolved", [os.path.realpath, Path.resolve, lambda path: path.parent.readlink() / path.name])
def test_a_link_that_loading_resolves_may_be_pointed_elsewhere(tmp_path, resolved):
    for version in "ab":
        (tmp_path / version).mkdir()
        (tmp_path / version / "label").write_text(version)
    (link := tmp_path / "current").symlink_to(tmp_path / "a")
    settle()
    seen = []
    with forced(workers(2, prefetch_factor=8)) as outcome:
        for sample in wrap(DataLoader(Reading(lambda *_: Path(resolved(link / "label")).read_text()), None)):
            seen.append(sample)
            if len(seen) == 20:
                settle()
                link.unlink()
                link.symlink_to(tmp_path / "b")
    assert ("".join(seen), outcome.guessed > 25) == (20 * "a" + 20 * "b", True)
