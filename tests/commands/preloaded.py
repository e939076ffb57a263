"""Runs each command that it reads, as a line of JSON, in a fork. So the frameworks are imported only once."""

import gc
import json
import multiprocessing
import os
import runpy
import socket
import sys
from importlib import import_module

from autotune.hook.start import start


def run(command, folder, log, environment):
    os.chdir(folder)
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


def main():
    for library in ("hydra", "lightning", "transformers.trainer", "torch._dynamo", "autotune.job.live.job"):
        import_module(library)
    gc.freeze()
    for command, folder, log, orders in map(json.loads, sys.stdin):
        processes = [
            multiprocessing.get_context("fork").Process(target=run, args=(command, folder, log, orders | rank))
            for rank in (ranks() if "torch.distributed.run" in command else [{}])
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        print(any(process.exitcode for process in processes), flush=True)


if __name__ == "__main__":
    main()
