"""Trainers of classifiers and detectors."""

from autotune.export.description import Caveat, Trainer
from autotune.export.keypath import has

_TIMM_SIGNS = {"sched", "opt", "aa", "reprob", "smoothing", "no_prefetcher", "pin_mem"}

ULTRALYTICS = Trainer(
    name="ultralytics",
    aliases=("yolo",),
    recognises=lambda config: has(config, "imgsz") and has(config, "task", "mode", "epochs", "lr0"),
    keys={"num_workers": "workers"},
    rejects_unknown_keys=True,
    defaults={"num_workers": 8},
    fixed={"prefetch_factor": 4, "pin_memory": True, "persistent_workers": True},
    caps_workers_at="cores per GPU",
    workers_need_gpu=True,
    paste_as="overrides",
    paste_where="Add this to the `yolo train` command",
    caveats=(
        Caveat(
            "`workers` does nothing on CPU and MPS. "
            "Elsewhere it is capped at the cores per GPU, and validation may double it.",
            lambda values, _: bool(values.get("num_workers")),
        ),
    ),
)

TIMM = Trainer(
    name="timm",
    recognises=lambda config: len(_TIMM_SIGNS & config.keys()) >= 2,
    keys={"num_workers": "workers", "pin_memory": "pin_mem"},
    defaults={"num_workers": 4},
    fixed={"prefetch_factor": 2, "persistent_workers": True},
    least_workers=1,  # before 1.0.32 it asks for persistence even with none, which torch refuses
    paste_where="Merge this into the --config file",
)
