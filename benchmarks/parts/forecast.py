"""The memory that a search forecast, against the peak of a real run in a fresh process."""

import contextlib
import json
import re
import shutil
import sys
import time
from pathlib import Path

import psutil

from benchmarks.plan import ROOT, Plan
from benchmarks.store import Saved, Store

# It pauses twice, as for a checkpoint, so that every queue fills.
_TRAINING = """
import importlib, itertools, json, sys, time, warnings, autotune
warnings.simplefilter("ignore")
loader, step = importlib.import_module("benchmarks.workloads." + sys.argv[1]).build()
loader = autotune.wrap(loader, autotune.Profile(**json.loads(sys.argv[2])))
for number, batch in zip(range(120), itertools.chain.from_iterable(itertools.repeat(loader))):
    step(batch)
    time.sleep(1 if number in (37, 90) else 0)
"""


def forecast(store: Store, _plan: Plan, workload: str) -> None:
    profile = store.need("search", workload)["profile"]
    answers = {"loader": {"loader": profile["loader"]}}
    if profile["pipeline"]:
        answers["pipeline"] = {"pipeline": profile["pipeline"]}

    def measure() -> Saved:
        return {
            "answers": {
                name: {
                    "setting": profile["evidence"][name]["setting"],
                    "forecast_bytes": profile["evidence"][name]["ram_forecast_gb"] * 1e9,
                    "peak_bytes": _peak_bytes(workload, sections),
                }
                for name, sections in answers.items()
            }
        }

    store.keep("forecast", workload, measure, profile["evidence"]["search_seconds"])


def _peak_bytes(workload: str, sections: Saved) -> int:
    shm_before, peak = shutil.disk_usage("/dev/shm").used, 0
    with psutil.Popen([sys.executable, "-c", _TRAINING, workload, json.dumps(sections)], cwd=ROOT) as training:
        while training.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                family = [training, *training.children(recursive=True)]
                total, mapped = (sum(_rollup_bytes(each.pid, name) for each in family) for name in ("Pss", "Pss_Shmem"))
                # Batches on their way from torch's workers are in /dev/shm, but mapped by nobody.
                peak = max(peak, total + max(0, shutil.disk_usage("/dev/shm").used - shm_before - mapped))
            time.sleep(0.02)
    return peak


def _rollup_bytes(pid: int, name: str) -> int:
    found = re.search(rf"^{name}: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.MULTILINE)
    return int(found[1]) * 1024 if found else 0
