"""Whole jobs under `autotune run` against their cures by hand, with the first epoch counted."""

import json
import sys

from click import ClickException

from benchmarks.plan import Plan, Row
from benchmarks.processes import run_module
from benchmarks.workloads.decoding import TASKS

NAMES = tuple(TASKS)
_UNCACHED_EPOCHS = 2  # the second is the first that has hits to compare
_LAUNCHER = "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m"


def _run(name: str, variant: object = "", run_options: tuple[str, ...] | None = None) -> Row:
    arguments = ["benchmarks.jobs.decoding", name, variant]
    if name == "two_ranks":
        arguments = [*_LAUNCHER, *arguments]
    if run_options is not None:
        arguments = ["autotune", "run", *run_options, "--", sys.executable, "-m", *arguments]
    return json.loads(run_module(*arguments).stdout)


def against_cure(_plan: Plan, name: str) -> Row:
    """One run of each. The cure runs between the two that are compared with it, and `--no-cache` writes the files."""
    if name not in TASKS:
        raise ClickException(f"There is no job `{name}`. Choose from: {', '.join(TASKS)}.")
    uncached = _run(name, _UNCACHED_EPOCHS, ("--no-cache",))
    default, by_hand, asked = _run(name, "", ()), _run(name, "by-hand"), _run(name, "", ("--cache",))
    if default["digests"] != asked["digests"] or default["digests"][:_UNCACHED_EPOCHS] != uncached["digests"]:
        raise ClickException(f"The cache changed the batches of `{name}`.")
    uncached_epoch = uncached["ends"][1] - uncached["ends"][0]
    return {
        "by hand, seconds": by_hand["ends"][-1],
        "run / by hand": by_hand["ends"][-1] / default["ends"][-1],
        "run --cache / by hand": by_hand["ends"][-1] / asked["ends"][-1],
        "last epoch, run / run --no-cache": uncached_epoch / (default["ends"][-1] - default["ends"][-2]),
    }
