import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner

from autotune.cli.main import cli
from autotune.profile.model import Profile
from autotune.report.page import render_page


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "mine.yaml"
    Profile(loader={"num_workers": 2}).save(path)
    return path


def show(*arguments):
    return CliRunner().invoke(cli, ["show", *map(str, arguments)])


def test_the_page_holds_the_verdict_three_charts_and_the_rejections_and_loads_nothing(searched):
    page = render_page(searched(), "mine.yaml")
    parsed = Parsed(page)
    assert parsed.tags.count("svg") == 3
    assert {"ceiling", "pooled workers", "recommended pipeline"} <= set(parsed.texts)
    assert "3.00x as fast" in page
    assert "Raise --shm-size." in page
    assert {link.removeprefix("#") for link in parsed.links} <= set(re.findall(r' id="([^"]+)"', page))


def test_users_text_is_neither_html_nor_mathtext(searched):
    text = r"<script>$\bad{x$ & 猫"
    profile = searched({"name": text}, ms_per_batch={text: 1}, notes=[text], faults=[text], trials=[])
    parsed = Parsed(render_page(profile, text))
    assert "script" not in parsed.tags
    assert parsed.texts.count(text) == 3


def test_trials_that_make_no_sense_are_left_out_of_the_charts(searched):
    trials = [7, {"workers": "2"}, {"workers": 1, "batches_per_second": 5, "slowest": 9, "family": [], "ram_gb": "?"}]
    parsed = Parsed(render_page(searched(trials=trials, ms_per_batch=[1], ceiling=3), "mine.yaml"))
    assert parsed.tags.count("svg") == 1
    assert "other" in parsed.texts


def test_a_hand_written_profile_gets_a_page_too(saved, tmp_path):
    assert show(saved, "--html", tmp_path / "new" / "page.html").exit_code == 0
    assert "num_workers=2" in (tmp_path / "new" / "page.html").read_text(encoding="utf-8")


def test_the_page_never_replaces_the_profile(saved, tmp_path):
    before = saved.read_bytes()
    (tmp_path / "alias.html").hardlink_to(saved)
    for target in (saved, tmp_path / "alias.html"):
        result = show(saved, "--html", target)
        assert (result.exit_code, saved.read_bytes()) == (1, before)
        assert "is the profile itself" in result.output


def test_without_matplotlib_the_install_command_is_given(saved, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "autotune.report.charts", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.style", None)
    result = show(saved, "--html", tmp_path / "page.html")
    assert result.exit_code == 1
    assert 'pip install "autotune-dataloader[html]"' in result.output
    assert not (tmp_path / "page.html").exists()


def test_show_loads_neither_torch_nor_matplotlib(saved):
    command = [sys.executable, "-X", "importtime", "-m", "autotune", "show", saved]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "num_workers=2" in result.stdout
    assert not re.search(r"\| +(torch|matplotlib)$", result.stderr, re.MULTILINE)


def test_a_runs_timeline_is_drawn_with_its_changes_and_without_rows_that_make_no_sense():
    stretches = [{"seconds": 3600 * hour, "idle": 0.5, "workers": hour} for hour in (3, 1, 2)]
    stretches += [7, {"seconds": -1, "idle": 0, "workers": 1}, {"seconds": 9, "idle": "much", "workers": 1}]
    changes = [{"seconds": 90, "setting": "<b>2 workers"}, {"setting": "undated"}]
    profile = Profile(evidence={"timeline": {"stretches": stretches, "changes": changes}})
    parsed = Parsed(render_page(profile, "mine.yaml"))
    assert {"waiting for data", "workers", "RAM (GB)", "hours"} <= set(parsed.texts)
    assert [text for text in parsed.texts if text.startswith("Change ")] == ["Change 1, after 90.0 s: <b>2 workers"]
    assert "<svg" not in render_page(Profile(evidence={"timeline": {"stretches": "none"}}), "mine.yaml")
