from pathlib import Path

import psutil
import pytest

from autotune.search.launch.failures import explain
from autotune.search.launch.launch import Watch
from autotune.search.launch.launcher import Launcher
from autotune.search.launch.supervisor import Supervisor
from autotune.search.launch.target import model_target
from autotune.search.mailbox import Ending
from autotune.tuning.measure import TrialFailed, Window
from autotune.tuning.settings import Settings


@pytest.fixture
def launchers():
    return []


@pytest.fixture
def supervise(launchers):
    def start(build):
        target = model_target(f"{Path(__file__).with_name('workloads.py')}:{build}", None)
        launchers.append(Launcher(target, None, Watch(None, 0)))
        supervisor = Supervisor(launchers[-1])
        supervisor.launch()
        return supervisor

    yield start
    for launcher in launchers:
        launcher.close()


def window(workers, batches=12, **details):
    return Window(settings=Settings().updated(num_workers=workers), warm=2, batches=batches, **details)


@pytest.mark.usefixtures("forked")
def test_many_trials_share_a_launch_and_a_replay_survives_a_step_that_edits_its_batch(supervise):
    supervisor = supervise("fragile")
    timings = [supervisor.time(one) for one in (window(0), window(0, replay=True), window(1))]
    assert [timing.batches for timing in timings] == [12, 12, 12]
    assert [(timing.wait > 0, timing.worker_cpu > 0) for timing in timings] == [
        (True, False),
        (False, False),
        (True, True),
    ]
    assert supervisor.launches == 1


@pytest.mark.usefixtures("forked")
def test_a_killed_worker_a_hang_and_a_leak_each_cost_one_trial_and_leave_no_process(supervise, launchers):
    before = set(psutil.Process().children(recursive=True))
    supervisor = supervise("fragile")
    budget = supervisor.time(window(0)).ram_bytes + 600_000_000
    with pytest.raises(TrialFailed, match="worker was killed"):
        supervisor.time(window(2))
    with pytest.raises(TrialFailed, match=r"hung at workloads.py:\d+ in __getitem__"):
        supervisor.time(window(3))
    launchers[0].watch = Watch(budget, 0)
    with pytest.raises(TrialFailed, match="went over"):
        supervisor.time(window(4, batches=80))
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.usefixtures("forked")
def test_workers_that_in_process_loading_has_spoilt_get_a_clean_launch(supervise):
    supervisor = supervise("opens_a_global")
    assert (supervisor.time(window(1)).batches, supervisor.launches) == (12, 2)


@pytest.mark.parametrize(
    ("kind", "text", "words"),
    [
        ("hung", "RuntimeError: unable to allocate shared memory(shm) for file </torch_1_2_3>", "--shm-size"),
        ("failed", "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.", "--shm-size"),
        ("failed", "RuntimeError: Too many open files. Communication with the workers", "ulimit -n"),
        ("failed", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", "VRAM"),
        ("failed", "Caught RuntimeError in pin memory thread for device 0.\nCUDA error: out of memory", "pinning off"),
        ("failed", "RuntimeError: Cannot re-initialize CUDA in forked subprocess.", "--start-method spawn"),
        ("failed", "OSError: [WinError 1455] The paging file is too small", "page file"),
    ],
)
def test_known_failures_get_their_fix(kind, text, words):
    assert words in explain(Ending(kind), text, Settings(num_workers=2)).fix
