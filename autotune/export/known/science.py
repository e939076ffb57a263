"""Trainers for genomes, graphs and radio astronomy."""

from autotune.errors import AutotuneError
from autotune.export.description import Caveat, Config, Places, Trainer
from autotune.export.keypath import has, value_at
from autotune.tuning.settings import LOADER_KEYS

BASKERVILLE = Trainer(
    name="baskerville",
    formats=("JSON",),
    recognises=lambda config: has(config, "train.batch_size") and has(config, "model.trunk"),
    keys={"num_workers": "num_workers", "pin_memory": "pin_mem", "persistent_workers": "persistent_workers"},
    section=("train",),
    defaults={"num_workers": 0, "persistent_workers": True},
    fixed={"prefetch_factor": 2},
    guards_zero_workers=True,
    paste_as="JSON",
    caveats=(
        Caveat("Without CUDA, `pin_mem` and `persistent_workers` do nothing: pinning is off and workers persist."),
        Caveat("On the GCP backend, edited params start a new run instead of resuming the old one."),
        Caveat(
            "Evaluation uses the same worker count unless you set `num_eval_workers`.",
            lambda values, config: bool(values.get("num_workers")) and not has(config, "train.num_eval_workers"),
        ),
    ),
)


def _spelling(section: object, camel: str, snake: str, otherwise: str) -> str:
    """Return the spelling that `section` uses. Protobuf takes either, and with both one replaces the other."""
    present = [name for name in (camel, snake) if has(section, name)]
    if len(present) > 1:
        raise AutotuneError(f"it has both `{camel}` and `{snake}`, so one hides the other. Merge them.")
    if present:
        return present[0]
    return otherwise


def _gigl_arguments(trainer: Trainer, config: Config) -> Places:
    outer = _spelling(config, "trainerConfig", "trainer_config", "trainerConfig")
    section = config.get(outer)
    inner = _spelling(section, "trainerArgs", "trainer_args", "trainer_args" if "_" in outer else "trainerArgs")
    task = value_at(section, _spelling(section, "trainerClsPath", "trainer_cls_path", "trainerClsPath"))
    if not (isinstance(task, str) and task):
        return trainer.places_under((outer, inner))
    names = ["train_main_num_workers", "train_random_negative_num_workers"]
    if "NodeClassification" in task and not has(section, f"{inner}.{names[1]}"):
        del names[1]
    return {"num_workers": [(outer, inner, name) for name in names]}


GIGL = Trainer(
    name="gigl",
    recognises=lambda config: (
        has(config, "trainerConfig", "trainer_config")
        and has(
            config,
            "graphMetadata",
            "graph_metadata",
            "taskMetadata",
            "task_metadata",
            "datasetConfig",
            "dataset_config",
        )
    ),
    keys={"num_workers": "sampling_workers_per_process"},
    section=("trainerConfig", "trainerArgs"),
    locate=_gigl_arguments,
    wants_strings=True,
    fixed={"prefetch_factor": 2, "pin_memory": True, "persistent_workers": True},
    least_workers=1,
    queue_argument="background_collation_queue_size",
    caveats=(
        Caveat("`trainerArgs` do nothing unless your training script reads them, as GiGL's examples do."),
        Caveat("Link prediction starts two training loaders, each with this many workers."),
        Caveat("GiGL's in-memory loaders are not torch DataLoaders, so `autotune run` does not reach them."),
        Caveat(
            "With a `trainerClsPath`, the keys are `train_main_num_workers` and `train_random_negative_num_workers`.",
            lambda _, config: not config,
        ),
    ),
)

SAM_RFI = Trainer(
    name="sam-rfi",
    recognises=lambda config: (
        has(config, "training.model_checkpoint") and has(config, "data.train_dataset", "data.mask_type")
    ),
    keys={**{key: key for key in LOADER_KEYS}, "cache_ram_gb": "data_cache_ram_gb"},
    section=("training",),
    defaults={"num_workers": 0, "prefetch_factor": 2, "persistent_workers": True},
    validation_cache_key="val_data_cache_ram_gb",
    guards_zero_workers=True,
    caveats=(
        Caveat(
            "`data_cache_ram_gb` does nothing in the SAM-RFI revisions that stream three shards per worker.",
            lambda values, _: "cache_ram_gb" in values,
        ),
        Caveat(
            "The validation loader shares these settings, so it has as many workers again.",
            lambda values, _: bool(values.get("num_workers")),
        ),
    ),
)
