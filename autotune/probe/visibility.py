"""Which devices CUDA_VISIBLE_DEVICES selects. NVML ignores the variable, so we follow torch's reading of it."""

import re
from collections.abc import Sequence


def visible_devices(value: str | None, uuids: Sequence[str | None]) -> list[int | str]:
    """Return positions in `uuids`, or the names of MIG instances, in CUDA's order. A bad entry ends the list."""
    if value is None:
        return list(range(len(uuids)))
    entries = [entry.strip() for entry in value.split(",")]
    # The first entry says what form they all have.
    kind = next((prefix for prefix in ("MIG-", "GPU-") if entries[0].startswith(prefix)), "")
    chosen: list[int | str] = []
    for entry in entries:
        if not entry.startswith(kind) or (device := _device(entry, kind, uuids)) is None:
            break
        if device in chosen:
            return []  # a repeat hides everything
        chosen.append(device)
    return chosen


def _device(entry: str, kind: str, uuids: Sequence[str | None]) -> int | str | None:
    if kind == "MIG-":
        return entry
    if kind == "GPU-":
        matches = [position for position, uuid in enumerate(uuids) if uuid and uuid.startswith(entry)]
        return matches[0] if len(matches) == 1 else None
    if (digits := re.match(r"\+?[0-9]+", entry)) and int(digits[0]) < len(uuids):
        return int(digits[0])
    return None
