"""Real training scripts, unchanged, through `search` and `run`. Speeds are for the benchmarks."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from itertools import dropwhile
from pathlib import Path

import pytest

from autotune import load_profile
from autotune.hook_environment import LIVE_VARIABLE, PROFILE_VARIABLE
from tests.commands.scripts import SCRIPTS, script_command
from tests.commands.support import processes_in, snapshot
from tests.forked import client

TRAINING_LOADER_LINES = {
    "plain": "train_loader = ",
    "hf_trainer": "trainer.train(",
    "lightning_fit": "DataLoader(",
    "hydra_app": "DataLoader(",
    "ddp": "loader = ",
}
# One worker hides this loading, for a gain that few rounds confirm. So a search is short, yet switches settings.
INPUT_BOUND = {"sample_sleep": 0.0015, "step_sleep": 0.02}


@pytest.fixture(scope="module")
def frameworks():
    libraries = "hydra", "lightning", "transformers.trainer", "torch._dynamo"
    with client.serving(*libraries, OMP_NUM_THREADS="1") as address:  # as torchrun sets it
        yield address


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def without_torchrun(command):
    return [sys.executable, *dropwhile(lambda word: not word.endswith(".py"), command)]


def two_ranks():
    """What torchrun would tell them."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    return [shared | {"RANK": one, "LOCAL_RANK": one} for one in "01"]


@pytest.fixture
def train(frameworks, tmp_path, tmp_path_factory):
    """What a command prints. `orders` are the hook's, by variable."""

    def run(command, **orders):
        log = tmp_path_factory.mktemp("log") / "output"
        environment = os.environ | {name: json.dumps(order) for name, order in orders.items()}
        script = without_torchrun(command)
        with log.open("ab") as output:
            options = {"stdout": output, "stderr": subprocess.STDOUT, "cwd": tmp_path, "address": frameworks}
            ranks = two_ranks() if "torch.distributed.run" in command else [{}]
            processes = [client.Forked(script, environment | rank, **options) for rank in ranks]
        assert {process.wait() for process in processes} == {0}, log.read_text()
        return log.read_text()

    return run


def loss_in(output):
    return re.search(r"loss=(\S+)", output)[1]


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_tuned_job_ends_with_the_plain_runs_loss_also_when_resumed(script, tmp_path, train, autotune_cli):
    def command(out, epochs, **more):
        return script_command(script, tmp_path / out, epochs=epochs, size=64, batch_size=4, save_every=10, **more)

    def tuned(epochs):
        options = {"began": time.time(), "state_folder": str(tmp_path)}
        return train(command("tuned", epochs, sample_sleep=0.02), **{LIVE_VARIABLE: options})

    expected, outputs = loss_in(train(command("plain", 2))), [tuned(2)]
    if script == "ddp":
        launched = autotune_cli("run", "--", *command("by torchrun", 2, sample_sleep=0.02))
        assert launched.returncode == 0, launched.stderr
        outputs.append(launched.stdout + launched.stderr)
    for said in outputs:
        assert (loss_in(said), "starting and stopping" in said) == (expected, True)
        assert (said.count("Where the job's"), "your settings:" in said) == (1, False)
    assert loss_in(tuned(3)) == loss_in(train(command("plain", 3)))
    assert not processes_in(tmp_path)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_search_leaves_the_output_as_it_was_and_its_profile_trains_to_the_same_loss(
    script, tmp_path, train, frameworks, monkeypatch
):
    out, short = tmp_path / "out", {"size": 256, "save_every": 20}
    expected = loss_in(train(script_command(script, out, **short)))
    before = snapshot(out)

    # It resumes from the checkpoints that are there, and would rotate or overwrite them.
    long = {"size": 4000, "epochs": 9, "save_every": 400 if script == "plain" else 110, **INPUT_BOUND}
    autotune = [sys.executable, "-m", "autotune"]
    if script != "ddp":  # imports take longer than the trials. Under torchrun, each Python starts afresh
        monkeypatch.setenv(client.ADDRESS_VARIABLE, frameworks)
        autotune = [sys.executable, client.__file__]
    search = [*autotune, "search", "--out=p.yaml", "--json", "--"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(search + script_command(script, out, **long), cwd=tmp_path, **pipes) as searching:
        if script != "plain":  # to keep the suite short, Ctrl-C follows the ceiling, a trial and a stopped save
            said = ""
            while (said.count("batches/s") < 3 or "stopped launch" not in said) and (
                line := searching.stderr.readline()
            ):
                said += line
            searching.send_signal(signal.SIGINT)
        output, errors = searching.communicate()
    assert searching.returncode == 0, errors
    assert snapshot(out) == before
    assert not processes_in(tmp_path)
    profile = load_profile(tmp_path / "p.yaml")
    assert json.loads(output) == profile.to_dict()
    assert len(profile.evidence["trials"]) > 1
    file, line = profile.workload["loader"].rsplit(":", 1)
    assert TRAINING_LOADER_LINES[script] in Path(file).read_text().splitlines()[int(line) - 1]
    assert (profile.workload["samples"], profile.workload.get("ranks")) == (4000, 2 if script == "ddp" else None)

    shutil.rmtree(out)
    pipeline = {"num_workers": 2, "prefetch_factor": 2, "persistent_workers": True, "collation_queue_size": 1}
    fixed = {"loader": profile.loader, "pipeline": pipeline, "options": profile.options, "workload": profile.workload}
    said = train(script_command(script, out, **short), **{PROFILE_VARIABLE: fixed})
    assert loss_in(said) == expected
    assert [text for text in said.splitlines() if "autotune: " in text] == [
        f"autotune: the loader at {file}:{line} uses 2 pooled workers, prefetch 2, persistent, queue 1"
    ]


def test_two_nodes_agree_through_relaunches_and_write_one_profile(tmp_path, frameworks):
    nodes, command = [], script_command("ddp", tmp_path / "out", size=8000, save_every=130, **INPUT_BOUND)
    for rank in two_ranks():  # each is its node's only one, as under srun
        environment = os.environ | rank | {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        options = ["--json", "--for=pytorch", f"--out=node{rank['RANK']}.yaml"]
        search = [sys.executable, client.__file__, "search", *options, "--", *without_torchrun(command)]
        environment[client.ADDRESS_VARIABLE] = frameworks
        nodes.append(subprocess.Popen(search, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True))
    leader, follower = (json.loads(node.communicate(timeout=500)[0]) for node in nodes)
    assert leader == follower
    assert (leader["workload"]["ranks"], leader["workload"]["nodes"]) == (2, 2)
    assert leader["evidence"]["launches"] > 1
    assert [path.name for path in tmp_path.iterdir()] == ["node0.yaml"]
    assert not processes_in(tmp_path)
