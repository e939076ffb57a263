import pytest

from autotune.export.catalog import TRAINER_NAMES

PYTHON = "num_workers=6, prefetch_factor=3, pin_memory=True, persistent_workers=True"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytorch", PYTHON),
        ("ultralytics", "workers=6"),
        ("timm", "workers: 6\npin_mem: true"),
        ("ltx-trainer", "data:\n  num_dataloader_workers: 6"),
        ("gigl", "trainerConfig:\n  trainerArgs:\n    sampling_workers_per_process: '6'"),
        ("sd-scripts", "max_data_loader_n_workers = 6\npersistent_data_loader_workers = true"),
    ],
)
def test_standard_output_holds_only_what_to_paste(export, name, text):
    assert export("--for", name).stdout == text + "\n"


@pytest.mark.parametrize("name", TRAINER_NAMES)
def test_every_trainer_has_something_to_paste_with_and_without_workers(export, name):
    assert "6" in export("--for", name).stdout
    assert "true" not in export("--for", name, loader={"num_workers": 0, "pin_memory": False}).stdout.lower()


def test_a_further_loaders_settings_are_told_but_not_mixed_in(export):
    validation = {"loader": {"num_workers": 3}, "workload": {"loader": "train.py:9"}}
    done = export(workload={"other_loaders": {"validation": validation}})
    assert (done.stdout, "loader at train.py:9. Give it 3 workers" in done.stderr) == (PYTHON + "\n", True)


def test_the_default_is_the_trainer_that_was_searched_for_or_else_pytorch(export):
    assert export().stdout == PYTHON + "\n"
    assert export(workload={"trainer": "ultralytics"}).stdout == "workers=6\n"


def test_the_start_method_is_a_dataloader_argument_and_a_gap_elsewhere(export):
    options = {"start_method": "spawn"}
    assert "multiprocessing_context='spawn'" in export(options=options).stdout
    assert "- start_method: spawn" in export("--for", "timm", options=options).stderr


def test_gigl_gets_the_queue_argument_with_its_caveat(export):
    result = export("--for", "gigl", pipeline={"collation_queue_size": 3})
    assert "background_collation_queue_size=3" in result.stdout
    assert "TypeError" in result.stderr


def test_a_preset_is_said_to_be_unmeasured(export):
    result = export("--for", "sam-rfi", evidence={"measured": False, "advice_cache_ram_gb": 40})
    assert "data_cache_ram_gb: 40" in result.stdout
    assert "not measured" in result.stderr


def test_a_profile_from_other_hardware_is_warned_about(export):
    with pytest.warns(UserWarning, match="another machine"):
        export(machine={"cores": 100_000})


def test_a_profile_without_loader_settings_is_refused(export):
    result = export(loader={}, pipeline={"num_workers": 2})
    assert (result.exit_code, result.stdout) == (1, "")
    assert "no `loader` settings" in result.stderr


def test_the_default_follows_the_profiles_command(export):
    assert export(workload={"command": ["yolo", "train"]}).stdout == "workers=6\n"
