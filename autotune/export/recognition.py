"""Which trainer a config belongs to."""

from collections.abc import Callable

from autotune.errors import AutotuneError
from autotune.export.catalog import TRAINERS
from autotune.export.description import Config, Trainer
from autotune.export.formats.document import Document
from autotune.export.keypath import has, value_at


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


def candidates_for(document: Document) -> list[Trainer]:
    matches = [one for one in TRAINERS if document.format in one.formats and one.recognises(document.config)]
    outranked = {name for one in matches for name in one.outranks}
    return [one for one in matches if one.name not in outranked]
