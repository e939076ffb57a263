"""Whether a batch that failed may be loaded again the user's way, and torch's error where it may not."""

from autotune.findings.finding import Finding
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.loading.sources import Sources
from autotune.loading.state import LoaderState
from autotune.tuning.settings import Settings


class Recovery:
    """For one epoch."""

    def __init__(self, recipe: Recipe, plan: Plan, state: LoaderState, sources: Sources) -> None:
        self._recipe, self._plan, self._state, self._sources = recipe, plan, state, sources
        self._lost_at: int | None = None

    @property
    def is_midway_in_a_stream(self) -> bool:
        return self._recipe.fetching.is_stream and bool(self._sources.delivered)

    def may_reload(self, settings: Settings, *, for_any_error: bool = True) -> bool:
        """Whether the user's own settings might fare better, and would draw the same as without this detour."""
        original = self._plan.original
        if self._recipe.fetching.is_stream:
            return not self._sources.delivered and settings != original
        if settings == original and original.batches_ahead:
            return False
        has_lost_its_workers = original.processes and not settings.processes
        return bool(not for_any_error or has_lost_its_workers or not original.batches_ahead)

    def words_for_loss(self, settings: Settings, number: int, finding: Finding) -> str | None:
        """Torch's, where the user's own workers could have met the same end. None allows this batch one more try."""
        original = self._plan.original
        is_curable = not original.batches_ahead or finding.kind == "batch_not_finished"
        has_timed_out = finding.kind == "worker_hung" and self._recipe.timeout_seconds
        is_again = self._lost_at == number or (has_timed_out and settings == original)
        if is_curable and not is_again and not self.is_midway_in_a_stream:
            self._lost_at = number
            return None
        if has_timed_out:
            return f"DataLoader timed out after {self._recipe.timeout_seconds:g} seconds"
        if finding.kind == "worker_lost":
            return f"DataLoader worker (pid(s) {finding.detail('pid')}) exited unexpectedly"
        return f"DataLoader worker failed: {finding.cause}"
