"""Frameworks in which the user's own code names the keys."""

from dataclasses import replace

from autotune.errors import AutotuneError
from autotune.export.description import Caveat, Config, Places, Trainer
from autotune.export.discovery import training_places
from autotune.export.keypath import MISSING, KeyPath, has, value_at
from autotune.tuning.settings import LOADER_KEYS

_TORCH_NAMES = {key: key for key in LOADER_KEYS}


def _is_lightning_cli(config: object) -> bool:
    # Hydra projects and NeMo have a `trainer` too, for Lightning's Trainer without its command line.
    is_hydra = has(config, "defaults", "hydra", "trainer._target_", "data._target_", "model._target_")
    return has(config, "trainer") and has(config, "data", "model.class_path") and not is_hydra


def _keys_already_there(trainer: Trainer, config: Config) -> Places:
    """The data module's signature decides which keys are valid, and the file is our only evidence of it."""
    roots: list[KeyPath] = [("data",), ("fit", "data")]
    sections: list[KeyPath] = [(*root, *inner) for root in roots for inner in ((), ("init_args",), ("dict_kwargs",))]
    places = {
        setting: present
        for setting, paths in trainer.places_under(*sections).items()
        if (present := [path for path in paths if value_at(config, *path) is not MISSING])
    }
    if isinstance(elsewhere := config.get("data"), str) and elsewhere.endswith((".yaml", ".yml", ".json")):
        raise AutotuneError(f"its data settings are in another file, {elsewhere!r}. Export into that one.")
    if "num_workers" in places:
        return places
    return training_places(config)


LIGHTNING_CLI = Trainer(
    name="lightning-cli",
    aliases=("lightning",),
    formats=("YAML", "JSON"),
    recognises=lambda config: _is_lightning_cli(config) or _is_lightning_cli(config.get("fit")),
    keys=_TORCH_NAMES,
    section=("data",),
    locate=_keys_already_there,
    types_are_unknown=True,
    paste_as="flags",
    paste_where="Add to the training command those that your data module takes",
    caveats=(
        Caveat(
            "With no workers, your data module must not ask for prefetching or persistence by itself.",
            lambda values, _: values.get("num_workers") == 0,
        ),
    ),
)

PYTORCH = Trainer(
    name="pytorch",
    aliases=("torch",),
    formats=("YAML", "JSON", "TOML"),
    keys=_TORCH_NAMES,
    locate=lambda trainer, config: training_places(config),
    types_are_unknown=True,
    paste_as="python",
    paste_where="Pass these to your training DataLoader",
)

UNDESCRIBED = replace(PYTORCH, name="your trainer", aliases=())

MMENGINE = Trainer(
    name="mmengine",
    formats=("YAML", "JSON"),
    keys=_TORCH_NAMES,
    section=("train_dataloader",),
    defaults={"num_workers": 0, "persistent_workers": False},
    paste_as="overrides",
    paste_after="--cfg-options",
    null="None",
    paste_where="Add this to the training command",
)

HYDRA = Trainer(
    name="hydra",
    keys=_TORCH_NAMES,
    section=("data",),
    locate=PYTORCH.locate,
    types_are_unknown=True,
    paste_as="overrides",
    paste_where="Add this to the command, with your loader's group for `data` and a + before a key that it lacks",
)
