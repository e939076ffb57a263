"""The supervisor's side of the guard: undoing a launch."""

import contextlib
import os
import shutil
from pathlib import Path

from autotune.search.guard.ledger import Ledger
from autotune.search.guard.locks import is_in_use, one_at_a_time, release
from autotune.search.guard.places import Places, is_inside, status_of
from autotune.search.guard.records import Record
from autotune.search.guard.snapshot import Snapshot
from autotune.search.guard.undo import Attic, is_as_recorded, open_for_writing, undo
from autotune.state import state_folder
from autotune.units import count_of

LISTED_AT_MOST = 5
ATTIC_DAYS = 30


class Journal:
    """One search's backups. It undoes each launch, and says at the end what was checked."""

    def __init__(self, journal_dir: Path) -> None:
        self._folder = journal_dir
        self._ledger = Ledger(os.path.realpath(journal_dir))
        self._attic = Attic(state_folder() / "undone" / journal_dir.name)
        self._snapshot: Snapshot | None = None
        self._scope = self._ledger.scope
        self._began_alone = True
        self._is_exact = True
        self._handed_over: set[str] = set()
        self._undone = 0

    def prepare(self) -> None:
        """Take stock of the watched files, before each launch."""
        if self._snapshot and self._scope.is_witnessed:
            return
        places = Places(self._scope, [self._folder.parent, self._attic.folder.parent])
        self._snapshot = self._snapshot or Snapshot(self._folder / "snapshot", places)
        with one_at_a_time(self._folder.parent):
            self._snapshot.take(with_spares=not self._scope.is_witnessed)
            self._began_alone = not self._other_searches()

    def restore(self) -> list[str]:
        """Undo a launch whose processes are all dead. Return a sentence for each thing that is not as it was."""
        with one_at_a_time(self._folder.parent):
            records, others = self._ledger.records(), self._other_searches()
            theirs = [(other, {record.path: record for record in other.records()}) for other in others]
            handled = {record.path for record in records}.union(*(paths for _, paths in theirs))
            due = [record for record in records if not self._stays(record) and not self._hand_over(record, theirs)]
            notes = self._undo_all(due)
            self._ledger.close_late_log(keeping=filter(self._stays, records))
            if self._snapshot and not self._scope.is_witnessed:
                restored, more = self._snapshot.put_back(self._attic, handled, is_alone=self._began_alone)
                self._undone += restored
                notes += more
        self._ledger.set_training(False)
        self._is_exact &= not notes
        if len(notes) > LISTED_AT_MOST:
            with contextlib.suppress(OSError):
                self._attic.folder.mkdir(0o700, parents=True, exist_ok=True)
                with (listing := self._attic.folder / "notes.txt").open("ab") as file:
                    file.write(os.fsencode("\n".join(notes) + "\n"))
                return [*notes[:LISTED_AT_MOST], f"{len(notes) - LISTED_AT_MOST} more of these are in {listing}."]
        return notes

    def summary(self) -> str:
        """Return what was checked, once the last launch is undone."""
        gaps = self._gaps()
        parts = [self._verdict(has_gaps=bool(gaps))]
        if self._undone:
            parts[0] += f" ({count_of(self._undone, 'change')} undone)"
        staying = filter(self._stays, self._ledger.records())
        if added := sorted(record.path for record in staying if os.path.lexists(record.path)):
            parts.append(f"Kept what the workload made elsewhere: {_some(added)}")
        if gaps:
            parts.append(f"Not checked: {'; '.join(gaps)}")
        if self._attic.folder.exists():
            parts.append(f"What was undone is kept for {ATTIC_DAYS} days in {self._attic.folder}")
        return ". ".join(parts) + "."

    def _verdict(self, *, has_gaps: bool) -> str:
        assert self._snapshot is not None
        if not self._is_exact:
            return "Some files needed more than undoing: see above"
        if self._scope.is_witnessed:
            changed = set(self._snapshot.changed()) - self._handed_over
            if changed and (changed := changed - open_for_writing()):
                return f"Kept {_some(sorted(changed))}, changed meanwhile by something outside the search"
        if has_gaps:
            return "The files that were checked are as they were"
        return "Your files are as they were"

    def _gaps(self) -> list[str]:
        assert self._snapshot is not None
        gaps = [f"what {file.read_text('utf-8')} wrote" for file in self._folder.glob("*.unseen")]
        if not self._scope.is_witnessed:
            if self._snapshot.not_covered:
                gaps.append(f"{_some(self._snapshot.not_covered)} (too large)")
            gaps.append("what shells and native code wrote outside this folder and the command's paths")
        if self._handed_over:
            gaps.append(f"{_some(sorted(self._handed_over))} (another search will put it back)")
        if self._scope.allowed:
            gaps.append(f"{', '.join(self._scope.allowed)} (--allow-write)")
        return gaps

    def discard(self) -> None:
        """Remove the journal, unless it holds the only copy of something."""
        shutil.rmtree(self._folder / "snapshot", ignore_errors=True)
        release(self._folder)
        if not any(record.existed for record in self._ledger.records()):
            shutil.rmtree(self._folder, ignore_errors=True)

    def _stays(self, record: Record) -> bool:
        """Return whether the path is kept. Its record stays too, so that later launches count it as their own."""
        return record.kind in ("new file", "new folder") and self._scope.lets_add_to(record.path)

    def _undo_all(self, records: list[Record]) -> list[str]:
        if not records:
            return []
        notes, in_use = [], open_for_writing()
        for record in sorted(records, key=_undoing_order):
            try:
                has_changed = not is_as_recorded(record)
                if has_changed and (record.path in in_use or self._was_replaced_by_another(record)):
                    notes += self._leave(record)
                else:
                    undo(record, self._attic)
                    self._undone += has_changed and record.kind != "temporary"
            except OSError as error:
                notes.append(_describe_failure(record, error))
                if record.backup:
                    continue
            self._ledger.forget(record)
        return notes

    def _was_replaced_by_another(self, record: Record) -> bool:
        if (status := status_of(record.path)) is None or record.kind not in ("new file", "backed up"):
            return False
        if not record.existed:
            return self._ledger.was_replaced_by_another(record.path, status)
        # As editors save. Only a witness knows that the launch did not.
        is_other_file = status.st_ino != record.inode and not self._ledger.was_removed(record.path)
        return is_other_file and self._scope.is_witnessed

    def _leave(self, record: Record) -> list[str]:
        if not record.existed and self._was_replaced_by_another(record):
            return []  # the launch's own file is gone
        note = f"Kept {record.path} as it is: something else has written it too."
        if record.backup:
            note += f" Its content before the search is in {self._attic.keep(record.path, content=record.backup)}."
        return [note]

    def _hand_over(self, record: Record, theirs: list[tuple[Ledger, dict[str, Record]]]) -> bool:
        """Return whether another search takes the path over. The last to finish puts back the oldest record."""
        for other, records in theirs:
            own = records.get(record.path)
            if own or (record.kind == "new folder" and any(is_inside(path, [record.path]) for path in records)):
                try:
                    if own is None or record.made_ns < own.made_ns:
                        other.adopt(record)
                    if status := record.existed and self._ledger.was_removed(record.path) and status_of(record.path):
                        other.note_removal(record.path, status)
                except OSError:
                    return False
                self._ledger.forget(record)
                self._handed_over.add(record.path)
                return True
        return False

    def _other_searches(self) -> list[Ledger]:
        folders = [folder for folder in self._folder.parent.iterdir() if folder != self._folder]
        return [Ledger(os.path.realpath(folder)) for folder in folders if is_in_use(folder)]


def _some(paths: list[str]) -> str:
    if len(paths) == 1:
        return paths[0]
    return f"{paths[0]} and {len(paths) - 1} more"


def _undoing_order(record: Record) -> tuple[bool, int, str]:
    """Put what is new first, with a folder emptied before its turn. Then folders return before their files."""
    if record.existed:
        return True, len(record.path), record.path
    return False, -len(record.path), record.path


def _describe_failure(record: Record, error: OSError) -> str:
    reason = error.strerror or error
    if record.backup:
        return f"Could not restore {record.path}: {reason}. Its earlier content is in {record.backup}."
    if record.kind in ("folder", "link"):
        return f"Could not restore {record.path}: {reason}."
    if record.existed:
        return f"Could not undo what the search appended to {record.path}: {reason}."
    if record.kind == "new folder":
        with contextlib.suppress(OSError):
            if names := sorted(os.listdir(record.path)):
                return (
                    f"Kept the new folder {record.path}: it holds {names[0]}, which the script was not seen to write."
                )
    return f"Could not remove {record.path}, which the search created: {reason}."
