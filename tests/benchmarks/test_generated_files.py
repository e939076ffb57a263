"""The files that a workload writes on first use."""

import pytest

from benchmarks.workloads.support import data_folder


@pytest.fixture(autouse=True)
def empty_temporary_folder(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def test_a_rank_that_finishes_writing_second_uses_the_files_of_the_first():
    def be_overtaken(draft):
        (draft / "second").touch()
        data_folder("photos", lambda other: (other / "first").touch())

    folder = data_folder("photos", be_overtaken)
    assert (list(folder.parent.iterdir()), list(folder.iterdir())) == ([folder], [folder / "first"])


def test_a_failure_to_write_is_raised_and_leaves_nothing(tmp_path):
    with pytest.raises(FileNotFoundError):
        data_folder("photos", lambda draft: (draft / "absent" / "file").touch())
    assert list(tmp_path.glob("*/*")) == []
