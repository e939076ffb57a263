import os
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from autotune import Profile, load_profile
from autotune.search.launch.unhooked import skips_the_hook
from tests.commands.support import processes_in, snapshot, wait_until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses signals and sh")

PRELUDE = """import os, sys, time, torch
from torch.utils.data import DataLoader
weight = torch.ones(1, requires_grad=True)
def step(batch):
    weight.sum().backward()
    time.sleep(0.02)
"""


@pytest.fixture
def script(tmp_path):
    def write(body):
        (tmp_path / "train.py").write_text(PRELUDE + body)
        return sys.executable, "train.py"

    return write


@pytest.fixture
def search_until(autotune_command, tmp_path):
    """Search up to that many timings, and then press Ctrl-C. Return the profile, and what was said until then."""

    def search(timings, *arguments):
        command, said = [*autotune_command, "search", "--out=p.yaml", *arguments], ""
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as searching:
            while said.count("batches/s") < timings and (line := searching.stderr.readline()):
                said += line
            searching.send_signal(signal.SIGINT)
            searching.communicate()
        assert said.count("batches/s") == timings, said
        return load_profile(tmp_path / "p.yaml"), said

    return search


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("print('done')", ["no DataLoader was seen", "| done"]),
        ("raise ValueError('no such shard')", ["ValueError: no such shard"]),
        ("for b in DataLoader(range(99)):\n step(b); torch.save(weight, 'last.pt')", ["last.pt", "too soon"]),
        ("for b in DataLoader(range(99)): pass", ["--loader: train.py:7"]),
    ],
    ids=["no loader", "fails", "saves too soon", "no backward pass"],
)
@pytest.mark.usefixtures("forked")
def test_a_script_that_cannot_be_tuned_gets_the_reason_and_nothing_is_written(
    script, autotune_cli, tmp_path, body, words
):
    done = autotune_cli("search", "--", *script(body))
    assert (done.returncode, done.stdout) == (1, "")
    assert all(word in done.stderr for word in words), done.stderr
    assert "\nTraceback" not in done.stderr
    assert os.listdir(tmp_path) == ["train.py"]


@pytest.mark.usefixtures("forked")
def test_the_ceiling_is_cut_to_fit_a_script_that_saves_early(script, search_until):
    command = script(
        "for n, b in enumerate(DataLoader(range(999))):\n step(b)\n if n == 15: torch.save(weight, 'last.pt')"
    )
    profile, said = search_until(2, "--", *command)
    assert "ceiling" in profile.evidence
    assert said.count("launching again") <= 3


@pytest.mark.usefixtures("forked")
def test_a_search_that_timed_the_guard_says_so_of_the_files_that_are_not_allowed(script, search_until, tmp_path):
    for folder in ("allowed", "memo"):
        (tmp_path / folder).mkdir()
    command = script("""
class Data:
    def __len__(self): return 9999
    def __getitem__(self, index):
        for folder in ("memo", "allowed"): open(f"{folder}/{index}.npy", "w")
        return index
for batch in DataLoader(Data(), 2): step(batch)
""")
    profile, _ = search_until(2, "--allow-write=allowed", "--", *command)
    assert f"such as {tmp_path / 'memo'}" in profile.evidence["unreliable_because"]
    assert (bool(os.listdir(tmp_path / "allowed")), os.listdir(tmp_path / "memo")) == (True, [])


@pytest.mark.parametrize("line", ["PYTHONPATH=. {python} train.py", "{python} -uI train.py"])
def test_a_python_without_the_hook_is_stopped_before_it_writes(autotune_cli, tmp_path, line):
    (tmp_path / "train.py").write_text("import time; time.sleep(60); open('last.pt', 'w')")
    done = autotune_cli("search", "--", "sh", "-c", line.format(python=sys.executable) + "; touch after")
    assert (done.returncode, "hook did not load" in done.stderr) == (1, True)
    assert os.listdir(tmp_path) == ["train.py"]


