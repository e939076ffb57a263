import gc
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.forked import client

# Idle OpenMP threads would spin on the cores that other tests need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
SITE = Path(__file__).with_name("site")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
if sys.platform == "linux" and sys.version_info >= (3, 14):
    multiprocessing.set_start_method("fork")
gc.disable()  # until the tests are collected
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_collection_finish():
    """Every collection, in every forked worker too, would walk all that the tests import."""
    gc.collect()
    if sys.version_info >= (3, 11):  # before, a stream's stage is found through the collector
        gc.freeze()
    gc.enable()


@pytest.fixture(scope="session")
def fork_server():
    with client.serving("torch") as address:
        yield address


@pytest.fixture
def forked(request, monkeypatch):
    """Launches then skip the import of torch. Not for what depends on a fresh interpreter, or on signals to `run`."""
    if sys.platform == "linux":
        monkeypatch.setenv(client.ADDRESS_VARIABLE, request.getfixturevalue("fork_server"))
        monkeypatch.setattr("autotune.search.launch.launch.subprocess", client.SUBPROCESS)


@pytest.fixture
def autotune_command(request):
    is_forked = "forked" in request.fixturenames and sys.platform == "linux"
    return [sys.executable, *([client.__file__] if is_forked else ["-m", "autotune"])]


@pytest.fixture
def autotune_cli(tmp_path, autotune_command):
    """Run the real command in a scratch folder."""

    def run(*arguments, **options):
        options = {"cwd": tmp_path, "capture_output": True, "encoding": "utf-8", "timeout": 600, **options}
        return subprocess.run([*autotune_command, *map(str, arguments)], **options)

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
        for kind in (processes.Standby, *processes.Standby.__subclasses__()):
            kind._current = None


@pytest.fixture(autouse=True)
def tests_are_no_training_loop(monkeypatch):
    if assignments := sys.modules.get("autotune.search.checks.assignments"):
        monkeypatch.setattr(assignments, "_users_files", list)


# Workers that are not forked then start in milliseconds.
multiprocessing.set_forkserver_preload(["torch", "numpy", "hypothesis", "pytest", "autotune.loading.worker"])
