"""What the loop does with a loader that costs time or variety, and that only its author can change."""

import torch

from autotune.dataset.digest import digest
from autotune.findings.finding import Finding
from autotune.job.live.timeline import Lap, Stopwatch
from autotune.job.watching import say
from autotune.loading.seeding import has_ranks, mixed, rank
from autotune.loading.state import LoaderState

# No training step is shorter than this. Fewer batches without one may be gathered for a single step.
_LEAST_STEP_SECONDS, _LEAST_SKIPPED = 0.001, 65
_LEAST_STEP_RATIO = 10


class Skipping:
    """Finds the opening run of batches that had no step, as in a resume by `continue`.

    That is the prefix whose steps fall furthest short of the least step, so a pause within it does not end it.
    """

    def __init__(self) -> None:
        self.count = 0
        self.wait_seconds = 0.0
        self._steps, self._step_seconds = 0, 0.0
        self._skipped_steps, self._skipped_seconds = 0, 0.0

    def note(self, step: float, batches: int, wait_seconds: float) -> None:
        """The last two are the loader's totals, since not every step is measured."""
        self._steps += 1
        self._step_seconds += step
        if self._step_seconds - self._skipped_seconds < _LEAST_STEP_SECONDS * (self._steps - self._skipped_steps):
            self._skipped_steps, self._skipped_seconds = self._steps, self._step_seconds
            self.count, self.wait_seconds = batches, wait_seconds

    @property
    def is_found(self) -> bool:
        later = self._steps - self._skipped_steps
        if self.count < _LEAST_SKIPPED or later < 2:
            return False
        step = (self._step_seconds - self._skipped_seconds) / later
        return step > _LEAST_STEP_RATIO * max(self._skipped_seconds / self._skipped_steps, _LEAST_STEP_SECONDS / 2)


class RankDraws:
    """Compares the first rank's first batch with the second's and the last's, through torch's store. Nobody waits."""

    def __init__(self, name: str) -> None:
        self.finding: Finding | None = None
        self._name = name
        self._others: set[int] | None = None
        self._due = 0

    def note(self, state: LoaderState, batches: int) -> None:
        if not state.first_draws or batches < self._due or self._others == set() or not has_ranks():
            return
        self._due = 2 * batches
        if self._others is None:
            self._others = {1, torch.distributed.get_world_size() - 1} - {0, torch.distributed.get_world_size()}
        ticket, states = state.first_draws
        try:
            self._compare(self._others, str(mixed(digest(ticket))), str(states))
        except RuntimeError:  # the store has gone with its rank
            self._others = set()

    def _compare(self, others: set[int], ticket: str, states: str) -> None:
        store = torch.distributed.distributed_c10d._get_default_store()
        if rank() in others:
            store.set(self._key(rank()), f"{states} {ticket}")
        if rank():
            others.clear()
        for other in sorted(others):
            if store.check([self._key(other)]):
                others.remove(other)
                their_states, _, their_ticket = store.get(self._key(other)).decode().partition(" ")
                if their_states == states and their_ticket != ticket and not self.finding:
                    self.finding = Finding("ranks_draw_alike", loader=self._name, rank=other)
                    say(str(self.finding))

    def _key(self, of_rank: int) -> str:
        return f"autotune/draws/{self._name}/{of_rank}"


class Habits:
    """What is noted of one loader after each measured step."""

    def __init__(self, name: str) -> None:
        self.epochs = 0
        self.restart_seconds = 0.0  # waited for the first batch of later epochs, beyond its loading
        self.skipping = Skipping()
        self.rank_draws = RankDraws(name)

    def note(self, lap: Lap, load_seconds: float, stopwatch: Stopwatch, state: LoaderState, *, trains: bool) -> None:
        if lap.is_first and self.epochs:
            self.restart_seconds += max(0, lap.wait - load_seconds)
        self.epochs += lap.is_first
        self.skipping.note(lap.step, stopwatch.batches, stopwatch.wait_seconds)
        if trains:  # a validation may well use the same masks everywhere
            self.rank_draws.note(state, stopwatch.batches)
