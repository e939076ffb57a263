import multiprocessing
import os
import sys
from pathlib import Path

import pytest
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader

from autotune.errors import AutotuneError
from autotune.search.workloads.build import build_workload, checked_pair

WORKLOAD = """
from torch.utils.data import DataLoader
from sibling import VALUE

class Numbers:
    reads = 0
    def __len__(self):
        return 1
    def __getitem__(self, index):
        self.reads += 1
        return VALUE

def build():
    return DataLoader(Numbers()), abs
"""


def write(path, content=WORKLOAD):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding="utf-8")
    path.with_name("sibling.py").write_text("VALUE = 7\n")


@pytest.mark.parametrize("method", sorted({"spawn", "forkserver"} & set(multiprocessing.get_all_start_methods())))
def test_fresh_workers_can_import_any_file_and_leave_no_bytecode(method):
    names = ["plain.py", "my train-é.py", "train.v2.py", "random.py", "numpy.py", "__main__.py", "shadowed.py"]
    datasets = []
    for number, name in enumerate(names):
        write(f"folder {number}/{name}")
        if name == "shadowed.py":
            write(f"folder {number}/shadowed/__init__.py", "")
        datasets.append(build_workload(f"folder {number}/{name}:build", None)[0].dataset)
    datasets.append(build_workload("demo", None)[0].dataset)
    loader = DataLoader(
        ConcatDataset(datasets),
        batch_size=None,
        sampler=range(8),
        num_workers=1,
        multiprocessing_context=method,
        timeout=120,
    )
    *numbers, (image, _) = loader
    assert numbers == [7] * len(names)
    assert image.shape == (3, 64, 64)
    assert not list(Path().rglob("__pycache__"))
    assert not hasattr(sys.modules["random"], "Numbers")


def test_a_module_is_found_in_the_current_folder_and_no_sample_is_loaded():
    write("project/__init__.py", "")
    write("project/train.py", WORKLOAD.replace("from sibling", "from .sibling"))
    loader, step = build_workload("project.train:build", None)
    assert (loader.dataset.reads, step) == (0, abs)


def test_a_file_sees_none_of_our_arguments_and_is_not_run_as_a_script():
    sys.argv.append("--budget")
    write(
        "train.py",
        "\ufeffimport argparse\nargparse.ArgumentParser().parse_args()\nassert __name__ != '__main__'" + WORKLOAD,
    )
    assert len(build_workload(f"{os.path.abspath('train.py')}:build", None)[0]) == 1


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("import json\ndef build():\n    json.loads('')", r"train.py, line 3:\n  JSONDecodeError"),
        ("\nimport absent_package", r"train.py, line 2:\n  ModuleNotFoundError"),
        ("import sys\nsys.exit(2)", r"(?s)line 2.*__main__"),
        ("from . import sibling", "PACKAGE.MODULE:build"),
        ("def build(config): pass", "callable with no arguments"),
        ("def make(): pass", "no function `build`.*It defines: make"),
        ("def build(): pass", "returned None"),
    ],
)
def test_a_fault_in_the_file_is_named_with_its_line(content, words):
    write("train.py", content)
    with pytest.raises(AutotuneError, match=words):
        build_workload("train.py:build", None)


def test_a_missing_submodule_is_named():
    with pytest.raises(AutotuneError, match=r"json.absent:build failed:\n.*No module named 'json.absent'"):
        build_workload("json.absent:build", None)


def generator_step(batch):
    yield batch


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (DataLoader([1, 2]), "returned one DataLoader"),
        ((DataLoader([1]), abs, abs), "returned 3 values"),
        ((abs, DataLoader([1])), "Swap them"),
        (([1], abs), "one list as its loader"),
        ((DataLoader([1]), 0.5), "one float as its step"),
        ((DataLoader([1]), generator_step), "trains nothing"),
        ((DataLoader([1], batch_size=2, drop_last=True), abs), "no batches"),
    ],
)
def test_a_wrong_return_value_is_explained(value, words):
    with pytest.raises(AutotuneError, match=words):
        checked_pair(value)


def test_loaders_without_a_length_are_accepted():
    for loader in (DataLoader(ChainDataset([])), DataLoader([1], sampler=iter([0]))):
        assert checked_pair([loader, abs]) == (loader, abs)
