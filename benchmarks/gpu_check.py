"""`make gpu-check`: the CUDA-only tests, then a search with a real model, and their figures."""

import importlib.util
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.plan import ROOT

# Together under 8 minutes.
_TESTS_SECONDS, _SEARCH_SECONDS, _GRACE_SECONDS = 200, 200, 30

Runner = Callable[[Sequence[str], float], int]


def cuda_device_name() -> str | None:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def run_python(arguments: Sequence[str], seconds: float) -> int:
    try:
        return subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        print(f"No answer within {seconds:g} s.")
        return 1


def main(device_name: Callable[[], str | None] = cuda_device_name, run: Runner = run_python) -> int:
    needed = ("torch", "optuna", "pytest", "hypothesis", "pynvml", "psutil", "rich", "click", "tomlkit")
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        print(f"gpu-check: {sys.executable} lacks {', '.join(missing)}. Run `make test` first, which installs them.")
        return 1
    if (name := device_name()) is None:
        print("gpu-check: torch sees no CUDA device, so nothing was checked. `autotune probe` says why.")
        return 1
    model = "resnet18" if importlib.util.find_spec("torchvision") else "demo"
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        search = ["search", "--model", model, "--budget", str(_SEARCH_SECONDS), "--out", str(Path(folder, "gpu.yaml"))]
        for label, arguments, seconds in (
            ("probe", ["autotune", "probe"], _GRACE_SECONDS / 2),
            ("CUDA tests", ["pytest", "-q", "-s", "-m", "cuda", "tests/cuda"], _TESTS_SECONDS),
            (f"search --model {model}", ["autotune", *search], _SEARCH_SECONDS + _GRACE_SECONDS),
        ):
            print(f"\n== {label} ==", flush=True)
            began = time.monotonic()
            results[label] = run(arguments, seconds), time.monotonic() - began
    print(f"\ngpu-check on {name}")
    for label, (code, seconds) in results.items():
        print(f"  {label}: {'FAILED' if code else 'passed'} in {seconds:.0f} s")
    return int(any(code for code, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
