"""Which trainer a config belongs to."""

import re
from collections.abc import Callable

from autotune.errors import AutotuneError
from autotune.export.catalog import TRAINERS
from autotune.export.description import Config, Trainer
from autotune.export.discovery import candidates_in, sections_in
from autotune.export.formats.document import Document
from autotune.export.key_names import words_of
from autotune.export.keypath import MISSING, has, value_at

_TASK_KEYS = ("mode", "task", "task_name", "job", "phase")
_NOT_TRAINING = re.compile(
    r"predict|infer|inference|val|eval|test|export|track|benchmark|generate|serve", re.IGNORECASE
)
_INFERENCE_KEYS = ("infer_backend", "export_dir", "max_new_tokens", "predict", "inference")
_INFERENCE_NAME = re.compile(r"(predict|infer|eval|transcri)\w*|serve|serving")
_TRAINED_MODEL_KEYS = ("checkpoint", "checkpoint_path", "ckpt", "ckpt_path", "model_path", "weights")
_LEARNING_KEY = re.compile(r"epoch|learning_rate|optim|(^|_)lr$|^(fit|max_steps)$", re.IGNORECASE)
_TRAINING_KEY = re.compile(f"train|{_LEARNING_KEY.pattern}", re.IGNORECASE)


def _is_kohya_dataset(config: Config) -> bool:
    marks = ("subsets", "image_directory", "video_directory", "image_jsonl_file", "video_jsonl_file", "resolution")
    first = value_at(config, "datasets", 0)
    return config.keys() <= {"general", "datasets"} and (has(first, *marks) or has(config.get("general"), *marks))


# Files that lie beside training configs, and that a loader key would break or misdirect.
_WRONG_KINDS: tuple[tuple[Callable[[Config], bool], str], ...] = (
    (_is_kohya_dataset, "a dataset config, which takes no loader settings. Name the file you pass as --config_file"),
    (
        lambda config: has(config, "names", "nc") and has(config, "train") and has(config, "val"),
        "an Ultralytics dataset config, which takes no loader settings. Name the file you pass as cfg=",
    ),
    (
        lambda config: has(config, "settings") and has(config, "server", "basic", "accelerate_launch"),
        "the kohya_ss GUI's own config, which no trainer reads. Name the file you pass as --config_file",
    ),
    (
        lambda config: has(
            config, "shared_resource_config", "sharedResourceConfig", "trainer_resource_config", "trainerResourceConfig"
        ),
        "a GiGL resource config, where `num_workers` counts cloud machines. Name the task config",
    ),
    (
        lambda config: config.get("format") == 1 and has(config, "loader.num_workers") and has(config, "evidence"),
        "an autotune profile. Name the trainer's config after --into",
    ),
)


def refuse_wrong_kind(document: Document) -> None:
    for matches, what in _WRONG_KINDS:
        if matches(document.config):
            raise AutotuneError(f"it is {what}.")


def is_for_inference(config: Config, file_name: str) -> bool:
    if "do_train" in config:
        return config["do_train"] is False
    if any(isinstance(task := config.get(key), str) and _NOT_TRAINING.fullmatch(task) for key in _TASK_KEYS):
        return True
    has_signs = has(config, *_INFERENCE_KEYS) or True in (config.get("do_predict"), config.get("do_eval"))
    if has_signs and not any(_TRAINING_KEY.search(str(key)) for key in config):
        return True
    # Training configs have these too, so they count only where nothing in the whole file is learnt.
    keys = [key for _, section in sections_in(config) for key in section]
    words = set(words_of(file_name))
    if "return_predictions" in config or (any(map(_INFERENCE_NAME.fullmatch, words)) and "train" not in words):
        return not any(map(_LEARNING_KEY.search, keys))
    return has(config, *_TRAINED_MODEL_KEYS) and not any(map(_TRAINING_KEY.search, keys))


def candidates_for(document: Document) -> list[Trainer]:
    matches = [one for one in TRAINERS if document.format in one.formats and one.recognises(document.config)]
    outranked = {name for one in matches for name in one.outranks}
    return [one for one in matches if one.name not in outranked and not _has_other_keys(one, document.config)]


def _has_other_keys(trainer: Trainer, config: Config) -> bool:
    """Return whether a loader key stands under another name, which shows that other code reads the file."""
    if trainer.section or not (found := [one for one in candidates_in(config) if one.trains]):
        return False
    places = trainer.places_in(config)
    lacking = {name for name, paths in places.items() if all(value_at(config, *path) is MISSING for path in paths)}
    return any(lacking & one.places.keys() for one in found)