@pytest.mark.parametrize(
    ("line", "skips"),
    [
        ("python -I a.py", True),
        ("python3.12 -W ignore -uE a.py", True),
        ("python a.py -S", False),
        ("python -mI", False),
    ],
)
def test_pythons_own_flags_are_told_from_the_scripts(line, skips):
    assert skips_the_hook(line.split()) == skips


@pytest.mark.parametrize("number", [signal.SIGINT, getattr(signal, "SIGKILL", None)], ids=["Ctrl-C", "SIGKILL"])
def test_stopping_autotune_leaves_no_process_and_no_checkpoint(script, tmp_path, number):
    (out := tmp_path / "out").mkdir()
    (out / "config.json").write_text("the last run's")
    command = script("""
open("out/config.json", "w").write("this run's")
try:
    for batch in DataLoader(range(99999), collate_fn=lambda rows: time.sleep(0.04)): step(batch)
finally:
    torch.save(weight, "out/last.pt")
""")
    search = [sys.executable, "-m", "autotune", "search", "--out", "p.yaml", "--", *command]
    environment = {**os.environ, "XDG_STATE_HOME": str(tmp_path / "state")}
    with subprocess.Popen(search, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as searching:
        next(line for line in searching.stderr if "ceiling" in line)
        searching.send_signal(number)
    wait_until(lambda: not processes_in(tmp_path))
    assert os.listdir(out) == ["config.json"]
    if number == signal.SIGINT:
        assert (out / "config.json").read_text() == "the last run's"
        assert load_profile(tmp_path / "p.yaml").evidence["verdict"] == "unconfirmed"
    else:
        assert b"the last run's" in snapshot(tmp_path / "state").values()


CTRL_C_IN_A_FINALIZER = """
import os, runpy, signal
from autotune.report.progress import Progress
class Garbage:
    def __del__(self): signal.raise_signal(signal.SIGINT)
def say(progress, text, say=Progress.say):
    if text.startswith("ceiling"):
        Garbage()
        reader, writer = os.pipe()
        os.close(reader), os.dup2(writer, 2)
    say(progress, text)
Progress.say = say
runpy.run_module("autotune", run_name="__main__")
"""


def test_a_ctrl_c_that_python_drops_and_that_ends_the_pipes_reader_still_leaves_a_profile(script, tmp_path):
    command = script("for batch in DataLoader(range(99999), collate_fn=lambda rows: time.sleep(0.04)): step(batch)")
    search = [sys.executable, "-c", CTRL_C_IN_A_FINALIZER, "search", "--out", "p.yaml", "--", *command]
    subprocess.run(search, cwd=tmp_path, capture_output=True, check=False)
    assert load_profile(tmp_path / "p.yaml").evidence["ended_because"] == "the search was interrupted."


@pytest.mark.usefixtures("forked")
def test_every_epoch_of_a_search_is_whole_and_accumulation_is_timed_in_whole_steps(script, search_until):
    command = script("""
class Slow(torch.utils.data.Dataset):
    def __len__(self): return 24
    def __getitem__(self, i): time.sleep(0.01); return i
optimizer = torch.optim.SGD([weight], lr=0)
make = lambda data, shuffle: DataLoader(data, shuffle=shuffle)
held_out, train = make(range(3), False), make(Slow(), True)
while True:
    list(held_out)
    seen = []
    for batch in train:
        seen.append(int(batch))
        weight.sum().backward()
        time.sleep(0.02)
        if len(seen) % 3 == 0: optimizer.step()
    assert sorted(seen) == list(range(24))  # only the ceiling, which replays batches, may trip this
""")
    profile, _ = search_until(3, "--for", "pytorch", "--", *command)
    assert (profile.workload["dataset"], profile.workload["accumulation"]) == ("Slow", 3)
    assert len(profile.evidence["trials"]) > 1
    assert "rejections" not in profile.evidence


def test_a_missing_main_guard_is_named_and_the_search_goes_on(script, autotune_cli):
    command = script("""
class Slow(torch.utils.data.Dataset):
    def __len__(self): return 99999
    def __getitem__(self, i): time.sleep(0.02); return i
for batch in DataLoader(Slow()): step(batch)
""")
    done = autotune_cli("search", "--start-method", "spawn", "--for", "pytorch", "--", *command)
    assert (done.returncode, "main guard" in done.stdout) == (0, True), done.stderr


def test_a_rank_that_dies_ends_the_launch_instead_of_deadlocking(script, autotune_cli, tmp_path):
    python, file = script("""
torch.distributed.init_process_group("gloo")
for number, batch in enumerate(DataLoader(range(9999))):
    step(batch)
    torch.distributed.barrier()
    if number == 5 and torch.distributed.get_rank(): os.kill(os.getpid(), 9)
""")
    done = autotune_cli(
        "search", "--", python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", file
    )
    assert (done.returncode, "Nothing could be measured" in done.stderr) == (1, True)
    assert not processes_in(tmp_path)


def test_another_interpreter_needs_only_torch_and_loader_names_the_one_to_tune(script, autotune_cli, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    [packages] = (tmp_path / "other").glob("lib/*/site-packages")
    ours = ("autotune", "_autotune", "_editable", "yaml", "psutil", "optuna", "click", "rich", "scipy", "pynvml")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(ours) and entry.suffix != ".pth":
            (packages / entry.name).symlink_to(entry)
    _, file = script(
        "first = DataLoader(range(5))\nsecond = DataLoader(range(9999))\nfor b in second: time.sleep(0.05)"
    )
    done = autotune_cli("search", "--loader", "train.py:8", "--out", "p.yaml", "--", "other/bin/python", file)
    assert done.returncode == 0, done.stderr
    assert load_profile(tmp_path / "p.yaml").workload["samples"] == 9999


def test_run_passes_streams_signals_and_the_exit_code_through_and_leaves_validation_alone(script, tmp_path):
    Profile(loader={"num_workers": 1}).save(tmp_path / "p.yaml")
    command = script("""
import signal
held_out, shuffled = DataLoader(range(3)), DataLoader(range(9), shuffle=True)
list(held_out), list(shuffled)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
print(input(), held_out.num_workers, shuffled.num_workers, flush=True)
while True: time.sleep(0.1)  # Python misses a signal that comes just before a sleep""")
    run = [sys.executable, "-m", "autotune", "run", "--profile", "p.yaml", "--", *command]
    with subprocess.Popen(run, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as running:
        print("hello", file=running.stdin, flush=True)
        assert running.stdout.readline() == "hello 0 1\n"
        running.terminate()
    assert running.returncode == 7


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("search", 2, "either --model"),
        ("search --model demo -- python x.py", 2, "either --model"),
        ("search --model demo --budget -1", 2, "positive"),
        ("search --model demo --ram-budget 8", 2, "not a size"),
        ("search --model demo --for pytorh", 2, "Did you mean pytorch"),
        ("search --model demo --for pytorch --threads", 2, "cannot express"),
        ("search --loader x -- python x.py", 2, "FILE:LINE"),
        ("search --model missing.py:build", 1, "missing.py"),
        ("search --model demo --out notes.txt", 1, "not a valid profile"),
        ("search --model demo --out notes.txt/p.yaml", 1, "not a writable folder"),
        ("search --model demo --budget 0.6", 1, "Raise --budget"),
        ("search -- train.py", 1, "python train.py"),
        ("run --profile missing.yaml -- python", 1, "no such file"),
    ],
)
def test_wrong_usage_exits_2_and_what_cannot_be_done_exits_1(autotune_cli, tmp_path, arguments, code, words):
    (tmp_path / "notes.txt").write_text("mine")
    done = autotune_cli(*arguments.split())
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (code, True, False), done.stderr
    assert snapshot(tmp_path) == {Path("notes.txt"): b"mine"}
