"""Which devices CUDA_VISIBLE_DEVICES selects. NVML ignores the variable, so we follow torch's reading of it."""

import re
from collections.abc import Sequence


def visible_devices(value: str | None, uuids: Sequence[str | None]) -> list[int | str]:
    """Positions in `uuids`, or the names of MIG instances, in CUDA's order. A bad entry ends the list."""
    if value is None:
        return list(range(len(uuids)))
    entries = [entry.strip() for entry in value.split(",")]
    chosen: list[int | str] = []
    for entry in entries:
        device: int | str | None
        if entries[0].startswith("MIG-"):
            device = entry if entry.startswith("MIG-") else None
        elif entries[0].startswith("GPU-"):
            device = _by_uuid(entry, uuids)
        else:
            device = _by_index(entry, len(uuids))
        if device is None:
            break
        if device in chosen:
            return []  # a repeat hides everything
        chosen.append(device)
    return chosen


def _by_index(entry: str, count: int) -> int | None:
    digits = re.match(r"\+?[0-9]+", entry)
    return int(digits[0]) if digits and int(digits[0]) < count else None


def _by_uuid(prefix: str, uuids: Sequence[str | None]) -> int | None:
    matches = [position for position, uuid in enumerate(uuids) if uuid and uuid.startswith(prefix)]
    return matches[0] if prefix.startswith("GPU-") and len(matches) == 1 else None
