import re
import sys
from pathlib import Path

import pytest

from autotune.errors import AutotuneError
from autotune.search.launch.failures import explain
from autotune.search.launch.launch import Watch
from autotune.search.launch.launcher import Launcher
from autotune.search.launch.supervisor import Supervisor
from autotune.search.launch.target import command_target, model_target
from autotune.search.mailbox import Ending
from autotune.tuning.measure import TrialFailed, Window
from autotune.tuning.settings import Settings
from tests.commands.support import processes_in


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
def test_a_killed_worker_a_hang_and_a_leak_each_cost_one_trial_and_leave_no_process(
    supervise, launchers, tmp_path, monkeypatch
):
    # Its folder marks a launch's processes. Our descendants would lack orphans, and include the fork server's own.
    monkeypatch.chdir(tmp_path)
    supervisor = supervise("fragile")
    assert processes_in(tmp_path)
    budget = supervisor.time(window(0)).ram_bytes + 600_000_000
    with pytest.raises(TrialFailed, match="worker was killed"):
        supervisor.time(window(2))
    with pytest.raises(TrialFailed, match=r"hung at workloads.py:\d+ in __getitem__"):
        supervisor.time(window(3))
    launchers[0].watch = Watch(budget, 0)
    with pytest.raises(TrialFailed, match="went over"):
        supervisor.time(window(4, batches=80))
    assert not processes_in(tmp_path)


@pytest.mark.usefixtures("forked")
def test_the_queues_thread_and_its_openmp_team_are_gone_in_later_trials(supervise, launchers):
    def counts():
        return re.findall(r"queue threads: (\d)", launchers[0].current.output())[-5:]

    supervisor = supervise("notes_queue_threads")
    supervisor.time(Window(settings=Settings(stock=False).updated(collation_queue_size=2), warm=2, batches=30))
    assert counts() == ["1"] * 5
    supervisor.time(window(1))
    assert counts() == ["0"] * 5


@pytest.mark.usefixtures("forked")
def test_workers_that_in_process_loading_has_spoilt_get_a_clean_launch(supervise):
    supervisor = supervise("opens_a_global")
    assert (supervisor.time(window(1)).batches, supervisor.launches) == (12, 2)


CRASHING = """import os, resource, signal
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
print("OSError: this one was handled")
def decode(): os.kill(os.getpid(), signal.{})
decode()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="uses signals and sh")
@pytest.mark.parametrize(
    ("name", "wrapper", "words"),
    [
        ("SIGSEGV", [], r"a crash in native code \(Segmentation fault\) at train.py:4 in decode"),
        ("SIGBUS", ["sh", "-c", '"$@"; exit 1', "sh"], r"a crash in native code \(Bus error\) at train.py:4"),
        ("SIGTERM", [], r"failed with signal 15 \(Terminated"),
    ],
)
def test_a_launch_that_dies_of_a_signal_says_which_and_where(tmp_path, monkeypatch, name, wrapper, words):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(CRASHING.format(name))
    launcher = Launcher(command_target([*wrapper, sys.executable, "train.py"], None), None, Watch(None, 0))
    with pytest.raises(AutotuneError) as raised:
        Supervisor(launcher).launch()
    launcher.close()
    assert re.search(words, str(raised.value).splitlines()[0])
    assert ("line 4 in decode" in launcher.log.read_text()) == (name != "SIGTERM")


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
