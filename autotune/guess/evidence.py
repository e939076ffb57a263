"""What is known of how one dataset loads, and what that rules out. It outlives epochs, and holds no dataset."""

import math
import tempfile
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from autotune.dataset.traps import Branch
from autotune.findings.finding import Finding
from autotune.guess.sandbox.judge import Rules
from autotune.guess.state.recording import Recording
from autotune.loading.counters import Loaded

# "several" is more than one worker, and "threads" covers the queue.
Aspect = Literal["workers", "several", "threads", "pinning", "capping"]
EVERYTHING: tuple[Aspect, ...] = ("workers", "threads", "pinning")
Slot = tuple[str, Any]  # a part's path, and a key in it
Place = str | Branch  # a handle that loading opens or moves, or a branch of its code

# The first may open handles. What the second does, most batches will.
PROBATION_BATCHES = 2
# A hold that is not for good lasts until the loader has run as long again, and at least this long.
_LEAST_HELD_BATCHES = 200
# That many wrong guesses within that many batches are a cause of waiting, though they bring no hold.
_FREQUENT_MISSES, _RECENT_BATCHES = 3, 100


class Hold(NamedTuple):
    """Why an aspect stays as the user set it. None where that is nobody's fault, and needs no word."""

    finding: Finding | None
    until_batch: float


@dataclass
class Evidence:
    """Guesses may be made on this, and within these holds."""

    is_exact: bool = False  # the plain run's own draws must stay
    batches: int = 0
    batch_bytes: int = 0
    slowest_load_seconds: float = 0
    recording: Recording = field(default_factory=Recording)
    # The steps of batches that changed and drew nothing. A thread may take only these.
    harmless: Recording = field(default_factory=Recording)
    has_own_generators: bool = False
    can_seed: bool = False  # its code has a call that seeds a global generator
    first_has_seeded: bool = False  # the first batch
    seeds_once: bool = False  # and the second drew on from there
    uses_weights: bool = False  # of a model that it can reach
    needs_own_workers: bool = False  # which a profile would take away
    is_slow_to_record: bool = False
    # A library may keep its thread pool with the thread that loaded in the trainer, and a fork has no pools.
    needs_a_new_thread: bool = False
    fork_failure: Finding | None = None  # since which its workers are spawned
    # Handles that the first batch opened, with what was there before. A worker opens its own.
    first_uses: dict[Slot, Any] = field(default_factory=dict)
    # What each process assigns once, for itself.
    local: set[Slot] = field(default_factory=set)
    # Attributes that batches assign. A worker watches whether it reads them first.
    assigned: set[Slot] = field(default_factory=set)
    plain_memos: set[str] = field(default_factory=set)  # whose entries a hit was seen to leave alone
    doubted_memo: str | None = None  # which the next real load will hit
    unforeseen: set[str] = field(default_factory=set)  # generators that a guess has drawn from without a seed
    late_imports: set[str] = field(default_factory=set)  # modules that a guess was the first to import
    scratch_folders: set[str] = field(default_factory=set)
    removed: list[str] = field(default_factory=list)  # by the last batch that was observed
    rehearsed: set[bool] = field(default_factory=set)  # with native threads capped, or not
    rehearsed_places: set[Place] = field(default_factory=set)
    rehearsed_again_at: float = -math.inf  # the batch that last came to a new one
    has_rounded: bool = False
    has_changed: bool = False  # in the middle of an epoch
    last_miss: Finding | None = None
    missed_at: deque[int] = field(default_factory=lambda: deque(maxlen=_FREQUENT_MISSES))
    against_stock: Finding | None = None  # the first sign that loading needs the checks to come out right
    holds: dict[Aspect, Hold] = field(default_factory=dict)
    standby: object = None  # keeps warm workers and threads alive between epochs
    stages: Any = None  # what is known of a stream's
    strikes: int = 0  # starts of the guessers, in a row, that ended early
    lessons: int = 0  # those, in a row, from which the next were to do better

    @property
    def earlier_loads(self) -> int:
        """Those that ran the code which the next will run."""
        return self.batches

    @property
    def is_on_probation(self) -> bool:
        return self.earlier_loads < PROBATION_BATCHES

    @property
    def rules(self) -> Rules:
        return Rules(tempfile.gettempdir(), frozenset(self.scratch_folders))

    @property
    def limits(self) -> dict[Aspect, Finding | None]:
        return {aspect: hold.finding for aspect, hold in self.holds.items() if self.batches < hold.until_batch}

    def learn_from(self, guess: Loaded) -> None:
        """Note the code that it ran and the attributes that it assigned, which later guessers will watch."""
        if (report := guess.report) is None:
            return
        if report.codes:
            self.recording.add_from_a_fork(report.codes)
            self.rehearsed.clear()
        assigned = {write.slot for write in report.writes if write.is_of_an_attribute and write.kind != "handle"}
        self.assigned |= assigned - self.local

    def rehearse_again(self) -> None:
        self.rehearsed_again_at = self.batches
        self.rehearsed.clear()

    def note_miss(self, finding: Finding | None) -> None:
        self.last_miss = finding or self.last_miss
        self.missed_at.append(self.batches)

    def has_missed_within(self, batches: int) -> bool:
        return bool(self.missed_at) and self.missed_at[-1] >= self.batches - batches

    def note_useful_start(self) -> None:
        """The guessers have delivered enough to pay for it."""
        self.strikes = self.lessons = 0
        if len(self.missed_at) < _FREQUENT_MISSES or self.missed_at[0] < self.batches - _RECENT_BATCHES:
            self.last_miss = None

    def note_real_error(self) -> None:
        """A guess that failed on this batch was not at fault."""
        self.strikes = 0
        if self.last_miss and self.last_miss.kind == "fails_elsewhere":
            self.last_miss = None

    def end_first_epoch(self) -> None:
        """A dataset that writes its own cache has done so by now, so that hold is tried again."""
        for aspect, hold in list(self.holds.items()):
            if hold.finding and hold.finding.kind == "loading_has_effect" and hold.until_batch < math.inf:
                self.holds[aspect] = hold._replace(until_batch=self.batches)

    def hold(self, finding: Finding | None, aspects: Iterable[Aspect], *, for_good: bool = True) -> None:
        if for_good:
            until = math.inf
        else:
            until = self.batches + max(self.batches, _LEAST_HELD_BATCHES)
        for aspect in aspects:
            earlier = self.holds.get(aspect)
            if earlier is None or earlier.until_batch < until or not earlier.finding:
                self.holds[aspect] = Hold(finding, max(until, earlier.until_batch if earlier else 0))
