"""Real training scripts, unchanged, through `search` and `run`. Speeds are for the benchmarks."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest

from autotune import load_profile
from benchmarks.parts.commands import SCRIPTS, script_command
from tests.commands.support import loss_in, processes_in, snapshot

TRAINING_LOADER_LINES = {
    "plain": "train_loader = ",
    "hf_trainer": "trainer.train(",
    "lightning_fit": "DataLoader(",
    "hydra_app": "DataLoader(",
    "ddp": "loader = ",
}
# One worker hides this loading, so a search is short, yet switches settings.
SLIGHTLY_INPUT_BOUND = {"sample_sleep": 0.0005, "step_sleep": 0.015}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_search_leaves_the_output_as_it_was_and_its_profile_trains_to_the_same_loss(script, tmp_path, autotune_cli):
    out, short = tmp_path / "out", {"size": 256, "save_every": 20}
    expected = loss_in(
        subprocess.run(script_command(script, out, **short), cwd=tmp_path, capture_output=True, text=True)
    )
    before = snapshot(out)

    # It resumes from the checkpoints that are there, and would rotate or overwrite them.
    long = {"size": 4000, "epochs": 9, "save_every": 400 if script == "plain" else 90, **SLIGHTLY_INPUT_BOUND}
    search = [sys.executable, "-m", "autotune", "search", "--out=p.yaml", "--json", "--"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(search + script_command(script, out, **long), cwd=tmp_path, **pipes) as searching:
        if script != "plain":  # to keep the suite short, Ctrl-C follows the ceiling and two trials
            list(islice((line for line in searching.stderr if "batches/s" in line), 4))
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
    replace(profile, pipeline=pipeline).save(tmp_path / "p.yaml")
    done = autotune_cli("run", "--profile", "p.yaml", "--", *script_command(script, out, **short))
    assert loss_in(done) == expected
    assert [text for text in done.stderr.splitlines() if "autotune: " in text] == [
        f"autotune: the loader at {file}:{line} uses 2 pooled workers, prefetch 2, persistent, queue 1"
    ]


def test_two_nodes_agree_through_relaunches_and_write_one_profile(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    nodes = []
    for rank in range(2):
        command = script_command("ddp", tmp_path / "out", size=8000, save_every=300, **SLIGHTLY_INPUT_BOUND)
        command[3:5] = ["--nnodes=2", f"--node-rank={rank}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        search = [
            sys.executable,
            "-m",
            "autotune",
            "search",
            "--json",
            "--for=pytorch",
            "--out",
            f"node{rank}.yaml",
            "--",
            *command,
        ]
        nodes.append(subprocess.Popen(search, cwd=tmp_path, stdout=subprocess.PIPE, text=True))
    leader, follower = (json.loads(node.communicate(timeout=500)[0]) for node in nodes)
    assert leader == follower
    assert (leader["workload"]["ranks"], leader["workload"]["nodes"]) == (2, 2)
    assert [path.name for path in tmp_path.iterdir()] == ["node0.yaml"]
    assert not processes_in(tmp_path)
