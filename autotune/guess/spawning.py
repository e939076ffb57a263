"""Turning to spawned workers where a dataset does not survive a fork, as with fsspec's event loop."""

from collections.abc import Callable

from autotune.findings.finding import Finding
from autotune.guess.feed import CheckedFeed
from autotune.guess.misses import Miss
from autotune.guess.own import InTrainer
from autotune.guess.worker import first_uses_undone
from autotune.handover.packing import pack
from autotune.loading.main_guard import unguarded_script

_NO_BETTER = ("workers_cannot_start", "import_has_effect", "fails_elsewhere")


class SpawningFeed(CheckedFeed):
    """If spawned workers do no better, the loader is held for what the fork showed."""

    on_start_method: Callable[[str], None]  # told when that changes

    def _on_miss(self, miss: Miss) -> None:
        evidence, own = self._evidence, self._own
        if evidence.fork_failure and not evidence.rehearsed and miss.finding and miss.finding.kind in _NO_BETTER:
            miss = Miss(evidence.fork_failure, is_final=True)
        if not (self._is_the_forks_fault(miss.finding) and self._may_spawn()):
            super()._on_miss(miss)
            return
        self._stop_guessing()
        evidence.fork_failure, evidence.strikes, own.method = miss.finding, 0, "spawn"
        self.settings = self.plan.real
        self.on_start_method(own.method)
        self.state.on_setback(None)

    def _is_the_forks_fault(self, finding: Finding | None) -> bool:
        """Each has been tried again once. A batch that fails in the trainer too clears the strikes."""
        evidence, own = self._evidence, self._own
        if not (finding and isinstance(own, InTrainer) and own.method == "fork"):
            return False
        if finding.kind == "fork_deadlocks":
            return evidence.needs_a_new_thread
        return finding.kind == "fails_elsewhere" and not evidence.rehearsed and evidence.strikes > 0

    def _may_spawn(self) -> bool:
        if self._guessers is None or unguarded_script():
            return False
        try:
            with first_uses_undone(self._guessers.baseline.reach, self._evidence.first_uses):
                pack(self.recipe.fetching, for_one_reader=False)  # which copies no array
        except Exception:  # whatever its own pickling raises
            return False
        return True
