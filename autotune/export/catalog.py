"""Every trainer that autotune can export to."""

import difflib

from autotune.errors import AutotuneError
from autotune.export.description import Trainer
from autotune.export.known import diffusion, frameworks, language, science, vision

TRAINERS = (
    diffusion.AI_TOOLKIT,
    language.AXOLOTL,
    science.BASKERVILLE,
    science.GIGL,
    language.HF_TRAINER,
    frameworks.HYDRA,
    frameworks.LIGHTNING_CLI,
    language.LLAMA_FACTORY,
    diffusion.LTX_TRAINER,
    frameworks.MMENGINE,
    diffusion.MUSUBI_TUNER,
    frameworks.PYTORCH,
    science.SAM_RFI,
    diffusion.SD_SCRIPTS,
    vision.TIMM,
    language.TORCHTITAN,
    language.TRL,
    vision.ULTRALYTICS,
)
TRAINER_NAMES: tuple[str, ...] = tuple(trainer.name for trainer in TRAINERS)


def find_trainer(name: str) -> Trainer:
    wanted = name.strip().lower().replace("_", "-")
    for trainer in TRAINERS:
        if wanted in (trainer.name, *trainer.aliases):
            return trainer
    guess = ""
    if close := difflib.get_close_matches(wanted, TRAINER_NAMES, n=1):
        guess = f" Did you mean {close[0]}?"
    raise AutotuneError(f"Unknown trainer {name!r}.{guess} Choose from: {', '.join(TRAINER_NAMES)}.")
