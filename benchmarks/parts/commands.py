"""Unchanged training scripts: the promised gain against whole runs, and what `autotune run` costs by itself."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from autotune import Profile
from autotune.errors import AutotuneError
from benchmarks.arithmetic import alternating
from benchmarks.plan import ROOT, Plan
from benchmarks.store import Saved, Store

SCRIPTS = ("plain", "hf_trainer", "lightning_fit", "hydra_app", "ddp")
_INPUT_BOUND = {"size": 1600, "epochs": 2, "save_every": 400, "sample_sleep": 0.004, "step_sleep": 0.015}
_PAIRS = 2
_AUTOTUNE = [sys.executable, "-m", "autotune"]


def script_command(script: str, out: Path, **options: float) -> list[str]:
    path = str(ROOT / "tests" / "scripts" / f"{script}.py")
    if script == "hydra_app":
        return [sys.executable, path, f"out={out}", *(f"{name}={value}" for name, value in options.items())]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"] if script == "ddp" else []
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return [sys.executable, *launcher, path, f"--out={out}", *flags]


def _output(command: list[str], folder: str) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise AutotuneError(f"`{' '.join(command)}` failed:\n{done.stderr[-2000:]}")
    return done.stdout


def _pairs(script: str, profile: Path, pairs: int, **options: float) -> Saved:
    runs: Saved = {"plain": [], "run": []}
    for _, side in alternating(list(runs), pairs):
        with tempfile.TemporaryDirectory() as folder:
            prefix = [*_AUTOTUNE, "run", "--profile", str(profile), "--"] if side == "run" else []
            began = time.perf_counter()
            output = _output([*prefix, *script_command(script, Path(folder, "out"), **options)], folder)
            figures = {name: float(value) for name, value in re.findall(r"(loss|seconds)=(\S+)", output)}
            runs[side].append({**figures, "wall_seconds": time.perf_counter() - began})
    return runs


def commands(store: Store, _plan: Plan, script: str) -> None:
    def measure() -> Saved:
        path = store.path("commands", script, ".yaml")
        with tempfile.TemporaryDirectory() as folder:
            command = script_command(script, Path(folder, "out"), **_INPUT_BOUND)
            profile = json.loads(_output([*_AUTOTUNE, "search", "--json", "--out", str(path), "--", *command], folder))
        return {"profile": profile, "runs": _pairs(script, path, _PAIRS, **_INPUT_BOUND)}

    store.keep("commands", script, measure)


def overhead(store: Store, _plan: Plan, script: str) -> None:
    def measure() -> Saved:
        path = store.path("overhead", script, ".yaml")
        Profile(loader={"num_workers": 0}).save(path)
        return {"runs": _pairs(script, path, 6, size=1600, epochs=1, save_every=400, step_sleep=0.01)}

    store.keep("overhead", script, measure)
