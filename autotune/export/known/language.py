"""Trainers of language models, most of them built on the Hugging Face Trainer."""

from dataclasses import replace

from autotune.export.description import Caveat, Trainer
from autotune.export.keypath import has
from autotune.tuning.settings import LOADER_KEYS

# A model's name alone is also what a config for chatting, serving or merging holds.
_TRAINING_ARGUMENTS = ("do_train", "learning_rate", "num_train_epochs", "max_steps", "gradient_accumulation_steps")

HF_TRAINER = Trainer(
    name="hf-trainer",
    aliases=("hf", "huggingface", "transformers"),
    formats=("YAML", "JSON"),
    recognises=lambda config: (
        has(config, "per_device_train_batch_size")
        or sum(f"dataloader_{key}" in config for key in LOADER_KEYS) > 1  # diffusers has the count alone
        or (has(config, "model_name_or_path") and has(config, "dataloader_num_workers", *_TRAINING_ARGUMENTS))
    ),
    keys={key: f"dataloader_{key}" for key in LOADER_KEYS},
    rejects_unknown_keys=True,
    defaults={"num_workers": 0, "prefetch_factor": None, "persistent_workers": False},
    paste_as="flags",
    paste_where="Add this to the training command",
    caveats=(
        Caveat(
            "`dataloader_pin_memory` does nothing while `use_cpu` is true.",
            lambda values, config: bool(values.get("pin_memory")) and config.get("use_cpu") is True,
        ),
    ),
)

# Its files look like any other Trainer's, and take the same keys.
TRL = replace(
    HF_TRAINER,
    name="trl",
    aliases=(),
    recognises=lambda config: False,
    caveats=(
        *HF_TRAINER.caveats,
        Caveat(
            "GRPO, RLOO and distillation use no workers on a streamed dataset; prefetch or persistence may then fail.",
            lambda values, _: bool(values.get("num_workers")),
        ),
    ),
)

LLAMA_FACTORY = replace(
    HF_TRAINER,
    name="llama-factory",
    aliases=("llamafactory",),
    recognises=lambda config: (
        has(config, "model_name_or_path")
        and (has(config, "stage") or (has(config, "finetuning_type") and HF_TRAINER.recognises(config)))
    ),
    outranks=("hf-trainer",),
    needs_workers=lambda config: config.get("streaming") is True,  # the count is also the number of shards
    paste_as="YAML",
    paste_where="Merge this into the config file",
)

AXOLOTL = Trainer(
    name="axolotl",
    recognises=lambda config: (
        has(config, "base_model") and has(config, "datasets", "pretraining_dataset", "micro_batch_size")
    ),
    outranks=("hf-trainer",),
    keys={key: f"dataloader_{key}" for key in ("num_workers", "prefetch_factor", "pin_memory")},
    # Setting any one of the three changes the defaults of the other two.
    written_together={"num_workers": 1, "prefetch_factor": 2, "pin_memory": True},
    fixed={"persistent_workers": False},
    caveats=(
        Caveat(
            "`dataloader_persistent_workers` does nothing in Axolotl.",
            lambda _, config: "dataloader_persistent_workers" in config,
        ),
        Caveat(
            "`dataloader_prefetch_factor` does nothing on a streamed dataset.",
            lambda _, config: bool(config.get("pretraining_dataset") or config.get("streaming")),
        ),
    ),
)

TORCHTITAN = Trainer(
    name="torchtitan",
    formats=("TOML",),
    recognises=lambda config: has(config, "model.flavor") and has(config, "training"),
    keys={key: key for key in LOADER_KEYS},
    section=("training", "dataloader"),
    rejects_unknown_keys=True,
    defaults={"num_workers": 0, "persistent_workers": False},
    guards_zero_workers=True,
    paste_as="TOML",
    caveats=(Caveat("`[training.dataloader]` needs torchtitan 0.2.1 or 0.2.2; 0.2.0 rejects it."),),
)
