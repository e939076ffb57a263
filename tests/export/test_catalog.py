import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.errors import AutotuneError
from autotune.export.catalog import TRAINER_NAMES, find_trainer
from autotune.profile.model import Profile
from autotune.tuning.settings import Settings

SETTINGS = st.builds(
    Settings().updated,
    num_workers=st.integers(0, 300),
    prefetch_factor=st.integers(1, 8),
    pin_memory=st.booleans(),
    persistent_workers=st.booleans(),
)


@given(st.sampled_from(TRAINER_NAMES), SETTINGS)
def test_constrained_settings_are_valid_and_stay_as_they_are(name, settings):
    constrain = find_trainer(name).constrain
    once = constrain(settings)
    assert constrain(once) == once
    assert Profile(loader=once.section()).loader["num_workers"] >= 0


@given(SETTINGS)
def test_pytorch_runs_any_stock_setting(settings):
    assert find_trainer("pytorch").constrain(settings) == settings


@pytest.mark.parametrize(
    ("name", "asked", "runs"),
    [
        ("ltx-trainer", Settings(1, 8, False, False), Settings(1, 2, True, True)),
        ("ltx-trainer", Settings(0, None, True, False), Settings()),
        ("timm", Settings(), Settings(1, 2, False, True)),
        ("axolotl", Settings(2, 4, True, True), Settings(2, 4, True, False)),
        ("sd-scripts", Settings(4096, 4, True, True), Settings(os.cpu_count(), 2, False, True)),
    ],
)
def test_fixed_behaviour_is_held_fixed(name, asked, runs):
    assert find_trainer(name).constrain(asked) == runs


def test_only_sam_rfi_has_a_cache_budget():
    assert [name for name in TRAINER_NAMES if find_trainer(name).can_cache] == ["sam-rfi"]


def test_names_are_found_however_they_are_capitalised():
    assert find_trainer("LLaMA_Factory").name == "llama-factory"


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(AutotuneError, match="Did you mean axolotl"):
        find_trainer("axolotol")


def test_ultralytics_shares_the_cores_among_the_gpus(monkeypatch, export):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr("autotune.export.description._gpu_count", lambda: 4)
    assert find_trainer("ultralytics").constrain(Settings(12)).num_workers == 4
    assert find_trainer("sd-scripts").constrain(Settings(12)).num_workers == 12
    with pytest.warns(UserWarning, match="another machine"):
        result = export("--for", "ultralytics", machine={"cores": 16, "gpus": [{"name": "x"}] * 4})
    assert "fewer than 6" in result.stderr


@pytest.mark.parametrize("deepspeed", ["true", "false"])
def test_sd_scripts_is_said_to_ignore_the_count_under_deepspeed(export, config, deepspeed):
    path = config(f"network_module = 'x'\n[speed]\ndeepspeed = {deepspeed}\n", ".toml")
    assert ("uses one worker" in export("--into", path).output) == (deepspeed == "true")
