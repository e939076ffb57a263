"""Simulated nodes with many ranks. The launcher, its bindings and the kernel's figures are stand-ins."""

import ctypes
import mmap
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from autotune.job import watching
from autotune.job.live import footprint
from autotune.probe import pages, peers, share, turns
from autotune.probe.cgroup import Cgroups
from autotune.probe.machine import probe_machine
from autotune.tuning.settings import Settings
from autotune.units import GB, MB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
CORES, RAM, TRAINER = 256, 1024 * GB, 1 * GB
MANY = Settings(num_workers=1000, prefetch_factor=2, stock=False)


@pytest.fixture
def node(monkeypatch, tmp_path):
    """Return each rank's room, given the variables, the ranks' masks and the cgroup's files."""
    monkeypatch.setattr(os, "cpu_count", lambda: CORES)
    monkeypatch.setattr(share, "own_cgroups", lambda: Cgroups((tmp_path,), (tmp_path,)))
    monkeypatch.setattr(share, "proc_sizes", lambda _: {"MemAvailable": RAM})
    monkeypatch.setattr(footprint, "proc_sizes", lambda _: {"RssAnon": TRAINER})
    monkeypatch.setattr(footprint, "resident_bytes", lambda _: TRAINER)
    monkeypatch.setattr(footprint.multiprocessing, "active_children", list)

    def rooms(variables, masks, cgroup=()):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        for name, value in dict(cgroup).items():
            (tmp_path / name).write_text(str(value))
        monkeypatch.setattr(peers, "peers", lambda: list(range(1, len(masks) + 1)))
        found = []
        for mask in masks:
            monkeypatch.setattr(os, "sched_getaffinity", lambda pid, own=mask: set([own, *masks][pid]))
            found.append(footprint.Footprint(None).room(10 * MB, forks=True))
        return found

    return rooms


