"""`python trainers.py FOLDER`: runs and resumes each of tests/scripts, plain and tuned, and imports only once."""

import gc
import itertools
import json
import multiprocessing
import os
import runpy
import socket
import sys
import time
from importlib import import_module
from pathlib import Path

from autotune.hook.start import start
from autotune.hook_environment import LIVE_VARIABLE
from benchmarks.parts.commands import SCRIPTS, script_command

SIZES, SLOWNESS = {"size": 64, "batch_size": 4, "save_every": 10}, {"sample_sleep": 0.02}


def run(command, log, environment):
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(1, 2)
    sys.argv = command[next(at for at, word in enumerate(command) if word.endswith(".py")) :]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    start()
    runpy.run_path(sys.argv[0], run_name="__main__")


def ranks():
    """What torchrun would tell two."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    return [shared | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "RANK": one, "LOCAL_RANK": one} for one in "01"]


def main(folder):
    gc.freeze()
    for name, side, epochs in itertools.product(SCRIPTS, ("plain", "tuned"), (2, 3)):
        options = SIZES | (SLOWNESS if side == "tuned" else {})
        command = script_command(name, Path(folder, side, name), epochs=epochs, **options)
        log = Path(folder, f"{side} {name} {epochs}.log")
        orders = {LIVE_VARIABLE: json.dumps({"began": time.time(), "state_folder": folder})} if side == "tuned" else {}
        processes = [
            multiprocessing.get_context("fork").Process(target=run, args=(command, log, orders | rank))
            for rank in (ranks() if name == "ddp" else [{}])
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
            assert process.exitcode == 0, log.read_text()


if __name__ == "__main__":
    for library in ("hydra", "lightning", "transformers.trainer", "torch._dynamo", "autotune.job.live.job"):
        import_module(library)
    main(sys.argv[1])
