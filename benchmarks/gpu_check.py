"""`make gpu-check`: all that needs a real GPU. A part that lacks a package fails, unless `ALLOW_SKIP` names it."""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.plan import ROOT

_COMMAND_LINE = ("click", "cloudpickle", "filelock", "psutil", "pynvml", "rich", "yaml")
_JOB = ("numpy", "PIL")
# Autotune says one of these when it gives up, or when it claims a gain.
_GAVE_UP, CLAIM = "back to your settings:", "saved about"
_DEPTHS = (0, 2, 50)  # steps queued
_MOST_POINTS_OFF = 2

# Gives the exit code and all that was printed.
Runner = Callable[[Sequence[str], float], tuple[int, str]]


@dataclass(frozen=True)
class Part:
    """One command of the check."""

    name: str
    arguments: Sequence[str]
    most_seconds: float
    needs: Sequence[str]
    must_gain: bool | None = None  # False if it must claim none
    profilers_figure: str | None = None  # which of the job's idle shares the report must match


def parts(folder: str) -> list[Part]:
    def live(name: str, job: Sequence[str], *flags: str, most_seconds: float = 60, **expected: Any) -> Part:
        command = ["autotune", "run", "--fresh", *flags, "--", sys.executable, "-m", *job]
        return Part(name, command, most_seconds, (*_COMMAND_LINE, *_JOB), **expected)

    def cnn(kind: str) -> list[str]:
        return ["benchmarks.jobs.on_gpu", kind, "12"]

    def queued(kind: object) -> list[str]:
        return ["benchmarks.jobs.queued", str(kind), "12"]

    model = "resnet18" if is_installed("torchvision") else "demo"
    search = ["autotune", "search", "--model", model, "--budget", "60", "--out", str(Path(folder, "gpu.yaml"))]
    return [
        Part("probe", ["autotune", "probe"], 15, _COMMAND_LINE),
        Part("tests", ["pytest", "-q", "-s", "-m", "cuda", "tests/cuda"], 180, ("pytest", "hypothesis", "pynvml")),
        Part("plain", cnn("input-bound"), 45, _JOB),
        Part("by-hand", cnn("by-hand"), 45, _JOB),
        *(live(kind, cnn(kind), must_gain=True) for kind in ("input-bound", "amp", "nccl")),
        live("gpu-bound", cnn("gpu-bound"), must_gain=False),
        live("pinned-epochs", cnn("pinned-epochs")),
        live("compiled", cnn("compiled"), most_seconds=120, must_gain=True),
        *(live(f"watch-{n}", queued(n), "--watch", must_gain=False, profilers_figure="idle") for n in _DEPTHS),
        *(live(f"queued-{n}", queued(n), must_gain=True, profilers_figure="late_idle") for n in _DEPTHS),
        live("graph", queued("graph"), must_gain=True),
        Part("search", search, 80, (*_COMMAND_LINE, "optuna")),
    ]


def fault_in(part: Part, code: int, said: str) -> str | None:
    if code:
        return f"exit code {code}"
    if _GAVE_UP in said:
        return "autotune went back to the job's settings"
    if re.search(r"\d+ skipped", said):
        return "tests were skipped"
    if part.must_gain and CLAIM not in said:
        return "no gain was claimed"
    if part.must_gain is False and CLAIM in said:
        return "a false gain was claimed"
    if not part.profilers_figure:
        return None
    reported = re.search(r"The GPU waited for data (\d+)% of the time(?:, and now (\d+)%)?", said)
    profiled = re.search(rf'"{part.profilers_figure}": ([\d.e-]+)', said)
    if not (reported and profiled):
        return "an idle share is missing"
    ours, theirs = int(reported[2] or reported[1]), round(100 * float(profiled[1]))
    if abs(ours - theirs) > _MOST_POINTS_OFF:
        return f"autotune says that the GPU idled {ours}% of the time, and torch's profiler {theirs}%"
    return None


def cuda_device_name() -> str | None:
    import torch

    if not torch.cuda.is_available():
        return None
    return torch.cuda.get_device_name()


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def run_python(arguments: Sequence[str], seconds: float) -> tuple[int, str]:
    with tempfile.TemporaryDirectory() as state:
        options = {"cwd": ROOT, "env": {**os.environ, "XDG_STATE_HOME": state}, "text": True}
        options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        try:
            done = subprocess.run([sys.executable, "-m", *arguments], timeout=seconds, **options)
        except subprocess.TimeoutExpired as late:
            return 1, f"{(late.stdout or b'').decode(errors='replace')}\nNo answer within {seconds:g} s.\n"
    return done.returncode, done.stdout


def main(
    device_name: Callable[[], str | None] = cuda_device_name,
    run: Runner = run_python,
    has: Callable[[str], bool] = is_installed,
) -> int:
    allowed = set(os.environ.get("ALLOW_SKIP", "").replace(",", " ").split())
    names = [part.name for part in parts("")]
    if unknown := sorted(allowed - set(names)):
        print(f"gpu-check: ALLOW_SKIP names no such part: {', '.join(unknown)}. Choose from {', '.join(names)}.")
        return 2
    if not has("torch") or (name := device_name()) is None:
        print("gpu-check: torch is missing or sees no CUDA device, so nothing was checked. `autotune probe` says why.")
        return 1
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for part in parts(folder):
            missing = ", ".join(need for need in part.needs if not has(need))
            if not missing:
                result = _result_of(part, run)
            elif part.name in allowed:
                result = f"skipped, for lack of {missing}"
            else:
                result = f"FAILED for lack of {missing}. Install that, or add {part.name} to ALLOW_SKIP"
            results.append(f"{part.name}: {result}")
    report = "\n  ".join([f"\ngpu-check on {name}", *results])
    print(report)
    return int(": FAILED" in report or ": passed" not in report)


def _result_of(part: Part, run: Runner) -> str:
    print(f"\n== {part.name} ==", flush=True)
    began = time.monotonic()
    code, said = run(part.arguments, part.most_seconds)
    print(said, end="", flush=True)
    if fault := fault_in(part, code, said):
        return f"FAILED: {fault}"
    return f"passed in {time.monotonic() - began:.0f} s"


if __name__ == "__main__":
    sys.exit(main())