def masks_for(binding, ranks, cores=CORES):
    groups = {"unbound": 1, "by socket": 2, "exclusive": ranks}[binding]
    return [
        range(cores // groups * (at := rank * groups // ranks), cores // groups * (at + 1)) for rank in range(ranks)
    ]


def torchrun(ranks):
    return {"LOCAL_WORLD_SIZE": ranks, "TORCHELASTIC_RUN_ID": "job"}


def slurm(tasks, step=False):
    variables = {"CPUS_PER_TASK": 128 // tasks, "TASKS_PER_NODE": tasks, "MEM_PER_NODE": 256 * 1024}
    if step:
        variables["STEP_TASKS_PER_NODE"] = tasks
    return {f"SLURM_{name}": value for name, value in variables.items()}


LAUNCHES = {
    "srun": lambda ranks: slurm(ranks, step=True),
    "torchrun in a batch script": lambda ranks: slurm(ranks) | torchrun(ranks),
    "torchrun in one task": lambda ranks: slurm(1, step=True) | torchrun(ranks),
    "torchrun in each of two tasks": lambda ranks: slurm(2, step=True) | torchrun(ranks // 2),
    "mpirun in a batch script": lambda ranks: slurm(ranks) | {"OMPI_COMM_WORLD_LOCAL_SIZE": ranks},
}


@pytest.mark.parametrize("binding", ["unbound", "by socket", "exclusive"])
@pytest.mark.parametrize("ranks", [8, 64])
class TestAllRanksTogether:
    @pytest.mark.parametrize("launch", LAUNCHES)
    def test_use_slurms_cores_and_stay_within_its_memory(self, node, launch, ranks, binding):
        rooms = node(LAUNCHES[launch](ranks), masks_for(binding, ranks))
        workers = [room.trimmed(MANY, Settings()).processes for room in rooms]
        assert sum(room.cores for room in rooms) == 128
        assert 128 * GB < sum((1 + count) * TRAINER for count in workers) < 256 * GB

    def test_use_a_containers_cores_and_stay_within_its_memory(self, node, ranks, binding):
        limits = {"cpu.max": "9600000 100000", "memory.max": 300 * GB, "memory.current": ranks * TRAINER}
        rooms = node(torchrun(ranks), masks_for(binding, ranks), limits)
        taken = [(room, room.trimmed(MANY, Settings())) for room in rooms]
        assert sum(room.cores for room in rooms) == 96
        assert all(room.fits(settings, Settings()) for room, settings in taken)
        assert sum(TRAINER + room.fork_bytes + room.bytes_for(settings) for room, settings in taken) < 300 * GB

    def test_use_each_core_that_they_are_confined_to_once(self, node, ranks, binding):
        rooms = node(torchrun(ranks), masks_for(binding, ranks, 128))
        assert {room.cores for room in rooms} == {128 / ranks}
        assert probe_machine().to_full_dict()["per_rank"]["cores"] == 128 / ranks


def test_ranks_that_crowd_one_socket_divide_it(node):
    rooms = node(torchrun(8), [range(48)] * 6 + [range(48, 96)] * 2)
    assert [room.cores for room in rooms] == [8] * 6 + [24] * 2


def test_where_a_cgroup_enforces_slurms_limit_shared_pages_count_once(node):
    (room,) = node({"SLURM_MEM_PER_NODE": 16 * 1024}, [range(8)], {"memory.max": 16 * 2**30, "memory.current": TRAINER})
    assert room.trimmed(MANY, Settings()).processes > 16


def test_near_slurms_limit_ram_is_short(node):
    node({"SLURM_MEM_PER_NODE": 8 * 1000} | torchrun(8), [range(8)])
    assert footprint.Footprint(None).poll().kind == "ram_is_short"


RANK = """import os, sys
from autotune.probe.peers import peers, ranks_on_these_cores
os.sched_setaffinity(0, [int(sys.argv[1])])
print(flush=True), input()
print(len(peers()), ranks_on_these_cores(3), flush=True), input()
"""
LAUNCHER = """import subprocess, sys
_, first, second, *rank = sys.argv
ranks = [subprocess.Popen([*rank, core], stdin=-1, stdout=-1, bufsize=0) for core in (first, first, second)]
for _ in range(2):
    said = [rank.stdout.readline().decode().strip() for rank in ranks]
    [rank.stdin.write(b"\\n") for rank in ranks]
print(said)
"""


@pytest.mark.parametrize("script", [[], ["sh", "-c", '"$@"; true', "sh"]], ids=["directly", "through a script"])
def test_real_ranks_see_which_of_them_are_bound_elsewhere(script):
    if len(cores := sorted(os.sched_getaffinity(0))) < 2 or not Path("/proc/thread-self/children").exists():
        pytest.skip("needs two cores, and a kernel that lists children")
    command = [sys.executable, "-Sc", LAUNCHER, *map(str, cores[:2]), *script, sys.executable, "-Sc", RANK]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True) == "['3 2', '3 2', '3 1']\n"


def share_lost_to_checks(monkeypatch, ranks):
    """Ranks that meet after each step of 50 ms, whose clocks differ by milliseconds. Counting pages takes 5 ms."""
    chance, clock = random.Random(0), SimpleNamespace(now=0.0, skew=0.0)
    fake = SimpleNamespace(perf_counter=lambda: clock.now, time=lambda: 1.8e9 + clock.now + clock.skew)

    def taking(seconds, result):
        def call(*_):
            clock.now += seconds * chance.uniform(0.8, 1.2)
            return result

        return call

    for module in (footprint, turns):
        monkeypatch.setattr(module, "time", fake)
    allocation = footprint._allocation()
    monkeypatch.setattr(footprint, "_allocation", lambda: allocation)
    monkeypatch.setattr(footprint, "usable_cores", taking(0.001, 16))
    monkeypatch.setattr(footprint, "has_ranks", lambda: True)
    monkeypatch.setattr(footprint, "open_file_limit", lambda: None)
    monkeypatch.setattr(footprint, "available_ram_bytes", taking(0.0005, RAM))
    monkeypatch.setattr(footprint, "pages_of", taking(0.005, pages.Pages(MB, MB, 0)))
    monkeypatch.setattr(footprint.multiprocessing, "active_children", lambda: [SimpleNamespace(pid=1)] * 4)
    members = [(footprint.Footprint(100 * GB, added_workers=lambda: 4), chance.gauss(0, 0.002)) for _ in range(ranks)]
    steps, began = 2000, 0.0
    for _ in range(steps):
        ends = []
        for rank, clock.skew in members:
            clock.now = began
            if clock.now >= rank.due:
                rank.poll()
            ends.append(clock.now)
        began = max(ends) + 0.05
    return 1 - steps * 0.05 / began


@pytest.mark.parametrize("ranks", [8, 64])
def test_the_ranks_checks_fall_in_the_same_steps(monkeypatch, ranks):
    assert 0.002 < share_lost_to_checks(monkeypatch, ranks) < 0.01


@pytest.mark.parametrize("hidden", [("smaps_rollup",), ("smaps_rollup", "smaps")])
def test_a_budget_holds_where_the_kernel_reports_less(monkeypatch, hidden):
    monkeypatch.setattr(pages, "proc_sizes", lambda report: {} if report.endswith(hidden) else share.proc_sizes(report))
    assert footprint.Footprint(20 * MB).poll().detail("is_budget")


def test_files_that_are_mapped_later_do_not_use_up_the_budget(monkeypatch):
    monkeypatch.setattr(footprint, "available_ram_bytes", lambda: None)
    monkeypatch.setattr(footprint.multiprocessing, "active_children", list)
    budget, shortages = footprint.Footprint(3 * GB), []
    for own, files in [(1, 1), (1, 9), (2, 9)]:
        monkeypatch.setattr(footprint, "pages_of", {os.getpid(): pages.Pages((own + files) * GB, 0, files * GB)}.get)
        shortages.append(bool(budget.poll()))
    assert shortages == [False, False, True]


def test_a_budget_that_cannot_be_enforced_gets_a_warning(monkeypatch, capsys):
    monkeypatch.setattr(pages, "proc_sizes", lambda _: {})
    monkeypatch.setattr(watching, "_said", set())
    assert footprint.Footprint(20 * MB).poll() is None
    assert "--ram-budget cannot be enforced" in capsys.readouterr().err


def test_on_a_simulated_macos_free_and_held_memory_are_known(monkeypatch):
    def statistics(_host, _flavour, counts, _length):
        counts[:4] = 3, 100, 4, 100
        return 0

    def usage(_pid, _flavour, words):
        words[8:10] = 999, 555

    system = SimpleNamespace(mach_host_self=int, host_statistics64=statistics, proc_pid_rusage=usage)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(ctypes, "CDLL", lambda _: system)
        assert (share.available_ram_bytes(), pages.resident_bytes(1)) == (7 * mmap.PAGESIZE, 555)


def test_each_process_of_a_sweep_counts_its_start_up_from_its_own_start(tmp_path):
    trial = "import torch; from autotune.job.live import job; print(job.current().options.began)"
    sweep = (
        f"import subprocess, sys, time; print(time.time(), flush=True); subprocess.run({[sys.executable, '-c', trial]})"
    )
    command = [sys.executable, "-m", "autotune", "run", "--", sys.executable, "-c", sweep]
    printed = subprocess.check_output(command, env=os.environ | {"XDG_STATE_HOME": str(tmp_path)})
    launched, began = map(float, printed.split())
    assert launched < began < time.time()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows it")
def test_a_child_reads_its_launchers_cpu_time():
    child = "from autotune.probe.peers import launcher_cpu_seconds; print(launcher_cpu_seconds())"
    before = sum(os.times()[:2])
    read = float(subprocess.check_output([sys.executable, "-c", child]))
    assert before - 0.001 <= read <= sum(os.times()[:2]) + 0.001
