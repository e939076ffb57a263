import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.probe.allocation import read_allocation

MIB = 2**20


def allocation(text):
    """Variables as `NAME=value` words, with the SLURM_ prefix left off."""
    pairs = (word.split("=") for word in text.split())
    return read_allocation({name if name.startswith("LOCAL") else f"SLURM_{name}": value for name, value in pairs})


@pytest.mark.parametrize(
    ("variables", "tasks", "ranks", "cores"),
    [
        ("", 1, 1, []),
        ("LOCAL_WORLD_SIZE=4", 1, 4, []),
        ("CPUS_PER_TASK=32 STEP_TASKS_PER_NODE=1(x2) LOCAL_WORLD_SIZE=4", 1, 4, [32]),
        ("CPUS_PER_TASK=8 STEP_TASKS_PER_NODE=4 LOCAL_WORLD_SIZE=4", 4, 1, [8]),
        ("CPUS_PER_TASK=8 TASKS_PER_NODE=4", 4, 1, [8]),
        ("CPUS_ON_NODE=8 TASKS_PER_NODE=8", 1, 1, [8]),
        ("CPUS_ON_NODE=8 STEP_TASKS_PER_NODE=2", 2, 1, [4]),
        ("JOB_CPUS_PER_NODE=72(x2),36 NODEID=1", 1, 1, [72]),
        ("JOB_CPUS_PER_NODE=72(x2),36 NODEID=2", 1, 1, [36]),
    ],
)
def test_cores_are_divided_once_between_tasks_and_ranks(variables, tasks, ranks, cores):
    found = allocation(variables)
    assert (found.tasks, found.ranks, list(found.task_core_limits.values())) == (tasks, ranks, cores)


@pytest.mark.parametrize(
    ("variables", "limits"),
    [
        ("MEM_PER_NODE=1000", {"SLURM_MEM_PER_NODE": 1000 * MIB}),
        ("MEM_PER_CPU=1000 CPUS_ON_NODE=4", {"SLURM_MEM_PER_CPU": 4000 * MIB}),
        ("MEM_PER_GPU=1000 GPUS_ON_NODE=2", {"SLURM_MEM_PER_GPU": 2000 * MIB}),
        ("MEM_PER_NODE=0", {}),
    ],
)
def test_slurm_memory_is_in_mib_and_zero_means_the_whole_node(variables, limits):
    assert allocation(variables).node_ram_limits == limits


NAMES = ["CPUS_PER_TASK", "CPUS_ON_NODE", "STEP_TASKS_PER_NODE", "NODEID", "MEM_PER_CPU", "LOCAL_WORLD_SIZE"]


@given(st.dictionaries(st.sampled_from(NAMES), st.text("0128(x),-.²", max_size=6)))
def test_malformed_variables_never_give_a_zero(variables):
    found = allocation(" ".join(f"{name}={value}" for name, value in variables.items()))
    assert min(found.tasks, found.ranks, *found.task_core_limits.values(), *found.node_ram_limits.values()) > 0
