"""`run --out`: what was found, as a profile."""

import json
from pathlib import Path

from autotune.files import write_atomically
from autotune.job.live.options import Options
from autotune.job.live.tuner import LiveTuner as Tuner
from autotune.profile.evidence import Evidence, Result
from autotune.profile.model import Profile
from autotune.tuning.reading import Reading
from autotune.tuning.worker_lines import stock_worker_advice


def write_profile(options: Options, tuner: Tuner) -> None:
    own, first = tuner.own, tuner.controller.first
    assert options.out is not None
    assert first is not None
    latest = tuner.controller.latest or first
    found, why = latest.settings, tuner.why_it_waits() if latest.is_starved else None
    is_changed = not found.stock
    stock, advice = own, [f"It still waits: {why}"] if why else []
    if found.processes:
        stock = found.updated(collation_queue_size=0, stock=True)
        counters = tuner.known.state.counters
        rate = counters.full_collections / max(1, counters.batches)
        advice += stock_worker_advice(cap_native_threads=found.cap_native_threads, full_collections_per_batch=rate)
    if lines := tuner.lines.costliest():
        advice.append(f"Its loading time: {'; '.join(map(str, lines))}.")
    advice += [f"The step is the limit, and {one} (Not measured.)" for one in tuner.step_findings()]
    evidence = Evidence(
        verdict="tuned_live" if is_changed else "kept_live",
        baseline=_result(first, tuner),
        loader=None,
        pipeline=_result(latest, tuner) if is_changed else None,
        advice=advice,
    )
    profile = Profile(
        loader=stock.section(),
        pipeline=found.section() if is_changed else None,
        options={} if options.pin_memory == "auto" else {"pin_memory": options.pin_memory},
        machine=options.machine,
        workload={key: value for key, value in tuner.described.items() if value is not None},
        evidence=evidence.to_dict(),
    )
    # The job's Python may lack PyYAML, and a JSON value is a YAML one.
    text = ["# Written by `autotune run`. `autotune show FILE` explains it."]
    for name, section in profile.to_dict().items():
        if isinstance(section, dict) and section:
            text += [f"{name}:", *(f"  {key}: {json.dumps(value, default=str)}" for key, value in section.items())]
        else:
            text.append(f"{name}: {json.dumps(section)}")
    write_atomically(Path(options.out), "\n".join([*text, ""]).encode())


def _result(reading: Reading, tuner: Tuner) -> Result:
    return Result(
        reading.settings.describe(),
        1 / reading.period,
        epoch_seconds=tuner.length and tuner.length * reading.period,
        settings=reading.settings.section(),
    )
