"""`run --out`: what was found, as a profile."""

import json
from pathlib import Path

from autotune.files import write_atomically
from autotune.job.live.options import Options
from autotune.job.live.tuner import Tuner
from autotune.model.reading import Reading
from autotune.profile.evidence import Evidence, Result
from autotune.profile.model import Profile


def write_profile(options: Options, tuner: Tuner) -> None:
    own, first = tuner.own, tuner.controller.first
    assert options.out is not None
    assert first is not None
    latest = tuner.controller.latest or first
    found, why = latest.settings, tuner.why_it_waits() if latest.is_starved else None
    is_changed = not found.stock
    stock = own
    if found.processes:
        stock = found.updated(collation_queue_size=0, stock=True)
    evidence = Evidence(
        verdict="tuned_live" if is_changed else "kept_live",
        baseline=_result(first, tuner),
        loader=None,
        pipeline=_result(latest, tuner) if is_changed else None,
        advice=[f"It still waits: {why}"] if why else [],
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
    lines = ["# Written by `autotune run`. `autotune show FILE` explains it."]
    for name, section in profile.to_dict().items():
        if isinstance(section, dict) and section:
            lines += [f"{name}:", *(f"  {key}: {json.dumps(value, default=str)}" for key, value in section.items())]
        else:
            lines.append(f"{name}: {json.dumps(section)}")
    write_atomically(Path(options.out), "\n".join([*lines, ""]).encode())


def _result(reading: Reading, tuner: Tuner) -> Result:
    return Result(
        reading.settings.describe(),
        1 / reading.period,
        epoch_seconds=tuner.length and tuner.length * reading.period,
        settings=reading.settings.section(),
    )
