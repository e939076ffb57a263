"""Exports, read by the libraries that the trainers read them with.

The large ones are imported late, since every test process would carry them into each of its forks.
"""

import pytest
import toml
import torch
from hydra import compose, initialize_config_dir

from tests.export.lookalikes import LOADER, LOOKALIKES

NO_WORKERS = {"num_workers": 0, "prefetch_factor": None, "pin_memory": False, "persistent_workers": False}
with_and_without_workers = pytest.mark.parametrize("loader", [LOADER, NO_WORKERS], ids=["workers", "none"])
pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args parameter", "ignore:(?s).*[dD]eprecat")


def settings_of(holder, prefix=""):
    return {key: getattr(holder, prefix + key) for key in LOADER}


def lightning_data(arguments):
    from tests.export.lightning_cli import datamodule

    return datamodule(arguments)


@with_and_without_workers
@pytest.mark.parametrize("suffix", [".yaml", ".json"])
def test_a_real_trainers_loader_shows_the_exported_values(export, config, tmp_path, monkeypatch, loader, suffix):
    from transformers import HfArgumentParser, Trainer, TrainingArguments

    monkeypatch.chdir(tmp_path)
    old = {"output_dir": '"out"', "dataloader_num_workers": 2, "dataloader_prefetch_factor": 8}
    lines = [f'"{key}": {value}' for key, value in old.items()]
    path = config("\n".join(lines) if suffix == ".yaml" else "{" + ", ".join(lines) + "}", suffix)
    export("--into", path, loader=loader)
    parser = HfArgumentParser(TrainingArguments)
    (arguments,) = parser.parse_yaml_file(path) if suffix == ".yaml" else parser.parse_json_file(path)
    trainer = Trainer(model=torch.nn.Linear(1, 1), args=arguments, train_dataset=[{"input": [0.0]}] * 8)
    assert settings_of(trainer.get_train_dataloader().base_dataloader) == loader


@with_and_without_workers
def test_hugging_face_parses_the_printed_flags(export, loader):
    from transformers import HfArgumentParser, TrainingArguments

    flags = export("--for", "hf-trainer", loader=loader).stdout.split()
    (arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(flags, look_for_args_file=False)
    assert settings_of(arguments, "dataloader_") == loader


@with_and_without_workers
def test_lightning_cli_loads_the_edited_file(export, config, loader):
    path = config("trainer: {max_epochs: 1}\ndata:\n  num_workers: 2\n  prefetch_factor: 8\n  persistent_workers: on\n")
    export("--into", path, "--key", "pin_memory=data.pin_memory", loader=loader)
    assert settings_of(lightning_data(["--config", str(path)]).hparams) == loader


@with_and_without_workers
def test_lightning_cli_parses_the_printed_flags(export, loader):
    flags = export("--for", "lightning-cli", loader=loader).stdout.split()
    assert settings_of(lightning_data(flags).hparams) == loader


@with_and_without_workers
@pytest.mark.parametrize("name", ["sd-scripts", "musubi-tuner"])
def test_kohyas_toml_reader_sees_the_values(export, config, name, loader):
    path = config(LOOKALIKES[name].before, ".toml")
    export("--into", path, loader=loader)
    flat = {}
    for key, value in toml.load(path).items():
        flat.update(value if isinstance(value, dict) else {key: value})
    assert flat["max_data_loader_n_workers"] == loader["num_workers"]
    assert flat["persistent_data_loader_workers"] is loader["persistent_workers"]


@with_and_without_workers
def test_hydra_applies_the_printed_overrides(export, tmp_path, loader):
    (tmp_path / "train.yaml").write_text("data:\n" + "".join(f"  {key}: 1\n" for key in LOADER))
    with initialize_config_dir(str(tmp_path), version_base=None):
        assert dict(compose("train", export("--for", "hydra", loader=loader).stdout.split()).data) == loader
