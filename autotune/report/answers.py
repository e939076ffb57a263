"""The user's settings, the two answers and the ceiling, side by side."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from autotune.profile.evidence import Gain
from autotune.profile.model import Profile
from autotune.report import unvalidated
from autotune.tuning.settings import Settings
from autotune.units import GB, format_duration, format_size

# How profiles whose results have no `settings` word them. This is part of format 1, so it never changes.
_RELEASED_WORDING = re.compile(
    r"(no|\d{1,9}) (?:pooled )?(worker|thread)s?(?:, prefetch (\d{1,9}))?(, persistent)?(, pinned)?"
    r"(?:, queue (\d{1,9}))?(?:, cache (\d+(?:\.\d+)?(?:e[-+]\d+)?) GB)?"
)
_TITLES = {
    "baseline": "Yours",
    "loader": "Recommended loader",
    "pipeline": "Recommended pipeline",
    "ceiling": "Ceiling",
}


@dataclass(frozen=True)
class Column:
    title: str
    setting: str
    batches_per_second: float | None
    epoch_seconds: float | None
    ram_gb: float | None
    ram_forecast_gb: float | None
    gain: Gain | None


def read_columns(profile: Profile) -> dict[str, Column]:
    """What was measured, under the evidence's own keys."""
    evidence = unvalidated.mapping(profile.evidence)
    if evidence.get("measured") is False:
        return {}
    compared = unvalidated.text(evidence.get("verdict")) in ("faster", "own_settings_wrong")
    edited = edited_answers(profile)
    columns = {}
    for key, title in _TITLES.items():
        stored = unvalidated.mapping(evidence.get(key))
        if not stored or key in edited or (key == "pipeline" and profile.pipeline is None):
            continue
        columns[key] = Column(
            title=title,
            setting="data costs nothing" if key == "ceiling" else unvalidated.text(stored.get("setting")),
            batches_per_second=unvalidated.positive(stored.get("batches_per_second")),
            epoch_seconds=unvalidated.positive(stored.get("epoch_seconds")),
            ram_gb=unvalidated.positive(stored.get("ram_gb")),
            ram_forecast_gb=unvalidated.positive(stored.get("ram_forecast_gb")),
            gain=_read_gain(stored.get("gain")) if compared and key in ("loader", "pipeline") else None,
        )
    return columns


def edited_answers(profile: Profile) -> list[str]:
    """The sections that no longer hold the settings that were timed."""
    edited, unset = [], Settings(stock=False).section()
    for key, pipeline in (("loader", None), ("pipeline", profile.pipeline)):
        result = unvalidated.mapping(unvalidated.mapping(profile.evidence).get(key))
        timed = unvalidated.mapping(result.get("settings")) or _parse_wording(unvalidated.text(result.get("setting")))
        stated = Settings().overlaid(unvalidated.mapping(profile.loader), pipeline).section()
        if "settings" not in result and pipeline:  # the wording has six digits
            stated["cache_ram_gb"] = float(f"{stated['cache_ram_gb']:g}")
        if getattr(profile, key) and timed and any(timed.get(name, unset[name]) != stated[name] for name in stated):
            edited.append(key)
    return edited


def _parse_wording(text: str) -> dict[str, Any]:
    if not (match := _RELEASED_WORDING.match(text)):
        return {}
    workers, noun, prefetch, persistent, pinned, queue, cache = match.groups()
    return {
        "num_workers": 0 if workers == "no" else int(workers),
        "worker_kind": "thread" if noun == "thread" else "process",
        "prefetch_factor": prefetch and int(prefetch),
        "persistent_workers": bool(persistent),
        "pin_memory": bool(pinned),
        "collation_queue_size": int(queue or 0),
        "cache_ram_gb": float(cache or 0),
    }


def _read_gain(value: Any) -> Gain | None:
    stored = unvalidated.mapping(value)
    ratio, low, high = (unvalidated.positive(stored.get(key)) for key in ("ratio", "low", "high"))
    if ratio is None or low is None or high is None or not low <= ratio <= high:
        return None
    return Gain(ratio, low, high, int(unvalidated.number(stored.get("pairs")) or 0))


def comparison(columns: Mapping[str, Column]) -> list[list[str]]:
    """A table, titles first, without the rows in which nothing is known."""
    if not columns:
        return []
    baseline = columns.get("baseline")
    cells: dict[str, Callable[[Column], str | None]] = {
        "Setting": lambda column: column.setting,
        "Batches/s": lambda column: _shown(column.batches_per_second, format_rate),
        "Epoch": lambda column: _shown(column.epoch_seconds, format_duration),
        "Gain": lambda column: f"{column.gain.ratio:.2f}x" if column.gain else None,
        "95% range": lambda column: f"{column.gain.low:.2f} to {column.gain.high:.2f}" if column.gain else None,
        "RAM": lambda column: _ram_cell(column, baseline),
        "Peak forecast": lambda column: _shown(column.ram_forecast_gb, format_gb),
    }
    table = [["", *(column.title for column in columns.values())]]
    for label, cell in cells.items():
        row = [cell(column) for column in columns.values()]
        if any(row):
            table.append([label, *(value or "-" for value in row)])
    return table


def extra_ram_gb(column: Column, baseline: Column | None) -> float | None:
    if baseline is None or baseline.ram_gb is None or column.ram_gb is None:
        return None
    return round(column.ram_gb - baseline.ram_gb, 3)


def format_gb(size_gb: float) -> str:
    return format_size(size_gb * GB)


def format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}" if rate >= 10 else f"{rate:.3g}"


def _shown(figure: float | None, form: Callable[[float], str]) -> str | None:
    return None if figure is None else form(figure)


def _ram_cell(column: Column, baseline: Column | None) -> str | None:
    if column.ram_gb is None:
        return "unknown" if column.gain else None
    extra = extra_ram_gb(column, baseline) if column.gain else None
    return format_gb(column.ram_gb) + (f" ({'+' if extra > 0 else '-'}{format_gb(abs(extra))})" if extra else "")
