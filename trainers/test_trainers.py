"""Each trainer's job under `run`, `run --exact` and a search, against the plain job."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import pytest

import autotune
from trainers import data
from trainers.conftest import launch


class Trainer(NamedTuple):
    write_data: Callable[[Path], None]
    kept_because: str | None = None  # from the reason that `run` gives for keeping the worker count
    is_reseeded: bool = False  # it draws random numbers while loading, and is more than timed
    search: Literal["adds workers", "may add some"] = "adds workers"
    refused_because: str | None = None  # by a search


TRAINERS = {
    "ultralytics": Trainer(data.boxes, "deterministic mode", search="may add some"),
    "monai": Trainer(data.volumes, is_reseeded=True),
    "mmengine": Trainer(data.pictures, is_reseeded=True),
    "fastai": Trainer(data.pictures, "is not a torch DataLoader", refused_because="is not a torch DataLoader"),
    "trl": Trainer(data.texts),
    "sentence_transformers": Trainer(data.texts),
    "webdataset": Trainer(data.tar_shards),
    "litdata": Trainer(data.chunks, refused_because="is stateful"),
    "torchdata": Trainer(data.pictures),
    "pyg": Trainer(data.graphs),
}


@pytest.fixture(scope="module", params=TRAINERS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def source(name, tmp_path_factory):
    TRAINERS[name].write_data(folder := tmp_path_factory.mktemp(f"{name}_data"))
    return folder


def with_data(source, folder):
    shutil.copytree(source, folder / "data")
    return folder


@pytest.fixture(scope="module")
def trained(name, source, tmp_path_factory):
    return with_data(source, tmp_path_factory.mktemp(f"{name}_plain") / "job")


@pytest.fixture(scope="module")
def plain(name, trained):
    return launch(name, trained)


def test_run_trains_on_the_same_data_and_tunes_what_it_may(name, source, plain, tmp_path):
    trainer = TRAINERS[name]
    run = launch(name, with_data(source, tmp_path / "first"), "run")
    assert run.files == plain.files
    assert "waiting for the loader" in run.output
    if trainer.kept_because:
        assert trainer.kept_because in run.output
    else:  # Whether what it tries is faster depends on the machine.
        assert "starting and stopping" in run.output or " now uses " in run.output
        assert "back to your settings:" not in run.output
    if trainer.is_reseeded:
        assert {**run.result, "weights": None} == {**plain.result, "weights": None}
        # This one starts from what the first found, so its settings change at other batches.
        assert launch(name, with_data(source, tmp_path / "second"), "run").result == run.result
    else:
        assert run.result == plain.result


def test_exact_gives_the_plain_jobs_weights(name, source, plain, tmp_path):
    exact = launch(name, with_data(source, tmp_path / "job"), "run", "--exact")
    assert (exact.result, exact.files) == (plain.result, plain.files)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_search_keeps_an_earlier_runs_files_and_its_profile_trains(name, source, trained, plain, tmp_path):
    trainer, before, path = TRAINERS[name], contents(trained), str(tmp_path / "profile.yaml")
    is_refused = trainer.refused_because is not None
    search = launch(name, trained, "search", "--budget", "400", "--out", path, epochs=100, exit_code=int(is_refused))
    assert contents(trained) == before
    if is_refused:
        assert trainer.refused_because in search.output
        return
    if trainer.search == "adds workers":
        assert autotune.load_profile(path).loader["num_workers"] > 0
    applied = launch(name, with_data(source, tmp_path / "applied"), "run", "--profile", path)
    assert {**applied.result, "weights": None} == {**plain.result, "weights": None}
