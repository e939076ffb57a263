"""The chooser that follows given settings: a profile's, or those of a trial."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from autotune.findings.finding import Finding
from autotune.guess.feed import CheckedFeed
from autotune.guess.shelf import Shelf
from autotune.job.tuner import Knowledge, Tuner
from autotune.loading.indices import is_harmless_to_copy
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.profiler.line_profile import LineProfile
from autotune.tuning.settings import Settings


class ProfileTuner(Tuner):
    """Keeps to its plan's settings as far as the checks allow, and says where they do not."""

    def __init__(self, name: str, plan: Plan, say: Callable[[str], None], lines: LineProfile | None = None) -> None:
        super().__init__(name, plan.original, say, lines)
        self.plan = plan

    def feed(self, recipe: Recipe, plan: Plan) -> CheckedFeed:
        """Return one for a new iterator."""
        known, wanted = self.learn(recipe.fetching.dataset), plan.settings
        if known.evidence.needs_own_workers:
            wanted = plan.original
        self.plan = replace(plan, settings=wanted, unchecked=_unchecked(recipe, wanted, plan.original))
        # With the user's own count, the draws can stay the plain run's.
        known.evidence.is_exact |= wanted.num_workers == plan.original.processes and not wanted.threads
        return CheckedFeed(recipe, self.plan, known.state, known.evidence, self.guarded)

    def shelf_for(self, loader: DataLoader[Any]) -> Shelf | None:
        """A profile's workers replace the user's own, so there are no stand-ins to keep."""
        if self.own.processes:
            return None
        return super().shelf_for(loader)

    def settings_for(self, known: Knowledge) -> Settings:
        wanted, real, limits = self.plan.settings, self.plan.real, known.evidence.limits
        if known.evidence.needs_own_workers:
            return self.plan.original
        if wanted == real or self.has_failed:
            return real
        if "pinning" in limits:
            wanted = replace(wanted, pin_memory=wanted.pin_memory and self.own.pin_memory)
        if "capping" in limits or known.evidence.is_exact:
            wanted = replace(wanted, cap_native_threads=real.cap_native_threads)
        if not wanted.processes and ("threads" in limits or known.state.drawn_from):
            wanted = wanted.updated(worker_kind="process", collation_queue_size=0)
            self._tell_of_limit(limits.get("threads") or Finding("not_for_a_thread"), wanted)
        if wanted.processes and (most := self.most_added_workers(known)) < wanted.processes:
            wanted = self._with_at_most(int(most), wanted)
            cause = limits.get("workers") or limits.get("several") or known.why_draws_must_stay
            self._tell_of_limit(cause, wanted)
        return wanted

    def _with_at_most(self, most: int, wanted: Settings) -> Settings:
        real = self.plan.real
        count = most - most % max(1, real.processes)  # each real worker needs as many stand-ins as the others
        if count > real.processes:
            return wanted.updated(num_workers=count)
        return real

    def _tell_of_limit(self, finding: Finding | None, instead: Settings) -> None:
        if finding:
            self.tell_of_setback(finding, f"{instead.describe()} instead")


def _unchecked(recipe: Recipe, wanted: Settings, own: Settings) -> Settings:
    """Return the settings under which batches load for real. What `wanted` has beyond them is guessed."""
    if not wanted.batches_ahead:
        return wanted
    if not wanted.processes or not own.processes:
        return Settings(pin_memory=wanted.pin_memory, stock=wanted.stock)
    if is_harmless_to_copy(recipe.tickets) or wanted.processes * (wanted.prefetch_factor or 0) <= own.batches_ahead:
        return wanted
    # Only a guesser may run a copy of this sampler, so the real workers keep the plain run's pace.
    if wanted.processes % own.processes == 0:
        return wanted.updated(num_workers=own.processes, prefetch_factor=own.prefetch_factor, cap_native_threads=False)
    return wanted.updated(prefetch_factor=1)
