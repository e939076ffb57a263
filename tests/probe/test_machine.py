import json
import os
import subprocess
import sys

import psutil
import pytest

from autotune.probe.gpus import Gpu
from autotune.probe.machine import Machine, probe_machine, ram_headroom_bytes
from autotune.probe.table import machine_table
from autotune.profile.file import load_profile
from autotune.profile.model import Profile


def test_the_real_machine_has_figures_or_reasons():
    machine = probe_machine()
    assert 0 < machine.cores <= os.cpu_count()
    assert 0 < machine.ram_available_bytes <= machine.ram_bytes <= psutil.virtual_memory().total
    assert 0 < ram_headroom_bytes() <= psutil.virtual_memory().total
    assert {name for name, value in vars(machine).items() if value is None} <= set(machine.unknown)
    assert max(map(len, machine_table(machine).splitlines())) <= 80


def test_the_short_form_survives_a_profile_file(tmp_path):
    short = probe_machine().to_dict()
    Profile(machine=short).save(tmp_path / "p.yaml")
    assert load_profile(tmp_path / "p.yaml").machine == short


def test_probing_loads_no_torch_and_leaves_the_start_method_open():
    script = (
        "import multiprocessing, sys; from autotune.cli.probe import probe_machine; probe_machine();"
        "multiprocessing.set_start_method('spawn'); print('torch' in sys.modules, probe_machine().start_method)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "spawn"]


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="needs Linux and two cores")
def test_real_affinity_and_open_file_limits_are_seen(autotune_cli):
    import resource

    def confine():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 200))

    found = json.loads(autotune_cli("probe", "--json", preexec_fn=confine).stdout)
    assert (found["core_limits"]["affinity"], found["open_files"], found["open_files_hard"]) == (1, 100, 200)
    assert found["cores"] <= 1


def test_the_binding_limit_is_named_and_ranks_share_it(monkeypatch):
    for name, value in {"SLURM_MEM_PER_NODE": "400", "SLURM_STEP_TASKS_PER_NODE": "2", "LOCAL_WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    machine = probe_machine()
    found = machine.to_full_dict()
    assert (found["ram_bound_by"], found["ram_bytes"], found["ranks"]) == ("SLURM_MEM_PER_NODE", 200 * 2**20, 4)
    assert found["per_rank"]["ram_bytes"] == 50 * 2**20
    assert found["ram_available_bytes"] <= found["ram_bytes"]
    assert "210 MB, limited by SLURM_MEM_PER_NODE" in machine_table(machine)
    assert "4 ranks" in machine_table(machine)


@pytest.mark.parametrize(
    ("names", "slug"),
    [
        ([], "linux-16cpu"),
        (["NVIDIA H100 80GB HBM3"], "h100-16cpu"),
        (["Tesla V100-SXM2-32GB"], "v100-16cpu"),
        (["NVIDIA GeForce GTX 1080 Ti"], "gtx1080ti-16cpu"),
        ([None], "gpu-16cpu"),
    ],
)
def test_the_slug_names_the_gpu_model_or_else_the_os(names, slug):
    gpus = tuple(Gpu(index=0, name=name) for name in names)
    assert (
        Machine(os="linux", start_method="fork", cores=16, ram_bytes=1, ram_available_bytes=1, gpus=gpus).slug == slug
    )
