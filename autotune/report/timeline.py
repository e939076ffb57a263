"""The stored course of a real run, without what a hand may have spoilt."""

from typing import Any

from autotune.profile import unvalidated
from autotune.profile.evidence import RunTimeline, SettingChange, Stretch
from autotune.units import format_duration


def read_timeline(stored: Any) -> RunTimeline | None:
    stored, stretches, changes = unvalidated.mapping(stored), [], []
    for row in unvalidated.rows(stored.get("stretches"), "seconds"):
        seconds = unvalidated.positive(row.get("seconds"))
        idle, workers = unvalidated.number(row.get("idle")), unvalidated.number(row.get("workers"))
        if seconds and idle is not None and workers is not None:
            stretches.append(Stretch(seconds, min(1, idle), int(workers), unvalidated.positive(row.get("ram_gb"))))
    for row in unvalidated.rows(stored.get("changes"), "setting"):
        if seconds := unvalidated.positive(row.get("seconds")):
            changes.append(SettingChange(seconds, unvalidated.text(row.get("setting"))))
    if not stretches:
        return None
    return RunTimeline(sorted(stretches, key=lambda one: one.seconds), sorted(changes, key=lambda one: one.seconds))


def change_lines(timeline: RunTimeline | None) -> tuple[str, ...]:
    if timeline is None:
        return ()
    changes = enumerate(timeline.changes, 1)
    return tuple(f"Change {number}, after {format_duration(one.seconds)}: {one.setting}" for number, one in changes)
