import os
from dataclasses import replace

import pytest

from autotune.probe import machine as probe
from autotune.probe import share
from autotune.probe.cgroup import Cgroups
from autotune.search.launch import footprint
from autotune.search.leading import resources_of
from autotune.search.study.options import Options
from autotune.search.study.run import Search
from tests.simulation.measure import SimulatedMeasure
from tests.simulation.queueing import Costs

MIB = 2**20
BATCH_SCRIPT = {"CPUS_PER_TASK": 24, "TASKS_PER_NODE": 8, "MEM_PER_NODE": 800}


@pytest.fixture
def node(monkeypatch):
    """Probe a node of 192 cores under these Slurm variables."""

    def probed(variables, affinity=192):
        monkeypatch.setattr(os, "cpu_count", lambda: 192)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(affinity), raising=False)
        monkeypatch.setattr(share, "own_cgroups", Cgroups)
        monkeypatch.setattr(probe, "ram_headroom_bytes", lambda: 10**12)
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        return probe.probe_machine()

    return probed


@pytest.mark.parametrize(("ranks", "shares"), [(1, 1), (4, 4), (8, 8), (16, 8)])
def test_in_a_batch_script_each_rank_brings_a_tasks_share(node, ranks, shares):
    resources = resources_of(node(BATCH_SCRIPT), None, ranks)
    assert (resources.cores, resources.ram_bytes) == (24 * shares, int(0.9 * 100 * MIB * shares))


def test_affinity_and_the_users_budget_are_not_multiplied(node):
    resources = resources_of(node(BATCH_SCRIPT, affinity=96), 200 * MIB, 8)
    assert (resources.cores, resources.ram_bytes, resources.ram_is_budget) == (96, 200 * MIB, True)


def test_inside_srun_the_other_shares_are_taken(node):
    machine = node({**BATCH_SCRIPT, "STEP_TASKS_PER_NODE": 8})
    assert (machine.for_ranks(4), machine.slurm_running_tasks) == (replace(machine, ranks=4), 8)


def test_a_search_of_eight_ranks_plans_with_24_cores_for_each(node):
    machine = replace(node(BATCH_SCRIPT), ram_available_bytes=10**12, shm_free_bytes=None)
    measure = SimulatedMeasure(Costs(cores=24, step=0.01, cpu=1), 0, ranks=8, ranks_on_node=8)
    outcome = Search(measure, lambda ranks: resources_of(machine, None, ranks), Options(), lambda text: None).run()
    assert "there are 24." in outcome.evidence.advice[0]


@pytest.mark.parametrize(("tasks", "exceeds"), [(1, True), (8, False)])
def test_a_task_takes_only_its_part_of_the_nodes_shared_memory(monkeypatch, tasks, exceeds):
    monkeypatch.setattr(footprint, "_shm_used_bytes", lambda: 0)
    tree = footprint.Footprint(os.getpid(), tasks)
    monkeypatch.setattr(footprint, "_shm_used_bytes", lambda: 8 * 10**12)
    assert tree.exceeds(2 * 10**12) == exceeds
