"""What Slurm and launchers say about this process's share. Slurm often does not enforce it, so cgroups cannot tell."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from autotune.units import whole_number

_MIB = 2**20
# How launchers state the ranks on this node: torch's, Open MPI, MPICH, MVAPICH, Cray's, Horovod and DeepSpeed.
_LOCAL_COUNTS = (
    *("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE"),
    *("PALS_LOCAL_SIZE", "HOROVOD_LOCAL_SIZE", "LOCAL_SIZE"),
)


@dataclass(frozen=True)
class Allocation:
    """This process's share of its node, as the launcher's environment states it."""

    tasks: int  # Slurm tasks on this node, each of which has its own share of it
    running_tasks: int  # of those, how many srun has started: 1 in a batch script, which has all their shares
    own_ranks: int  # those that run in this task, or in this batch script
    task_core_limits: dict[str, float]
    node_ram_limits: dict[str, int]

    @property
    def node_ranks(self) -> int:
        return self.own_ranks * self.running_tasks

    @property
    def shares(self) -> int:
        """The tasks' shares that `own_ranks` have together. Each rank brings one that is still unused."""
        return max(1, min(self.tasks // self.running_tasks, self.own_ranks))

    @property
    def ranks(self) -> int:
        """The ranks that divide one task's share."""
        return self.own_ranks // self.shares


def read_allocation(environment: Mapping[str, str], count_ranks: Callable[[], int] = lambda: 1) -> Allocation:
    """`count_ranks` gives those on this node, where no launcher has stated them."""

    def number(name: str) -> int:
        """Return 0 for unset or malformed, which is also how Slurm writes "the whole node"."""
        return whole_number(environment.get(name, "")) or 0

    def on_this_node(name: str) -> int:
        return _entry(environment.get(name, ""), number("SLURM_NODEID"))

    task_cpus = number("SLURM_CPUS_PER_TASK")
    # Outside srun, `--ntasks=8` alone is a common way to ask for 8 cores for one process.
    planned_tasks = task_cpus and on_this_node("SLURM_TASKS_PER_NODE")
    step_tasks = on_this_node("SLURM_STEP_TASKS_PER_NODE")
    tasks = step_tasks or planned_tasks or 1
    node_cpus = number("SLURM_CPUS_ON_NODE") or on_this_node("SLURM_JOB_CPUS_PER_NODE") or task_cpus * tasks
    cores = {}
    if task_cpus:
        cores["SLURM_CPUS_PER_TASK"] = float(task_cpus)
    elif node_cpus:
        cores["SLURM_CPUS_ON_NODE"] = node_cpus / tasks
    counts = {
        "SLURM_MEM_PER_NODE": 1,
        "SLURM_MEM_PER_CPU": node_cpus,
        "SLURM_MEM_PER_GPU": number("SLURM_GPUS_ON_NODE"),
    }
    own_ranks = next(filter(None, map(number, _LOCAL_COUNTS)), 0) or count_ranks()
    if "TORCHELASTIC_RUN_ID" not in environment:  # torchrun counts its own ranks, and the others the whole node's
        own_ranks = max(1, own_ranks // (step_tasks or 1))
    return Allocation(
        tasks=tasks,
        running_tasks=step_tasks or 1,
        own_ranks=own_ranks,
        task_core_limits=cores,
        node_ram_limits={name: size for name, count in counts.items() if (size := number(name) * count * _MIB)},
    )


def _entry(counts: str, node: int) -> int:
    """Return one node's figure from a list such as `72(x2),36`, or 0."""
    for item in counts.split(","):
        match = re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", item.strip())
        if not match:
            break
        node -= int(match[2] or 1)
        if node < 0:
            return int(match[1])
    return 0
