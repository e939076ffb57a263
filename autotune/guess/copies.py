"""Each of the user's workers has a copy of the dataset. Its stand-ins start from a new one, and hand back to it."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from autotune.guess.evidence import Slot
from autotune.guess.state.fingerprint import fingerprint
from autotune.guess.writes import Write


@dataclass
class Written:
    """What has been written to one copy."""

    set_up: set[Slot] = field(default_factory=set)  # the attributes that its first batch assigned, and handles
    slots: set[Slot] = field(default_factory=set)  # all else but the entries of memos
    entries: dict[tuple[str, str], int] = field(default_factory=dict)  # their fingerprints

    def note_entry(self, slot: Slot, value: Any) -> bool:
        """False if another is already there. The key goes by its text, since it may not survive pickling."""
        mark = fingerprint(value)
        return self.entries.setdefault((slot[0], repr(slot[1])), mark) == mark


class Copies:
    """The trainer's account of them, by worker id."""

    def __init__(self) -> None:
        # By any of the user's workers, as far as they have been asked.
        self.set_up: set[Slot] = set()
        self.slots: set[Slot] = set()
        self.memos: set[str] = set()  # the paths of those that they have filled
        self._written: defaultdict[int, Written] = defaultdict(Written)
        self._owed: defaultdict[int, dict[Slot, Write]] = defaultdict(dict)

    def add(self, worker: int, written: Written) -> None:
        """That one of the user's workers has answered."""
        self.set_up |= written.set_up
        self.slots |= written.slots
        self.memos |= {path for path, _ in written.entries}
        self._written[worker].entries |= written.entries

    def conflicts(self, worker: int, write: Write) -> bool:
        """Whether the plain run's worker would have found another entry than the one that a stand-in has made."""
        return write.kind == "memo" and not self._written[worker].note_entry(write.slot, write.value())

    def owe(self, worker: int, writes: list[Write]) -> None:
        """A stand-in's batch has been delivered, so that worker must have its writes before it loads again."""
        self._owed[worker] |= {write.slot: write for write in writes if write.kind in ("memo", "scratch")}

    def take_owed(self, worker: int) -> list[Write]:
        return list(self._owed.pop(worker, {}).values())
