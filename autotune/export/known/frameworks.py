"""Frameworks in which the user's own code names the keys."""

import re
from collections.abc import Iterator

from autotune.errors import AutotuneError
from autotune.export.description import Caveat, Config, Places, Trainer
from autotune.export.keypath import MISSING, KeyPath, has, show_path, value_at
from autotune.model.settings import LOADER_KEYS

_TORCH_NAMES = {key: key for key in LOADER_KEYS}
_NOT_TRAINING = re.compile(r"(?<![a-z])(val|valid|validation|validate|eval|test|predict)(?![a-z])", re.IGNORECASE)


def _sections_with_workers(section: object, path: KeyPath) -> Iterator[KeyPath]:
    if isinstance(section, dict):
        if "num_workers" in section:
            yield path
        for name, inner in section.items():
            if not _NOT_TRAINING.search(name):
                yield from _sections_with_workers(inner, (*path, name))


def _keys_already_there(trainer: Trainer, config: Config) -> Places:
    """The data module's signature decides which keys are valid, and the file is our only evidence of it."""
    roots: list[KeyPath] = [("data",), ("fit", "data")]
    sections: list[KeyPath] = [(*root, *inner) for root in roots for inner in ((), ("init_args",), ("dict_kwargs",))]
    if all(value_at(config, *section, "num_workers") is MISSING for section in sections):
        deeper = [path for root in roots for path in _sections_with_workers(value_at(config, *root), root)]
        loaders = [path for path in deeper if "loader" in show_path(path).lower()]
        sections += loaders if len(loaders) == 1 else []
    places = {
        setting: present
        for setting, paths in trainer.places_under(*sections).items()
        if (present := [path for path in paths if value_at(config, *path) is not MISSING])
    }
    if not places and isinstance(elsewhere := config.get("data"), str):
        raise AutotuneError(f"its data settings are in another file, {elsewhere!r}. Export into that one, with --key.")
    return places


LIGHTNING_CLI = Trainer(
    name="lightning-cli",
    aliases=("lightning",),
    formats=("YAML", "JSON"),
    recognises=lambda config: any(
        has(one, "trainer") and has(one, "data", "model") for one in (config, config.get("fit"))
    ),
    keys=_TORCH_NAMES,
    section=("data",),
    locate=_keys_already_there,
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
    locate=lambda trainer, config: {},
    paste_as="python",
    paste_where="Pass these to your training DataLoader",
)

HYDRA = Trainer(
    name="hydra",
    keys=_TORCH_NAMES,
    section=("data",),
    locate=lambda trainer, config: {},
    paste_as="overrides",
    paste_where="Add this to the command, with your loader's group for `data` and a + before a key that it lacks",
)
