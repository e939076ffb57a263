"""The settings that have been ruled out, and why."""

from dataclasses import dataclass, field

from autotune.findings.finding import Finding
from autotune.tuning.settings import Settings


@dataclass
class Vetoes:
    """Each finding with the setting that it was made on. Its scope says which others it reaches."""

    found: list[tuple[Settings, Finding]] = field(default_factory=list)

    def add(self, settings: Settings, veto: Finding) -> None:
        if (settings, veto) not in self.found:
            self.found.append((settings, veto))

    def against(self, settings: Settings) -> Finding | None:
        return next((veto for tried, veto in self.found if _reaches(veto, tried, settings)), None)


def _reaches(veto: Finding, tried: Settings, other: Settings) -> bool:
    match veto.scope:
        case "ahead":
            return other.batches_ahead > 0
        case "processes":
            return other.processes > 0
        case "stock_workers":  # a cache's trial loads as they do, unchecked
            return other.processes > 0 and (other.stock or other.cache_ram_gb > 0)
        case "pooled":
            return other.family == "pooled"
        case "any_thread":
            return other.batches_ahead > 0 and not other.processes
        case "queue":
            return other.family == "queue" and other.collation_queue_size > 0
        case "cache":
            return other.cache_ram_gb > 0
        case "pinning":
            return other.pin_memory and other.stock == tried.stock
        case "persistence":
            return _keeps_copies(other) == _keeps_copies(tried)
        case "this_many":
            most = int(veto.detail("most_workers", tried.num_workers - 1))
            return other.worker_kind == tried.worker_kind and other.num_workers > most
    # What failed for lack of room fails with more in flight too.
    is_larger = other.num_workers >= tried.num_workers and other.batches_ahead >= tried.batches_ahead
    return (
        other.family == tried.family
        and is_larger
        and other.cache_ram_gb >= tried.cache_ram_gb
        and (other.pin_memory >= tried.pin_memory and bool(other.batches_ahead) == bool(tried.batches_ahead))
    )


def _keeps_copies(settings: Settings) -> bool | None:
    """Return whether workers keep their copies of the dataset, or None if there are no copies."""
    if not settings.processes:
        return None
    return settings.persistent_workers
