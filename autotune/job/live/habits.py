"""What the loop does with a loader that costs time or variety, and that only its author can change."""

from autotune.job.live.ranks import RankDraws
from autotune.job.live.timeline import Lap, Stopwatch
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
