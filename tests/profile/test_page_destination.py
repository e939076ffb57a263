import pytest
from click.testing import CliRunner

from autotune.cli.show import show

pytest.importorskip("matplotlib")


def write_page(tmp_path, name, workers=1):
    (tmp_path / "p.yaml").write_text(f"format: 1\nloader: {{num_workers: {workers}}}")
    return CliRunner().invoke(show, [str(tmp_path / "p.yaml"), "--html", str(tmp_path / name)])


@pytest.mark.parametrize(("name", "content"), [("train.py", "mine"), ("index.html", "<!doctype html><html>mine")])
def test_a_page_does_not_replace_another_kind_of_file(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert "not a page that autotune wrote" in str(write_page(tmp_path, name).exception)
    assert (tmp_path / name).read_text() == content


def test_a_page_replaces_an_earlier_one(tmp_path):
    for workers in (1, 7):
        assert write_page(tmp_path, "report.html", workers).exit_code == 0
    assert "num_workers=7" in (tmp_path / "report.html").read_text(encoding="utf-8")
