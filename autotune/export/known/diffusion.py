"""Trainers of image and video generators."""

from dataclasses import replace

from autotune.errors import AutotuneError
from autotune.export.description import Caveat, Config, Places, Trainer
from autotune.export.keypath import KeyPath, has, value_at

_LOADER_READING_PROCESSES = ("sd_trainer", "diffusion_trainer", "ui_trainer")
# Not the model's path or the count of steps, which diffusers' scripts name alike.
_KOHYA_SIGNS = {"network_module", "max_data_loader_n_workers", "save_model_as", "save_precision", "enable_bucket"}
_KOHYA_SIGNS_BESIDE_A_MODEL = {"max_train_epochs", "dataset_config", "output_name", "optimizer_type", "xformers"}


def _processes(config: Config) -> list[object]:
    processes = value_at(config, "config", "process")
    if not isinstance(processes, list):
        return []
    return processes


def _every_dataset(trainer: Trainer, config: Config) -> Places:
    # Each loader obeys the first dataset of its group, and users reorder datasets.
    sections: list[KeyPath] = [
        ("config", "process", process_index, "datasets", index)
        for process_index, process in enumerate(_processes(config))
        if isinstance(datasets := value_at(process, "datasets"), list)
        for index in range(len(datasets))
    ]
    if not sections:
        raise AutotuneError("it has no `config.process[].datasets`, where ai-toolkit keeps these keys. Add a dataset.")
    return trainer.places_under(*sections)


AI_TOOLKIT = Trainer(
    name="ai-toolkit",
    formats=("YAML", "JSON"),
    recognises=lambda config: "job" in config and isinstance(value_at(config, "config", "process"), list),
    keys={"num_workers": "num_workers", "prefetch_factor": "prefetch_factor", "pin_memory": "pin_memory"},
    locate=_every_dataset,
    defaults={"num_workers": 2, "prefetch_factor": 2},
    fixed={"persistent_workers": True},
    pinning_is_inert=True,
    paste_where="Add this to every entry of `config.process[].datasets`",
    caveats=(
        Caveat(
            "`pin_memory` probably does nothing: ai-toolkit 0.12.26 ignores it, and its batches cannot be pinned.",
            lambda values, _: bool(values.get("pin_memory")),
        ),
        Caveat(
            "On Windows and macOS, builds from before 2026-07-29 may ignore `num_workers` and use none.",
            lambda values, _: bool(values.get("num_workers")),
        ),
        Caveat(
            "The VAE, ESRGAN and some slider processes fix their own worker count; there these keys do nothing.",
            lambda _, config: any(value_at(one, "type") not in _LOADER_READING_PROCESSES for one in _processes(config)),
        ),
    ),
)

LTX_TRAINER = Trainer(
    name="ltx-trainer",
    aliases=("ltx",),
    recognises=lambda config: has(config, "data.preprocessed_data_root"),
    keys={"num_workers": "num_dataloader_workers"},
    section=("data",),
    rejects_unknown_keys=True,
    defaults={"num_workers": 2},
    fixed={"prefetch_factor": 2, "persistent_workers": True},
    pins_with_workers=True,
)


def _flattened(config: Config) -> dict[str, KeyPath]:
    """Return where kohya's scripts take each key from: first-level tables are merged, and the last one wins."""
    found: dict[str, KeyPath] = {}
    for name, value in config.items():
        if isinstance(value, dict):
            found.update({key: (name, key) for key in value})
        else:
            found[name] = (name,)
    return found


def _where_they_are(trainer: Trainer, config: Config) -> Places:
    found = _flattened(config)
    neighbours = (*trainer.keys.values(), "max_train_epochs", "max_train_steps", "train_batch_size")
    section = next((found[key][:-1] for key in neighbours if key in found), ())
    return {setting: [found.get(key, (*section, key))] for setting, key in trainer.keys.items()}


def _is_kohyas(config: Config) -> bool:
    keys = _flattened(config).keys()
    return bool(keys & _KOHYA_SIGNS or ("pretrained_model_name_or_path" in keys and keys & _KOHYA_SIGNS_BESIDE_A_MODEL))


def _may_use_deepspeed(config: Config) -> bool:
    return not config or value_at(config, *_flattened(config).get("deepspeed", ("deepspeed",))) is True


SD_SCRIPTS = Trainer(
    name="sd-scripts",
    aliases=("kohya",),
    formats=("TOML",),
    recognises=_is_kohyas,
    keys={"num_workers": "max_data_loader_n_workers", "persistent_workers": "persistent_data_loader_workers"},
    locate=_where_they_are,
    defaults={"num_workers": 8, "persistent_workers": False},
    fixed={"prefetch_factor": 2, "pin_memory": False},
    caps_workers_at="cores",
    paste_as="TOML",
    paste_where="Put this in the --config_file, not the dataset config",
    caveats=(
        Caveat(
            "With `--deepspeed`, sd-scripts uses one worker whatever `max_data_loader_n_workers` says.",
            lambda values, config: values.get("num_workers", 1) != 1 and _may_use_deepspeed(config),
        ),
    ),
)

MUSUBI_TUNER = replace(
    SD_SCRIPTS,
    name="musubi-tuner",
    aliases=("musubi",),
    recognises=lambda config: "dit" in _flattened(config),
    outranks=("sd-scripts",),
    caveats=(),
)
