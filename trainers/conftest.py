"""Running a job as its user would, away from the network and from the home folder."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import psutil
import pytest

_HERE = Path(__file__).parent
_LONGEST_SECONDS = 900
_MARK = "TRAINERS_FOLDER"
_SWITCHES = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "WANDB_MODE": "disabled",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "true",
    # Weights are compared to the bit.
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
}


@pytest.fixture(scope="session", autouse=True)
def _offline(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    home = tmp_path_factory.mktemp("home")
    settings = home / ".config" / "Ultralytics"
    settings.mkdir(parents=True)
    # Otherwise Ultralytics downloads one.
    shutil.copy(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), settings / "Arial.ttf")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("XDG_", "HF_", "YOLO_"))]:
            patch.delenv(name)
        for name, value in {**_SWITCHES, "HOME": str(home)}.items():
            patch.setenv(name, value)
        yield


@dataclass(frozen=True)
class Finished:
    output: str
    files: set[str]  # with time stamps left out of their names

    @property
    def result(self) -> dict[str, Any]:
        return json.loads(re.findall(r"^RESULT (.*)", self.output, re.MULTILINE)[-1])


def launch(trainer: str, folder: Path, *autotune: str, epochs: int = 3, exit_code: int = 0) -> Finished:
    """Fails if the command leaves a process. `autotune` gives the words before `--`."""
    prefix = [sys.executable, "-m", "autotune", *autotune, "--"] if autotune else []
    command = [*prefix, sys.executable, str(_HERE / "jobs" / f"with_{trainer}.py"), str(epochs)]
    log = folder.with_suffix(f".{autotune[0] if autotune else 'plain'}.log")
    variables = {**os.environ, _MARK: str(folder), "XDG_STATE_HOME": str(folder.parent / "state")}
    try:
        with log.open("w") as stream:  # a pipe would wait for stray processes, and so hide them
            done = subprocess.run(
                command, cwd=folder, env=variables, stdout=stream, stderr=stream, timeout=_LONGEST_SECONDS
            )
    finally:
        print(output := log.read_text(errors="replace"))
        strays = _end_strays(folder)
    assert done.returncode == exit_code
    assert not strays
    assert "Traceback" not in output
    return Finished(output, {re.sub(r"\d{8}_\d{6}", "", str(path.relative_to(folder))) for path in folder.rglob("*")})


def _end_strays(folder: Path) -> list[psutil.Process]:
    marked = [
        each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get(_MARK) == str(folder)
    ]
    _, left = psutil.wait_procs(marked, timeout=5)
    strays = [each for each in left if _is_running(each)]
    for stray in strays:
        with contextlib.suppress(psutil.NoSuchProcess):
            stray.kill()
    return strays


def _is_running(process: psutil.Process) -> bool:
    """An orphan that has ended stays a zombie until init gets round to it."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
