"""The one record that we keep for a loader, and how a loader, or a rebuilt copy of it, finds that record."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from autotune import patches
from autotune.findings.finding import Finding

_NOTE = "_autotune"


def warn(text: str) -> None:
    warnings.warn(f"autotune: {text}", stacklevel=3)


class Once:
    """Says each finding once, in one line."""

    def __init__(self, say: Callable[[str], None], opening: str) -> None:
        self._say = say
        self._opening = opening
        self._said: set[tuple[str, ...]] = set()

    def __call__(self, finding: Finding, outcome: str = "") -> None:
        if finding.topic not in self._said:
            self._said.add(finding.topic)
            self._say(": ".join(filter(None, (self._opening, outcome, " ".join(str(finding).split())))))


class Record:
    """Decides how its loaders iterate. Only what is needed to do so again survives a pickle or a deep copy."""

    default: "Record | None" = None  # for loaders that have none

    def new_iterator(self, loader: DataLoader[Any]) -> Any:
        """None leaves it to torch."""
        raise NotImplementedError

    def keeps_its_iterator(self, loader: DataLoader[Any]) -> bool:
        """Whether `iter()` restarts the last iterator, as it does with persistent workers of the user's own."""
        return loader.persistent_workers and loader.num_workers > 0


class Note(float):
    """The record of a loader that was wrapped. It also stands in for its `timeout`, and still equals the user's value.

    Lightning and accelerate rebuild a loader from its constructor arguments, and pass that one on untouched.
    """

    dataset: Any
    record: Record

    def __deepcopy__(self, memo: dict[int, Any]) -> "Note":
        memo[id(self)] = twin = Note(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def note_of(loader: Any) -> Note | None:
    if isinstance(note := getattr(loader, "__dict__", {}).get(_NOTE), Note):
        return note
    if not isinstance(note := getattr(loader, "timeout", None), Note):
        return None
    # accelerate wraps a stream in a shard of it. Any other dataset has only borrowed the timeout.
    dataset = loader.dataset
    is_shard = type(dataset).__module__.startswith("accelerate") and getattr(dataset, "dataset", None) is note.dataset
    if dataset is note.dataset or is_shard:
        return note
    return None


def record_of(loader: Any) -> Record | None:
    if (note := note_of(loader)) is not None:
        return note.record
    return Record.default


def attach(loader: Any, record: Record) -> None:
    note = Note(loader.timeout)
    note.record, note.dataset = record, loader.dataset
    vars(loader).update({"timeout": note, _NOTE: note})


def _iter(torchs_way: Any, loader: DataLoader[Any]) -> Any:
    record = record_of(loader)
    if record is None:
        return torchs_way(loader)
    if not record.keeps_its_iterator(loader):
        return loader._get_iterator()
    if loader._iterator is None:
        loader._iterator = loader._get_iterator()
    else:
        loader._iterator._reset(loader)
    return loader._iterator


def _new_iterator(torchs_way: Any, loader: DataLoader[Any]) -> Any:
    record = record_of(loader)
    iterator = None if record is None else record.new_iterator(loader)
    if iterator is None:
        return torchs_way(loader)
    return iterator


# On the class, so that subclasses and rebuilt copies follow their note. Other loaders get torch's iterator.
patches.around_iter(_iter)
patches.around_new_iterator(_new_iterator)
