import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from autotune.search.guard.journal import Journal

REPOSITORY = Path(__file__).parents[2]
SITECUSTOMIZE = """
import builtins, os, pathlib
from autotune.search.guard import inside

session = pathlib.Path(os.environ["GUARD_SESSION"])

def stop(reason):
    if hasattr(builtins, "on_stop"):
        on_stop(reason)
    (session / "stop").write_text(reason, encoding="utf-8")
    os._exit(0)

inside.install(pathlib.Path(os.environ["GUARD_JOURNAL"]), session, stop)
builtins.training_began = inside.training_began
"""


@dataclass
class Project:
    """A user's folder, under the temp folder as in many real set-ups, and guarded launches in it."""

    folder: Path
    session: Path
    journal_dir: Path
    output: str = ""

    def add(self, files):
        for name, content in files.items():
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            os.utime(path, ns=(10**18, 10**18))

    def snapshot(self):
        return {
            path: (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns) if path.is_file() else None
            for path in self.folder.rglob("*")
        }

    def launch(self, code, **environment):
        """Run `code` under the guard. Returns why it was stopped, with paths made relative, or None."""
        script, stop = self.session / "script.py", self.session / "stop"
        script.write_text("import os, shutil, sys\n" + textwrap.dedent(code), encoding="utf-8")
        stop.unlink(missing_ok=True)
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(self.session), str(REPOSITORY)]),
            "GUARD_SESSION": str(self.session),
            "GUARD_JOURNAL": str(self.journal_dir),
            **environment,
        }
        result = subprocess.run(
            [sys.executable, script], cwd=self.folder, env=environment, capture_output=True, text=True, timeout=120
        )
        assert result.returncode == 0, result.stderr
        self.output = result.stdout
        if not stop.exists():
            return None
        return stop.read_text(encoding="utf-8").replace(f"{self.folder}{os.sep}", "").replace(os.sep, "/")

    def restore(self):
        return Journal(self.journal_dir).restore()

    def assert_stopped_untouched(self, code, reason):
        """No restore: the folder must be intact even if autotune is killed at this moment."""
        before = self.snapshot()
        assert self.launch(code) == reason
        assert self.snapshot() == before

    def assert_runs_and_is_undone(self, code):
        before = self.snapshot()
        assert self.launch(code) is None
        assert self.snapshot() != before
        assert self.restore() == []
        assert self.snapshot() == before


@pytest.fixture
def project(tmp_path):
    made = Project(*(tmp_path.resolve() / name for name in ("project", "session", "journals/one")))
    for folder in (made.folder, made.session, made.journal_dir):
        folder.mkdir(parents=True)
    (made.session / "sitecustomize.py").write_text(SITECUSTOMIZE)
    made.add(
        {
            "out/last.pt": b"\0weights",
            "out/config.yaml": b"lr: 0.1\n",
            "out/train.log": b"old line\n",
            "out/metrics.csv": b"step,loss\n",
            "out/latest": b"100",
            "data/train.csv": b"a,b\n",
            "data/größe.npy": b"\0array",
        }
    )
    return made
