"""The command lines of the training scripts in `tests/scripts`."""

import sys
from pathlib import Path

SCRIPTS_FOLDER = Path(__file__).parents[1] / "scripts"

SCRIPTS = ("plain", "hf_trainer", "lightning_fit", "hydra_app", "ddp")


def script_command(script: str, out: Path, **options: float) -> list[str]:
    path = str(SCRIPTS_FOLDER / f"{script}.py")
    if script == "hydra_app":
        return [sys.executable, path, f"out={out}", *(f"{name}={value}" for name, value in options.items())]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"] if script == "ddp" else []
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return [sys.executable, *launcher, path, f"--out={out}", *flags]
