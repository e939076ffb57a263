"""The user's settings, the two answers and the ceiling, side by side."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from autotune.profile import unvalidated
from autotune.profile.edits import edited_answers
from autotune.profile.evidence import Gain
from autotune.profile.model import Profile
from autotune.units import GB, format_duration, format_size

_TITLES = {
    "baseline": "Yours",
    "loader": "Recommended loader",
    "pipeline": "Recommended pipeline",
    "ceiling": "Ceiling",
}
_ROWS = ("Setting", "Batches/s", "Epoch", "Gain", "95% range", "RAM", "Peak forecast")


@dataclass(frozen=True)
class Column:
    """One stored result, as far as it can be understood."""

    title: str
    setting: str
    batches_per_second: float | None
    epoch_seconds: float | None
    ram_gb: float | None
    ram_forecast_gb: float | None
    gain: Gain | None = None


def read_columns(profile: Profile) -> dict[str, Column]:
    """Return the results that still hold for the profile's settings, under the evidence's own keys."""
    evidence = unvalidated.mapping(profile.evidence)
    if evidence.get("measured") is False:
        return {}
    was_compared = unvalidated.text(evidence.get("verdict")) in ("faster", "own_settings_wrong")
    edited = edited_answers(profile)
    columns = {}
    for key, title in _TITLES.items():
        stored = unvalidated.mapping(evidence.get(key))
        if not stored or key in edited or (key == "pipeline" and profile.pipeline is None):
            continue
        column = Column(
            title=title,
            setting=unvalidated.text(stored.get("setting")),
            batches_per_second=unvalidated.positive(stored.get("batches_per_second")),
            epoch_seconds=unvalidated.positive(stored.get("epoch_seconds")),
            ram_gb=unvalidated.positive(stored.get("ram_gb")),
            ram_forecast_gb=unvalidated.positive(stored.get("ram_forecast_gb")),
        )
        if was_compared and key in ("loader", "pipeline"):
            column = replace(column, gain=_read_gain(stored.get("gain")))
        columns[key] = column
    return columns


def _read_gain(value: Any) -> Gain | None:
    stored = unvalidated.mapping(value)
    ratio, low, high = (unvalidated.positive(stored.get(key)) for key in ("ratio", "low", "high"))
    if ratio is None or low is None or high is None or not low <= ratio <= high:
        return None
    return Gain(ratio, low, high, int(unvalidated.number(stored.get("pairs")) or 0))


def comparison(columns: Mapping[str, Column]) -> list[list[str]]:
    """Return a table, titles first, without the rows in which nothing is known."""
    if not columns:
        return []
    cells = [_cells(column, columns.get("baseline")) for column in columns.values()]
    table = [["", *(column.title for column in columns.values())]]
    for label in _ROWS:
        if any(one.get(label) for one in cells):
            table.append([label, *(one.get(label) or "-" for one in cells)])
    return table


def _cells(column: Column, baseline: Column | None) -> dict[str, str]:
    """Return what is known of a column, by the row's label."""
    cells = {"Setting": column.setting}
    if column.batches_per_second:
        cells["Batches/s"] = format_rate(column.batches_per_second)
    if column.epoch_seconds:
        cells["Epoch"] = format_duration(column.epoch_seconds)
    if column.ram_gb:
        cells["RAM"] = format_gb(column.ram_gb)
    if column.ram_forecast_gb:
        cells["Peak forecast"] = format_gb(column.ram_forecast_gb)
    if column.gain:
        cells["Gain"] = f"{column.gain.ratio:.2f}x"
        cells["95% range"] = f"{column.gain.low:.2f} to {column.gain.high:.2f}"
        cells.setdefault("RAM", "unknown")  # a gain never stands without its price
        if extra := extra_ram_gb(column, baseline):
            sign = "+" if extra > 0 else "-"
            cells["RAM"] += f" ({sign}{format_gb(abs(extra))})"
    return cells


def extra_ram_gb(column: Column, baseline: Column | None) -> float | None:
    """Return how much more RAM `column` takes than the user's settings, if both are known."""
    if baseline is None or baseline.ram_gb is None or column.ram_gb is None:
        return None
    return round(column.ram_gb - baseline.ram_gb, 3)


def format_gb(size_gb: float) -> str:
    return format_size(size_gb * GB)


def format_rate(rate: float) -> str:
    if rate >= 100:
        return f"{rate:,.0f}"
    if rate >= 10:
        return f"{rate:.1f}"
    return f"{rate:.3g}"
