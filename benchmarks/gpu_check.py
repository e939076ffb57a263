"""`make gpu-check`: whatever needs a real GPU and has its packages here, with the figures."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.plan import ROOT

_COMMAND_LINE = ("click", "cloudpickle", "filelock", "platformdirs", "psutil", "pynvml", "rich", "yaml")
_JOB = ("numpy", "PIL")
# Autotune says one of these when it gives up, or when it claims a gain.
_GAVE_UP, CLAIM = "back to your settings:", "a batch before"

# Gives the exit code and the standard error.
Runner = Callable[[Sequence[str], float], tuple[int, str]]


@dataclass(frozen=True)
class Part:
    """One command of the check."""

    label: str
    arguments: Sequence[str]
    most_seconds: float
    needs: Sequence[str]
    must_gain: bool | None = None  # False if it must claim none


def parts(folder: str) -> list[Part]:
    def job(kind: str, seconds: int = 8) -> list[str]:
        return ["benchmarks.jobs.on_gpu", kind, str(seconds)]

    def live(kind: str, must_gain: bool | None, most_seconds: float = 45) -> Part:
        command = ["autotune", "run", "--fresh", "--", sys.executable, "-m", *job(kind)]
        return Part(f"run, {kind}", command, most_seconds, (*_COMMAND_LINE, *_JOB), must_gain)

    model = "resnet18" if is_installed("torchvision") else "demo"
    search = ["autotune", "search", "--model", model, "--budget", "60", "--out", str(Path(folder, "gpu.yaml"))]
    return [
        Part("probe", ["autotune", "probe"], 15, _COMMAND_LINE),
        Part("CUDA tests", ["pytest", "-q", "-s", "-m", "cuda", "tests/cuda"], 180, ("pytest", "hypothesis", "pynvml")),
        Part("plain, input-bound", job("input-bound", 4), 45, _JOB),
        live("input-bound", True),
        live("gpu-bound", False),
        live("amp", True),
        live("nccl", True),
        live("pinned-epochs", None),
        live("compiled", True, 90),
        Part(f"search --model {model}", search, 80, (*_COMMAND_LINE, "optuna")),
    ]


def cuda_device_name() -> str | None:
    import torch

    if not torch.cuda.is_available():
        return None
    return torch.cuda.get_device_name()


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def run_python(arguments: Sequence[str], seconds: float) -> tuple[int, str]:
    with tempfile.TemporaryDirectory() as state:
        options = {"cwd": ROOT, "env": {**os.environ, "XDG_STATE_HOME": state}, "stderr": subprocess.PIPE, "text": True}
        try:
            done = subprocess.run([sys.executable, "-m", *arguments], timeout=seconds, **options)
        except subprocess.TimeoutExpired:
            return 1, f"No answer within {seconds:g} s.\n"
    return done.returncode, done.stderr


def main(
    device_name: Callable[[], str | None] = cuda_device_name,
    run: Runner = run_python,
    has: Callable[[str], bool] = is_installed,
) -> int:
    if not has("torch") or (name := device_name()) is None:
        print("gpu-check: torch is missing or sees no CUDA device, so nothing was checked. `autotune probe` says why.")
        return 1
    results, has_failed = [], False
    with tempfile.TemporaryDirectory() as folder:
        for part in parts(folder):
            if missing := [need for need in part.needs if not has(need)]:
                results.append(f"{part.label}: skipped, for lack of {', '.join(missing)}")
                continue
            print(f"\n== {part.label} ==", flush=True)
            began = time.monotonic()
            code, said = run(part.arguments, part.most_seconds)
            print(said, end="", flush=True)
            is_right = not code and _GAVE_UP not in said and part.must_gain in (None, CLAIM in said)
            has_failed |= not is_right
            results.append(f"{part.label}: {'passed' if is_right else 'FAILED'} in {time.monotonic() - began:.0f} s")
    print("\n  ".join([f"\ngpu-check on {name}", *results]))
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
