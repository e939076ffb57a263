"""The live tuner's checks on a map-style loader of a search. All its trials share their evidence."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from autotune.findings.finding import Finding
from autotune.guess.evidence import Evidence
from autotune.guess.stock import why_wrong_on_stock
from autotune.job.profile_tuner import ProfileTuner
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.profiler.line_profile import LineProfile
from autotune.tuning.settings import Settings

# Two on probation, a rehearsal, and one more for each thing that a rehearsal may learn.
_MOST_REHEARSED_BATCHES = 6


class Engine:
    """One loader's `Tuner`, in a job that is thrown away. It says what the checks would rule out in the real one."""

    def __init__(self, own: Settings, start_method: str | None, lines: LineProfile | None = None) -> None:
        self._plan = Plan(own, own, start_method=start_method)
        self.tuner = ProfileTuner("", self._plan, lambda text: None, lines)

    def rehearse(self, recipe: Recipe, settings: Settings, progress: Callable[[], None]) -> None:
        """Load until the checks are ready for `settings`. A job pays for that once, so no trial should."""
        known = self.tuner.learn(recipe.fetching.dataset)
        known.evidence.is_exact = False  # an earlier trial of the queue has kept the plain run's draws
        if not _has_more_to_learn(known.evidence, settings):
            return
        feed = self.tuner.feed(replace(recipe, generator=None), replace(self._plan, settings=settings))
        with contextlib.closing(feed), contextlib.suppress(StopIteration):
            feed.start_epoch()
            for _ in range(_MOST_REHEARSED_BATCHES):
                feed.retune(self.tuner.settings_for(known))
                if _has_more_to_learn(known.evidence, feed.settings):
                    feed.take()
                    progress()

    def findings(self) -> Iterator[Finding]:
        """Yield all that the evidence holds against any settings, each with its scope."""
        known = self.tuner.known
        limits = known.evidence.limits
        if "threads" in limits or known.state.drawn_from:
            yield (limits.get("threads") or Finding("not_for_a_thread")).scoped("any_thread")
        if self._plan.original.processes:  # such a loader has accepted copies and reading ahead
            return
        if cause := why_wrong_on_stock(known.evidence):
            yield cause.scoped("stock_workers")
        if self.tuner.plan.settings.processes and (cause := limits.get("workers") or known.why_draws_must_stay):
            yield cause.scoped("pooled")
        if cause := limits.get("several"):
            yield Finding(cause.kind, "this_many", **dict(cause.details), most_workers=1)


def _has_more_to_learn(evidence: Evidence, settings: Settings) -> bool:
    is_rehearsed = settings.cap_native_threads in evidence.rehearsed or "workers" in evidence.limits
    return evidence.is_on_probation or bool(settings.processes and not is_rehearsed)
