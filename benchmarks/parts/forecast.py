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
                private, mapped = (
                    sum(_bytes(each.pid, "smaps_rollup", name) for each in family) for name in ("Pss_Anon", "Pss_Shmem")
                )
                # Batches on their way from torch's workers are in /dev/shm, but mapped by nobody.
                shared = max(mapped, shutil.disk_usage("/dev/shm").used - shm_before)
                peak = max(peak, private + shared + _bytes(training.pid, "status", "RssFile"))
            time.sleep(0.02)
    return peak


def _bytes(pid: int, report: str, name: str) -> int:
    found = re.search(rf"^{name}:\s+(\d+)", Path(f"/proc/{pid}/{report}").read_text(), re.MULTILINE)
    return int(found[1]) * 1024 if found else 0
