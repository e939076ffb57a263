"""Completing a profile from the first release, whose evidence lacks two keys that reports rely on."""

import re
from typing import Any

from autotune.profile import unvalidated

# That release described what it had timed only in these words.
_WORDING = re.compile(
    r"(?:no|(?P<count>\d{1,9})) (?:pooled )?(?:worker|(?P<thread>thread))s?(?:, prefetch (?P<prefetch>\d{1,9}))?"
    r"(?P<persistent>, persistent)?(?P<pinned>, pinned)?(?:, queue (?P<queue>\d{1,9}))?"
    r"(?:, cache (?P<cache>\d+(?:\.\d+)?(?:e[-+]\d+)?) GB)?"
)
_ENDED_BECAUSE = "the search ended before it confirmed a gain. Give it more --budget."


def migrate(document: dict[str, Any]) -> None:
    """Add what is missing to a valid profile's `document`. Nothing that it holds changes."""
    evidence = document.get("evidence") or {}
    if evidence.get("verdict") == "unconfirmed":
        evidence.setdefault("ended_because", _ENDED_BECAUSE)
    for answer in ("loader", "pipeline"):
        result = evidence.get(answer)
        if isinstance(result, dict) and (words := _WORDING.match(unvalidated.text(result.get("setting")))):
            result.setdefault("settings", _settings_in(words, document.get(answer) or {}))


def _settings_in(words: re.Match[str], section: dict[str, Any]) -> dict[str, Any]:
    cache_gb = section.get("cache_ram_gb", 0)
    if f"{cache_gb:g}" != words["cache"]:  # the words have only six of its digits
        cache_gb = float(words["cache"] or 0)
    return {
        "num_workers": int(words["count"] or 0),
        "prefetch_factor": words["prefetch"] and int(words["prefetch"]),
        "pin_memory": bool(words["pinned"]),
        "persistent_workers": bool(words["persistent"]),
        "collation_queue_size": int(words["queue"] or 0),
        "worker_kind": words["thread"] or "process",
        "cache_ram_gb": cache_gb,
    }
