"""The answers of `autotune search`, timed as a user gets them: `loader` on stock torch, `pipeline` through `wrap`."""

import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.contenders import CEILING, Contender
from benchmarks.plan import ROOT, Plan, Row
from benchmarks.processes import isolated_speed, run_module
from benchmarks.racing import finalists, paired_ratio, race


class Answers(NamedTuple):
    """What one search gave, and how long it took."""

    loader: Contender
    best: Contender
    verdict: str
    seconds: float


def search(workload: str, folder: str, seed: int = 0) -> Answers:
    path, began = str(Path(folder, f"{seed}.yaml")), time.perf_counter()
    model = f"{ROOT / 'benchmarks' / 'workloads' / workload}.py:build"
    done = run_module("autotune", "search", "--model", model, "--out", path, "--seed", seed, "--json")
    profile = json.loads(done.stdout)
    loader = best = Contender.of(profile["loader"])
    if pipeline := profile["pipeline"]:
        queue_size = pipeline.get("collation_queue_size", 0)
        best = Contender.of(profile["loader"] | pipeline, profile_path=path, queue_size=queue_size)
    return Answers(loader, best, profile["evidence"]["verdict"], time.perf_counter() - began)


def against_stock(plan: Plan, workload: str) -> Row:
    timer = partial(isolated_speed, workload)
    grid = finalists(timer, plan)  # it also writes the workload's files, which the search's time must not include
    timer(Contender(), 0, 0)  # it clears away what the grid's killed workers left, which the guard would protect
    with tempfile.TemporaryDirectory() as folder:
        ours = search(workload, folder)
        speeds = race(timer, [*grid, ours.loader, ours.best, CEILING], plan.rounds, plan.window_seconds)
    means = {contender: geometric_mean(rounds) for contender, rounds in speeds.items()}
    pick = max(grid, key=means.__getitem__)
    return {
        "loader / grid's best": paired_ratio(speeds[ours.loader], speeds[pick]),
        "best / best stock": paired_ratio(speeds[ours.best], speeds[max(pick, ours.loader, key=means.__getitem__)]),
        "best / ceiling": means[ours.best] / means[CEILING],
        "search, s": ours.seconds,
        "grid's best": f"{pick}: {means[pick]:.1f}/s",
        "loader": str(ours.loader),
        "best": str(ours.best),
    }


def false_gains(plan: Plan, workload: str) -> Row:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(plan.at_once) as pool:
        searches = list(pool.map(partial(search, workload, folder), range(plan.searches)))
    verdicts = [answers.verdict for answers in searches]
    return {
        "gains claimed": f"{verdicts.count('faster')} in {len(verdicts)}",
        "verdicts": ", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in sorted(set(verdicts))),
        "search, s": geometric_mean(answers.seconds for answers in searches),
    }


def against_loadtune(plan: Plan, workload: str) -> Row:
    timer = partial(isolated_speed, workload)
    timer(Contender(), 0, 0)  # it writes the workload's files
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        theirs = _loadtunes_pick(workload, Path(folder, "raw.json"))
        their_seconds = time.perf_counter() - began
        ours = search(workload, folder)
        speeds = race(timer, [theirs, ours.loader, ours.best], plan.rounds, plan.window_seconds)
    return {
        "best / loadtune": paired_ratio(speeds[ours.best], speeds[theirs]),
        "loader / loadtune": paired_ratio(speeds[ours.loader], speeds[theirs]),
        "our time / loadtune's": ours.seconds / their_seconds,
    }


def _loadtunes_pick(workload: str, raw_path: Path) -> Contender:
    """Return the trial that its last line names, or its baseline if it names none."""
    from loadtune.knobs import Knobs

    adapter = ROOT / "benchmarks" / "loadtune_adapter.py"
    output = run_module("loadtune.cli", "tune", adapter, "--save-raw", raw_path, BENCHMARK_WORKLOAD=workload).stdout
    raw = json.loads(raw_path.read_bytes())
    trials = {Knobs.from_dict(trial["knobs"]).label(): trial["knobs"] for trial in raw["trials"]}
    knobs = raw["baseline"]["knobs"]
    if "best overall: " in output:
        knobs = trials[output.rpartition("best overall: ")[2].partition(" \N{EM DASH} ")[0]]
    return Contender.of(knobs, intra_op_threads=knobs["num_threads"])
