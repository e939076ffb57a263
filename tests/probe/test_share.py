import ctypes
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from autotune.probe import share
from autotune.probe.cgroup import Cgroups
from autotune.probe.machine import probe_machine, ram_headroom_bytes


def test_it_needs_only_the_standard_library():
    script = (
        "from autotune.probe import share as s; s.available_ram_bytes(); s.open_file_limit(); print(s.usable_cores())"
    )
    printed = subprocess.check_output([sys.executable, "-S", "-c", script], cwd=Path(__file__).parents[2])
    assert float(printed) == probe_machine().cores


def test_slurm_limits_the_cores(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "100")
    assert share.usable_cores() == 0.01


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_host_or_a_tighter_cgroup_limits_the_ram(tmp_path, monkeypatch):
    monkeypatch.setattr(share, "own_cgroups", lambda: Cgroups(memory_folders=(tmp_path,)))
    assert share.available_ram_bytes() == pytest.approx(psutil.virtual_memory().available, rel=0.2)
    (tmp_path / "memory.max").write_text("100")
    (tmp_path / "memory.current").write_text("100")
    assert share.available_ram_bytes() == ram_headroom_bytes() == 0


@pytest.mark.parametrize(("physical", "commit"), [(5, 9), (9, 5)])
def test_on_windows_the_commit_limit_binds_too(monkeypatch, physical, commit):
    def fill(status):
        ctypes.cast(status, ctypes.POINTER(ctypes.c_uint64 * 8)).contents[1:5] = 99, physical, 99, commit
        return 1

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(ctypes, "windll", SimpleNamespace(kernel32=SimpleNamespace(GlobalMemoryStatusEx=fill)), False)
        assert (share.available_ram_bytes(), share.open_file_limit()) == (5, None)


def test_where_the_standard_library_cannot_tell_the_probe_still_can(monkeypatch):
    monkeypatch.setattr(share, "available_ram_bytes", lambda: None)
    assert 0 < ram_headroom_bytes() <= psutil.virtual_memory().total
