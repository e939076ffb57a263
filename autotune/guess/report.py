"""What a guesser is told with each batch, and what it says of it."""

from dataclasses import dataclass, field

from autotune.cache.parts import Terms
from autotune.dataset.digest import Digest
from autotune.guess.copies import Written
from autotune.guess.draws import Seeds
from autotune.guess.evidence import Place, Slot
from autotune.guess.memo_calls import SentCall
from autotune.guess.sandbox.judge import Seen
from autotune.guess.sandbox.output import Event, LogLevel
from autotune.guess.state.recording import PackedCode
from autotune.guess.state.records import Record
from autotune.guess.writes import Write
from autotune.loading.seeding import EpochSeed


@dataclass(frozen=True)
class Order:
    """How to guess one batch."""

    has_ticket: bool = True  # or else the worker asks its own copy of the sampler
    seeds: Seeds = field(default_factory=dict)
    turn: tuple[int, int] | None = None  # for seeds, in a stand-in for one of the user's workers
    seed: EpochSeed | None = None  # of this epoch's workers, for one that an earlier epoch started
    is_recorded: bool = False
    asks_for_writes: bool = False  # of one of the user's own workers, which stand-ins are about to relieve
    writes: list[Write] = field(default_factory=list)  # by its stand-ins, which such a worker repeats first
    is_repeat: bool = False  # generators without a seed get other states, to show whether they matter
    undoes_writes: bool = False  # of the earlier loads, so that only what cannot be seen has changed
    cache_terms: Terms | None = None  # as they are now, where they may have changed since the worker started


@dataclass
class Report:
    """What a guess assumed, and what it would have done."""

    ticket: Digest | None = None  # None past the sampler's end
    seeds: Seeds = field(default_factory=dict)
    files: dict[str, Seen] = field(default_factory=dict)
    records: dict[Record, int] = field(default_factory=dict)  # fingerprints from before the batch
    objects_in_records: int = 0
    read_first: set[Slot] = field(default_factory=set)
    writes: list[Write] = field(default_factory=list)
    memo_calls: list[SentCall] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    log_levels: dict[LogLevel, bool] = field(default_factory=dict)  # that loading asked about
    keeps_what_it_read: bool = False  # in a handle or a memo, so its files matter to later batches too
    # What only a rehearsal can vouch for: the handles that it opened or moved, and the branches that it entered.
    places: set[Place] = field(default_factory=set)
    has_only_failed: bool = False  # loading raised an error, and nothing else stands against the guess
    may_be_pinned: bool = True
    codes: list[PackedCode] = field(default_factory=list)  # that ran: all if the order asked, or else the unread
    imported: set[str] = field(default_factory=set)  # modules, outside the common libraries
    written: Written | None = None  # by one of the user's own workers, if the order asked

    @property
    def has_changed_the_worker(self) -> bool:
        """Then the worker agrees with the trainer only if this guess is delivered."""
        return bool(self.writes or self.memo_calls or self.keeps_what_it_read)
