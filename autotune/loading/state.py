"""What is known of one loader. It outlives the loader's iterators."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from autotune.cache.estimate import Survey
from autotune.findings.finding import Finding
from autotune.loading.counters import Counters
from autotune.loading.processes import Standby
from autotune.loading.tickets import SamplerHabits
from autotune.profiler.line_profile import LineProfile


@dataclass
class LoaderState:
    # Told when the feed goes back to the user's own settings, or holds to their pace.
    on_setback: Callable[[Any], None] = lambda finding: None
    # Told what may differ from the user's own loader, where the feed goes on all the same.
    on_doubt: Callable[[Finding], None] = lambda finding: None
    counters: Counters = field(default_factory=Counters)
    drawn_from: set[str] = field(default_factory=set)  # generators, by name
    survey: Survey = field(default_factory=Survey)
    sampler: SamplerHabits = field(default_factory=SamplerHabits)
    # Paths in the dataset that loading itself writes to.
    loading_writes: set[str] = field(default_factory=set)
    # Whether batches point into memory that the dataset keeps; None until one has been seen.
    batches_point_back: bool | None = None
    # After this long, a worker that the user did not ask for counts as hung.
    patience_seconds: float | None = None
    # None where nobody asks which lines take the time.
    lines: LineProfile | None = None
    standby: Standby = field(default_factory=Standby.shared)


def trusting_state() -> LoaderState:
    """For a trial, whose feed is its own original and has no real job to protect."""
    return LoaderState(sampler=SamplerHabits(is_trusted=True), batches_point_back=False)
