"""Running the two tuners from their command lines."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.tuning.settings import Settings
from benchmarks.contenders import Contender, best_answer
from benchmarks.plan import ROOT, Plan
from benchmarks.processes import isolated, run_tuner
from benchmarks.store import Saved, Store


def run_search(workload: str, out: Path, *options: str, variables: Mapping[str, str] | None = None) -> Saved:
    isolated("prepare", workload)
    out.unlink(missing_ok=True)
    model = f"{ROOT / 'benchmarks' / 'workloads' / workload}.py:build"
    arguments = ["autotune", "search", "--model", model, "--out", str(out), "--json", *options]
    finished = run_tuner(arguments, out.with_suffix(".log"), variables or {})
    return {"seconds": finished.seconds, "peak_bytes": finished.peak_bytes, "profile": json.loads(finished.output)}


def searched_answer(store: Store, part: str, workload: str) -> Contender:
    return best_answer(store.need(part, workload)["profile"], str(store.path(part, workload, ".yaml")))


def keep_search(store: Store, part: str, workload: str, *options: str, outdates: tuple[str, ...]) -> None:
    def measure() -> Saved:
        for later in outdates:
            store.forget(later, workload)
        return run_search(workload, store.path(part, workload, ".yaml"), *options)

    store.keep(part, workload, measure)


def search(store: Store, _plan: Plan, workload: str) -> None:
    keep_search(store, "search", workload, outdates=("race", "promises"))


def threads(store: Store, _plan: Plan, workload: str) -> None:
    keep_search(store, "threads", workload, "--threads", outdates=("race",))


def loadtune(store: Store, _plan: Plan, workload: str) -> None:
    def measure() -> Saved:
        isolated("prepare", workload)
        raw = store.path("loadtune", workload, ".raw")
        arguments = ["loadtune.cli", "tune", str(ROOT / "benchmarks" / "loadtune_adapter.py"), "--save-raw", str(raw)]
        finished = run_tuner(arguments, raw.with_suffix(".log"), {"BENCHMARK_WORKLOAD": workload})
        pick = loadtune_pick(json.loads(raw.read_bytes()), finished.output)
        return {"seconds": finished.seconds, "peak_bytes": finished.peak_bytes, "pick": asdict(pick)}

    store.keep("loadtune", workload, measure)


def loadtune_pick(raw: Saved, output: str) -> Contender:
    """The trial that its last line names, or its baseline if it names none."""
    knobs = raw["baseline"]["knobs"]
    if "best overall: " in output:
        from loadtune.knobs import Knobs

        label = output.rpartition("best overall: ")[2].partition(" \N{EM DASH} ")[0]
        knobs = next(trial["knobs"] for trial in raw["trials"] if Knobs.from_dict(trial["knobs"]).label() == label)
    if knobs["compile"] or knobs["amp"]:
        raise AutotuneError("loadtune changed the model, which cannot be re-timed here. Install loadtune==0.3.0.")
    settings = Settings().updated(**{key: knobs[key] for key in Settings().section()})
    return Contender("stock", settings, knobs["num_threads"])
