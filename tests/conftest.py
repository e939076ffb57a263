import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Idle OpenMP threads would spin on the cores that other tests need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if sys.platform == "linux" and sys.version_info >= (3, 14):
    FORK_BY_DEFAULT = Path(__file__).with_name("fork_by_default")
    runpy.run_path(str(FORK_BY_DEFAULT / "sitecustomize.py"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(FORK_BY_DEFAULT), os.environ.get("PYTHONPATH")]))
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_collection_finish():
    """Every collection, in every forked worker too, would walk all that the tests import."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def autotune_cli(tmp_path):
    """Run the real command in a scratch folder."""

    def run(*arguments, **options):
        options = {"cwd": tmp_path, "capture_output": True, "encoding": "utf-8", "timeout": 600, **options}
        return subprocess.run([sys.executable, "-m", "autotune", *map(str, arguments)], **options)

    return run


@pytest.fixture(autouse=True, scope="session")
def private_state_folder(tmp_path_factory):
    """Searches keep their backups there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def own_standby():
    """A loader that outlived its test would keep the next test's idle threads and workers alive."""
    if processes := sys.modules.get("autotune.loading.processes"):
        processes.Standby._current = None


# Workers that are not forked then start in milliseconds.
multiprocessing.set_forkserver_preload(["torch", "numpy", "hypothesis", "pytest", "autotune.loading.worker"])
