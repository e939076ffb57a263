"""Inside a worker that guesses: what each batch read from memory, and what it wrote there."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from autotune.dataset.contents import MISSING, SCALARS
from autotune.dataset.fetching import Ticket
from autotune.dataset.generators import Generator
from autotune.findings.finding import Finding
from autotune.guess.evidence import Slot
from autotune.guess.memo_calls import Sender
from autotune.guess.movements import Movements
from autotune.guess.positions import Positions
from autotune.guess.report import Report
from autotune.guess.state import parts
from autotune.guess.state.aliases import Owned, holds_a_generator, holds_a_handle, mutable_parts
from autotune.guess.state.baseline import Baseline
from autotune.guess.state.memory import Copy
from autotune.guess.state.memos import Memos
from autotune.guess.state.natives import LOCKS
from autotune.guess.state.opaque import Native
from autotune.guess.state.parts import Change
from autotune.guess.state.reach import Reach
from autotune.guess.state.records import Record, Records
from autotune.guess.writes import AttributeWatch, Sorter, Write
from autotune.loading.counters import Loaded


class StateWatch:
    """Puts in each batch's report what the trainer must check and repeat, or says why that cannot be done."""

    def __init__(
        self, reach: Reach, generators: list[Generator], *, stands_in_for_trainer: bool, may_undo: bool
    ) -> None:
        self.has_changed_a_default = False  # of a function, which no later assignment would restore
        self.unwatched: set[parts.Part] = {*reach.of_type(parts.Memo), *reach.librarys_own()}
        self._reach, self._generators, self._stands_in_for_trainer = reach, generators, stands_in_for_trainer
        self._watches: dict[Slot, tuple[parts.Namespace, AttributeWatch]] = {}
        self._replaced: set[Slot] = set()
        self._may_undo = may_undo
        self._undoings: list[Callable[[], object]] = []
        self._undone: set[parts.Part] = set()
        self._positions, self._movements = Positions(), Movements()
        for path, handle in reach.handles.items():
            self._positions.watch(path, handle)
            if not isinstance(handle, LOCKS):
                self._movements.watch(without_keys(path), handle)
        for native in reach.of_type(Native):
            if stands_in_for_trainer and (native.is_a_value or native.has_parameters):
                native.watch_properties_alone()
            else:
                self.unwatched.add(native)

    def watch_attributes(self, slots: set[Slot]) -> None:
        """See whether a batch reads these before it assigns them."""
        for path, key in slots:
            part = self._reach.parts.get(path)
            if part in self.unwatched or not isinstance(part, parts.Namespace):
                continue
            if watch := AttributeWatch.on(type(part.holder), key):
                self._watches[path, key] = part, watch

    def start(self, baseline: Baseline, local: set[Slot], shared: list[range]) -> None:
        """`local` is what each process assigns for itself, and `shared` the memory that others see."""
        reach, self.baseline = self._reach, baseline
        self._records, self.owned = Records(reach), Owned(reach)
        self._sorter = Sorter(reach, local, set(self._watches), shared)
        self._memos = Memos(reach.of_type(parts.Memo), self._generators, self._records)
        self._sender = Sender(reach)

    def during(self, load: Callable[[], Loaded], ticket: Ticket, number: int) -> Loaded:
        self._movements.start_batch(self._positions.descriptors)
        loaded: Loaded = self._records.during(partial(self._memos.during, load), ticket, number)
        return loaded

    def end_batch(self, batch: Any, report: Report, ticket: Ticket) -> Finding | None:
        report.records, report.objects_in_records = self._records.taken, self._records.object_count
        report.places |= self._movements.end_batch()
        if file := self._positions.end_batch():
            return Finding("holds_a_position", path=file)
        if self._records.too_many:
            return Finding("reads_too_many_entries", path=self._records.too_many)
        if edited := self._records.edited(report.records):
            return Finding("loading_writes", path=edited)
        return self._note_writes(batch, report, ticket)

    def _note_writes(self, batch: Any, report: Report, ticket: Ticket) -> Finding | None:
        seen = self.baseline.changes()
        changes = seen + self._unseen_assignments(report, {one.slot for one in seen})
        if stale := report.read_first & self._replaced:  # it may have been edited in place
            return Finding("loading_writes", path=".".join(min(stale)))
        report.writes = [self._sorter.write_for(one, ticket) for one in changes]
        self.owned.start_batch()
        fresh = {(call.memo.path, at) for at, call in enumerate(self._memos.calls) if call.is_new}
        self._own_records(lambda record: record[:2] not in fresh)
        finding = self._note_memo_calls(report)
        self._own_records(lambda record: record[:2] in fresh)
        for change, write in zip(changes, report.writes, strict=True):
            self._note_new_value(change, write, report)
        report.keeps_what_it_read = bool(fresh) or any(one.kind == "handle" for one in report.writes)
        self.has_changed_a_default |= any(one.part.path.startswith("a default of") for one in changes)
        if self._may_undo:
            self._note_how_to_undo(seen, report.writes[: len(seen)])
        self.baseline.accept({one.part for one in changes})
        if self._stands_in_for_trainer and (shared := self.owned.shared_with(batch)):
            return Finding("batch_is_the_datasets", path=shared)
        return finding

    def _note_how_to_undo(self, changes: list[Change], writes: list[Write]) -> None:
        """Handles stay, since their own state is what a load after the undoing must show."""
        for change, write in zip(changes, writes, strict=True):
            part = change.part
            if write.kind == "handle" or change.key is None:
                continue
            self._undone.add(part)
            if not isinstance(part, parts.Numbers):
                self._undoings.append(partial(part.put, change.key, change.old))
            elif isinstance(part.watch, Copy):
                self._undoings.append(part.watch.restore)
        for call in self._memos.calls:
            if call.is_new and not holds_a_handle(call.result):
                self._undoings.append(partial(self._memos.forget, call.memo))

    def undo_writes(self) -> bool:
        """Put back what could be seen of the state before the first batch. Return whether there was any change."""
        for undo in reversed(self._undoings):
            undo()
        self.baseline.accept(self._undone)
        self._replaced.clear()
        return bool(self._undoings)

    def _own_records(self, is_wanted: Callable[[Record], bool]) -> None:
        for record, objects in self._records.objects():
            if is_wanted(record):
                self.owned.add(record[0], objects.values())

    def _note_new_value(self, change: Change, write: Write, report: Report) -> None:
        if write.kind == "handle" and type(change.new) not in SCALARS:
            self._note_handle(_place_of(change), write.path, change.new, report)
        if write.kind in ("handle", "real"):
            return
        if self.owned.shared_with(change.new):  # the trainer would get a copy, which later edits do not reach
            write.kind = "tied"
        elif write.kind == "scratch" and any(True for _ in mutable_parts(change.new)):
            self._replaced.add(change.slot)
        elif isinstance(change.part, parts.Container) and write.kind in ("memo", "in turn"):
            self.owned.add(change.path, mutable_parts(change.new))
            self._records.include(change.part)

    def _note_handle(self, place: str, path: str, handle: Any, report: Report) -> None:
        report.places.add(place)
        self._movements.note_new_handle()
        for one in mutable_parts(handle):
            self._positions.watch(path, one)

    def _note_memo_calls(self, report: Report) -> Finding | None:
        calls = self._memos.calls
        if drawn := next((call for call in calls if call.drew), None):
            return Finding("keeps_a_draw", path=drawn.memo.path)
        for call in (call for call in calls if call.is_new):
            held = [one for one in mutable_parts(call.result) if type(one) not in (dict, list)]
            if holds_a_generator(held):
                return Finding("loading_writes", path=call.memo.path)
            if holds_a_handle(held):
                self._note_handle(call.memo.path, call.memo.path, call.result, report)
        if not self._stands_in_for_trainer:
            return None
        if tied := next((call for call in calls if call.is_new and self.owned.shared_with(call.result)), None):
            return Finding("keeps_a_reference", path=tied.memo.path)
        if isinstance(sent := self._sender.sent(calls), str):
            return Finding("keeps_a_reference", path=sent)
        report.memo_calls = sent
        return None

    def _unseen_assignments(self, report: Report, seen: set[Slot]) -> list[Change]:
        """An attribute that got its old value again may have another in the trainer, from another worker."""
        unseen = []
        for slot, (part, watch) in self._watches.items():
            if id(part.holder) in watch.read_first:
                report.read_first.add(slot)
            if id(part.holder) in watch.assigned and slot not in seen:
                unseen.append(Change(part, slot[1], MISSING, part.namespace.get(slot[1], MISSING)))
        for _, watch in self._watches.values():
            watch.assigned.clear()
            watch.read_first.clear()
        return unseen


def _place_of(change: Change) -> str:
    """Return a name for where it keeps a handle. Joined datasets share one if they are of one class."""
    return f"{without_keys(change.path)} in a {type(change.part.holder).__qualname__}"


def without_keys(path: str) -> str:
    return re.sub(r"\[.*?]", "", path)
