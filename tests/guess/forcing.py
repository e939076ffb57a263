"""Running a loader that tunes itself under settings that a test chooses, as far as its holds allow them."""

import contextlib
from dataclasses import dataclass, field

import pytest

from autotune.guess.checking import Checker
from autotune.job.live import job, tuner
from autotune.tuning.settings import Settings

QUEUE = Settings(stock=False, collation_queue_size=2)


def workers(count, **more):
    return Settings(stock=False).updated(num_workers=count, **more)


@dataclass
class Outcome:
    guessed: int = 0  # batches that were delivered from a guess
    findings: list = field(default_factory=list)

    @property
    def kinds(self):
        return [one.kind for one in self.findings]


@contextlib.contextmanager
def forced(schedule):
    """`schedule` is the settings, or has them by the batch from which they hold."""
    outcome, accept, on_setback = Outcome(), Checker.accept, tuner.LiveTuner._on_setback
    schedule = schedule if isinstance(schedule, dict) else {0: schedule}

    def settings_for(self, known):
        wanted = schedule[max(at for at in schedule if at <= self.stopwatch.batches)] or self.own
        wanted = wanted.updated(
            persistent_workers=wanted.persistent_workers or self.own.persistent_workers,
            pin_memory=wanted.pin_memory or self.own.pin_memory,
        )
        choices = wanted, wanted.updated(num_workers=min(1, wanted.num_workers))
        return next((one for one in choices if self._allowed(known).permits(one)), self.own)

    def count(self, guess):
        outcome.guessed += 1
        accept(self, guess)

    def note(self, finding):
        outcome.findings += [finding] if finding else []
        on_setback(self, finding)

    def is_ready(self, settings):
        return True

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuner.LiveTuner, "settings_for", settings_for)
        patch.setattr(tuner.LiveTuner, "_conclude", lambda _: None)
        patch.setattr(tuner.LiveTuner, "_on_setback", note)
        patch.setattr(Checker, "accept", count)
        patch.setattr("autotune.guess.feed.CheckedFeed.is_ready_for", is_ready)
        patch.setattr("autotune.guess.feed.unguarded_script", lambda: None)
        yield outcome
    assert not any(one.has_failed for one in job.current()._tuners.values())
    assert "own_error" not in outcome.kinds, outcome.findings
