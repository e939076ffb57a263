"""What the releases wrote, with only its paths made relative. Add files; never change or remove one."""

import json
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from autotune import load_profile
from autotune.cli.main import cli
from autotune.job.live import remembered
from autotune.profile.edits import edited_answers
from autotune.report.answers import format_rate
from autotune.tuning.settings import Settings

HERE = Path(__file__).parent
PROFILES = sorted(path.relative_to(HERE).as_posix() for path in HERE.glob("*/*.yaml"))
RUNS = {
    "kept.json": Settings(),
    "workers.json": Settings(4, 2, stock=False),
    "capped.json": Settings(2, 2, stock=False, cap_native_threads=True),
}


def said(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return " ".join(result.output.split())


def leaves(node, path=()):
    if isinstance(node, dict) and node:
        return {place: leaf for key, inner in node.items() for place, leaf in leaves(inner, (*path, key)).items()}
    return {path: node}


@pytest.mark.parametrize("name", PROFILES)
def test_a_stored_profile_opens_whole_and_survives_saving(name, tmp_path):
    profile = load_profile(HERE / name)
    assert leaves(yaml.safe_load((HERE / name).read_bytes())).items() <= leaves(profile.to_dict()).items()
    assert edited_answers(profile) == (["pipeline"] if name == "first/edited.yaml" else [])
    profile.save(tmp_path / "again.yaml")
    assert load_profile(tmp_path / "again.yaml") == profile


@pytest.mark.parametrize("name", PROFILES)
@pytest.mark.filterwarnings("ignore:This profile was made for another machine")
def test_a_stored_profile_shows_its_findings_and_exports_its_workers(name):
    profile, shown = load_profile(HERE / name), said("show", HERE / name)
    evidence = profile.evidence
    findings = [line for key in ("advice", "notes", "unchecked", "costly_lines") for line in evidence.get(key, [])]
    findings += [row["cause"] for key in ("faults", "rejections") for row in evidence.get(key, [])]
    findings += [evidence[key] for key in ("ended_because", "unreliable_because") if key in evidence]
    findings += [format_rate(evidence[key]["batches_per_second"]) for key in ("baseline", "ceiling") if key in evidence]
    assert [line for line in findings if line not in shown] == []
    assert ("as fast as yours" in shown) == (evidence.get("verdict") == "faster" and "edited" not in name)
    assert f"num_workers={profile.loader['num_workers']}" in said("export", HERE / name, "--for", "pytorch")


def test_the_first_releases_unconfirmed_search_says_why_it_ended():
    assert "Give it more --budget" in said("show", HERE / "first" / "unconfirmed.yaml")


@pytest.mark.parametrize("name", RUNS)
def test_a_remembered_run_is_recalled(name):
    file = HERE / "second" / "runs" / name
    recalled = remembered.recall(file, Settings())
    assert (recalled.settings, recalled.period) == (RUNS[name], json.loads(file.read_bytes())["seconds_a_batch"])
    assert not remembered.has_deadlocked(file)


def test_a_remembered_run_is_looked_for_under_the_name_that_it_was_given(monkeypatch):
    for name, value in {"platform.system": "Linux", "platform.machine": "x86_64", "os.cpu_count": 8}.items():
        monkeypatch.setattr(name, lambda value=value: value)
    loader = ("713df078", "Slow", 240, 4, 60, Settings().key, None)
    assert remembered.file_for("state", "train.py", loader, False, 1) == Path("state", "runs", "7e0d0775696df8d8.json")
