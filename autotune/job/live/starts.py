"""How one loader's workers are started, and what that has cost the job."""

import math
from dataclasses import dataclass

# Starting and stopping one, until that has been measured.
_FORK_SECONDS, _SPAWN_SECONDS = 0.04, 3.0


@dataclass
class WorkerStarts:
    """The starts of the user's own workers and of ours, through all epochs."""

    method: str = "fork"
    count: int = 0
    seconds: float = 0  # that the trainer spent starting and stopping them
    shortest_own_wait: float = math.inf  # for an epoch's first batch under the user's settings, beyond its loading

    @property
    def forks(self) -> bool:
        return self.method == "fork"

    @property
    def seconds_each(self) -> float:
        """What one more would cost. A spawned worker imports out of the trainer's sight."""
        if not self.forks:
            return _SPAWN_SECONDS
        if not self.count:
            return _FORK_SECONDS
        return self.seconds / self.count

    def seconds_of(self, count: int) -> float:
        """Return what so many of those starts took."""
        return self.seconds * min(1, count / max(1, self.count))

    def note_own_wait(self, seconds: float) -> None:
        self.shortest_own_wait = min(self.shortest_own_wait, max(0, seconds))

    def borne_out(self, restart_seconds: float) -> float:
        """Without a fork that estimate is only a guess, on which no gain may rest."""
        if self.forks:
            return restart_seconds
        return min(restart_seconds, self.shortest_own_wait)
