"""What is known of one loader. It outlives the loader's iterators."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from autotune.cache.estimate import Survey
from autotune.findings.finding import Finding
from autotune.loading.counters import Counters, Loaded
from autotune.loading.processes import Standby
from autotune.profiler.line_profile import LineProfile
from autotune.tuning.settings import Settings


@dataclass
class LoaderState:
    """What a loader's feeds have counted and seen, and whom they tell of trouble."""

    # Told when the feed goes back to the user's own settings.
    on_setback: Callable[[Any], None] = lambda finding: None
    # Told what may differ from the user's own loader, where the feed goes on all the same.
    on_doubt: Callable[[Finding], None] = lambda finding: None
    counters: Counters = field(default_factory=Counters)
    drawn_from: set[str] = field(default_factory=set)  # generators, by name
    first_draws: tuple[Any, int] | None = None  # the ticket and last states of the first batch that drew
    survey: Survey = field(default_factory=Survey)
    # Whether batches point into memory that the dataset keeps; None until one has been seen.
    batches_point_back: bool | None = None
    # None where nobody asks which lines take the time.
    lines: LineProfile | None = None
    standby: Standby = field(default_factory=Standby.shared)

    def count(self, loaded: Loaded, settings: Settings) -> None:
        """Note a batch that is being delivered."""
        self.drawn_from |= loaded.drew
        if loaded.last_states is not None and not self.first_draws:
            self.first_draws = loaded.ticket, loaded.last_states
        self.counters.count(loaded)
        if loaded.survey:
            self.count_survey(loaded.survey)
        if self.lines and not (self.lines.is_cached and loaded.survey and loaded.survey.kept_bytes):
            self.lines.loading.count(loaded.fetch_seconds, loaded.samples, settings.num_workers or 1)

    def count_survey(self, survey: Survey) -> None:
        self.survey.add(survey)
        if self.lines and survey.hits and not survey.kept_bytes:
            self.lines.note_served_batch()

    def wants_samples(self) -> bool:
        """Whether the profiler should look at the next batch's stack."""
        return self.lines is not None and self.lines.loading.wants_samples()

    @contextlib.contextmanager
    def starting_workers(self, count: int = 0) -> Iterator[None]:
        """Around starting that many, or stopping some."""
        began = time.perf_counter()
        yield
        self.counters.worker_starts += count
        self.counters.start_seconds += time.perf_counter() - began


def trusting_state() -> LoaderState:
    """For a trial, whose feed is its own original and has no real job to protect."""
    return LoaderState(batches_point_back=False)
