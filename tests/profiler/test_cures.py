"""Each loader here has one cause of slowness, or looks as if it had."""

import gzip
import os
import subprocess
import sys
import threading

import cv2
import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import tensor as to_tensor

from autotune.findings.finding import KINDS
from autotune.profiler import causes, work
from autotune.profiler.line_profile import LineProfile
from autotune.profiler.source import Source
from autotune.profiler.work import Site

NOISE = np.random.default_rng(0).integers(0, 16, (16, 256, 256, 3), dtype="u1")
NUMBERS = [0.5] * 200_000


def cures_of(load):
    """By kind, after enough looks that a busy machine cannot tip them."""
    load()
    lines = LineProfile(share_of_job=1000)
    while sum(tally.seen_seconds for _, tally in lines.loading.tallies(1)) < 0.25:
        lines.loading.call(load)
    return {cure.kind: cure for cure in lines.cures()}


def test_a_seek_in_gzip_is_told_from_reading_it_whole(tmp_path):
    (path := tmp_path / "scan.gz").write_bytes(gzip.compress(NOISE.tobytes(), 1))

    def one_slice():
        with gzip.open(path) as file:
            file.seek(NOISE.nbytes - 10)

    (cure,) = cures_of(one_slice).values()
    assert cure.kind == "inflates_to_seek"
    assert cure.where.endswith(f"test_cures.py:{one_slice.__code__.co_firstlineno + 2}")
    assert list(cures_of(lambda: gzip.decompress(path.read_bytes()))) == ["inflates"]


@pytest.mark.skipif(sys.platform != "linux", reason="waiting is told from computing only there")
def test_gzip_is_not_blamed_for_waiting_on_its_file():
    def from_slow_storage():
        reading, writing = os.pipe()
        threading.Timer(0.03, os.close, [writing]).start()
        with open(reading, "rb") as file:
            gzip.GzipFile(fileobj=file).read()

    assert cures_of(from_slow_storage) == {}


@pytest.mark.parametrize(
    ("storage", "index", "expected"),
    [
        ({"chunks": NOISE.shape, "compression": "gzip"}, 3, ["hdf5_chunks_too_large"]),
        ({"chunks": NOISE.shape, "compression": "gzip"}, np.s_[..., 0], ["hdf5_chunks_too_large"]),
        ({"chunks": (2, 256, 256, 3), "compression": "gzip"}, np.s_[2:10], ["hdf5_is_compressed"]),
        ({}, np.s_[:, ::2, ::2, 0], []),
    ],
    ids=["one frame", "one channel", "chunks that fit", "contiguous"],
)
def test_hdf5_is_judged_by_its_chunks_and_the_read(tmp_path, storage, index, expected):
    with h5py.File(tmp_path / "runs.h5", "w") as file:
        file.create_dataset("frames", data=NOISE, **storage)

    def load():
        with h5py.File(tmp_path / "runs.h5", rdcc_nbytes=0) as file:
            return file["frames"][index]

    assert list(cures_of(load)) == expected


def test_pandas_rows_and_a_child_program_are_named():
    table = pd.DataFrame({"label": range(200), "name": ["cat"] * 200})
    assert cures_of(lambda: [table.iloc[at] for at in range(200)])["takes_pandas_rows"].library == "pandas"
    large = pd.DataFrame({"name": np.arange(100_000).astype(str).astype(object)})
    assert "searches_a_table" in cures_of(lambda: large[large.name == "7"])
    assert list(cures_of(lambda: subprocess.run([sys.executable, "-Sc", ""], check=True))) == ["runs_a_program"]


def test_torch_tensor_is_named_under_any_name_but_not_for_its_argument_or_a_namesake():
    def renamed():
        for _ in range(5):
            to_tensor(NUMBERS)

    def for_its_argument():
        for _ in range(5):
            torch.tensor(np.array(NUMBERS).size)

    def namesake(tensor=np.array):
        for _ in range(5):
            tensor(NUMBERS)

    assert list(cures_of(renamed)) == ["copies_into_tensor"]
    assert cures_of(for_its_argument) == cures_of(namesake) == {}


@pytest.mark.parametrize(
    ("lines", "is_a_list"),
    [
        ("torch.tensor(self.rows[at])", False),
        ("row = self.rows[at]\n torch.tensor(row)", False),
        ("for row in [first, second]:\n  torch.tensor(row)", False),
        ("rows = []\n rows = np.stack(rows)\n torch.tensor(rows)", False),
        ("rows, at = [], 0\n rows = torch.tensor(rows)", True),
        ("torch.tensor([row for row in rows])", True),
        ("torch.tensor(row.tolist())", True),
    ],
)
def test_a_list_is_blamed_only_where_the_source_shows_one(tmp_path, lines, is_a_list):
    (path := tmp_path / "data.py").write_text(text := f"import torch\ndef load(self):\n {lines}")
    site = Site(str(path), text.count("\n") + 1, (text.count("\n") + 1, len(text.splitlines()[-1])))
    assert ("list" in KINDS[causes.cause_of(work.Work(site)).kind].cause) == is_a_list


def test_seeking_is_advised_only_where_a_video_is_decoded_without_it(tmp_path):
    writer = cv2.VideoWriter(path := str(tmp_path / "clip.mp4"), cv2.VideoWriter_fourcc(*"mp4v"), 24, (256, 256))
    for frame in [*NOISE] * 3:
        writer.write(frame * 16)
    writer.release()

    def clip(first, count):
        video = cv2.VideoCapture(path)
        if first:
            video.set(cv2.CAP_PROP_POS_FRAMES, first)
        for _ in range(count):
            video.read()

    assert list(cures_of(lambda: clip(0, 48))) == ["decodes_video"]
    assert list(cures_of(lambda: clip(35, 4))) == ["seeks_in_video"]


def test_a_column_is_called_dropped_only_if_the_line_drops_it():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"photo": [Image.fromarray(one) for one in NOISE], "action": range(16)})

    def in_two_steps():
        rows = table[:]
        return rows["action"]

    def all_of_it():
        rows = table[:]
        return rows["action"], rows

    assert cures_of(lambda: table[:]["action"])["drops_columns"].detail == "['action']"
    assert "drops_columns" in cures_of(in_two_steps)
    assert list(cures_of(lambda: table[:]["photo"])) == list(cures_of(all_of_it)) == ["decodes_pictures"]


SOURCE = """import av, cv2 as opencv
class Clips:
    def __init__(self, early):
        self.video = opencv.VideoCapture(early) if early else None
    def load(self, path, file):
        self.video = opencv.VideoCapture(path)
        self.video.grab()
        file.read()
        with av.open(path) as container:
            for frame in container.decode(video=0):
                frame.to_ndarray()
        path = path.strip()
"""


@pytest.mark.parametrize(
    ("line", "callee"),
    [
        (7, "cv2.VideoCapture.grab"),
        (8, ""),
        (10, "av.open.decode"),
        (11, "av.open.decode.to_ndarray"),
        (12, ""),
        (99, ""),
    ],
)
def test_a_native_call_is_traced_to_its_import(line, callee):
    assert Source(SOURCE).callee(Site("", line, None)) == callee


def test_every_cause_has_its_words():
    assert {*work._KINDS, *causes._CALLS, *causes.MAY_WAIT} <= set(KINDS)
