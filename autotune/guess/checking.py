"""Whether a guess is what the plain run would have loaded now, and if so, making happen what loading it did."""

import sys
import time
from typing import Any

from autotune.dataset.contents import MISSING
from autotune.dataset.digest import digest
from autotune.dataset.fetching import Ticket
from autotune.dataset.handles import files_behind
from autotune.findings.finding import Finding
from autotune.guess import memo_calls, stock, writes
from autotune.guess.evidence import Slot
from autotune.guess.own import InTrainer
from autotune.guess.own_workers import InOwnWorkers
from autotune.guess.report import Report
from autotune.guess.sandbox import importing
from autotune.guess.sandbox.judge import Seen, has_changed
from autotune.guess.sandbox.output import PLAIN_FILES, LogLevel, logger_at_another_level, writable_files
from autotune.guess.state import parts
from autotune.guess.state.baseline import Baseline, surroundings
from autotune.guess.state.memory import shared_mappings
from autotune.guess.state.records import Record, Records
from autotune.loading.counters import Loaded, last_line_of
from autotune.stamps import stamp_of

_MOST_HELD_FILES = 128  # each is looked at before every batch
_COARSEST_STAMP_NS = 20_000_000


def why_no_workers(baseline: Baseline, *, is_forked: bool) -> Finding | None:
    """Return what no check could make safe."""
    reach = baseline.reach
    if reach.on_device:
        return Finding("holds_device_tensor", path=reach.on_device)
    if reach.native_iterator:
        return Finding("holds_a_position", path=reach.native_iterator)
    if baseline.unwatched:
        return Finding("too_large_to_watch", path=baseline.unwatched)
    if weight := baseline.weight_under_autocast():
        return Finding("weight_under_autocast", path=weight)
    for path, handle in reach.handles.items():
        is_encoder = bool(writable_files([handle])) and type(handle) not in PLAIN_FILES
        shares_position = is_forked and sys.platform != "linux" and hasattr(handle, "fileno")
        if is_encoder or shares_position or _buffers_writes(handle):
            return Finding("file_cannot_be_shared", path=path.removesuffix("._id"))
    return None


def _buffers_writes(handle: object) -> bool:
    """What the loop writes to such a file does not show in its stamp."""
    if not type(handle).__module__.startswith("h5py.h5") or not getattr(handle, "valid", False):
        return False
    h5py = sys.modules["h5py"]
    is_in_a_file = isinstance(handle, h5py.h5f.FileID | h5py.h5g.GroupID | h5py.h5d.DatasetID)
    return is_in_a_file and bool(h5py.h5i.get_file_id(handle).get_intent() & h5py.h5f.ACC_RDWR)


class Checker:
    """For one start of the guessers."""

    def __init__(self, own: InTrainer | InOwnWorkers, baseline: Baseline) -> None:
        self.has_changed_the_guessers = False  # loading has, so that they are no longer as new ones would be
        self._own = own
        self._baseline = baseline
        self._reach = reach = baseline.reach
        self._records = Records(reach)
        self._surroundings = self._read_surroundings()
        self._files = writable_files(reach.handles.values())
        held = files_behind([*reach.handles.values(), *(part.holder for part in reach.of_type(parts.Namespace))])
        self._held: dict[str, Seen] = {path: stamp_of(path) for path in sorted(held)[:_MOST_HELD_FILES]}
        self._assigned: set[Slot] = set()
        self._opened: set[Slot] = set()  # what the guessers have set up for themselves
        self._filled: set[str] = set()  # the memos, likewise
        self._log_levels: dict[LogLevel, bool] = {}  # that the guessers have gone by
        self._modules = set(sys.modules)
        self._find_mapped_files()
        stock.note(own.evidence, stock.against_start(own.recipe, reach, own.evidence))

    def _read_surroundings(self) -> dict[str, Any]:
        return surroundings()

    def go_on_with(self, own: InTrainer | InOwnWorkers) -> None:
        """For the next epoch, on the same guessers."""
        self._own = own
        self._find_mapped_files()

    def _find_mapped_files(self) -> None:
        """Only the first write through a memory map moves a file's stamp."""
        self._mapped_at_ns = time.time_ns() - _COARSEST_STAMP_NS
        names = {one.name for one in shared_mappings() if one.is_writable} - self._baseline.mapped_files
        self._mapped = {stamp[:2] for stamp in map(stamp_of, names) if stamp}

    def _written_unseen(self, files: dict[str, Seen]) -> str | None:
        """Return one of those files that the loop can write to through a memory map."""
        stamps = {path: seen for path, seen in files.items() if isinstance(seen, tuple)}
        if any(stamp[4] > self._mapped_at_ns for stamp in stamps.values()):
            self._find_mapped_files()
        return next((path for path, stamp in stamps.items() if stamp[:2] in self._mapped), None)

    def why_stale(self) -> Finding | None:
        """Return what has changed since the guessers started. The user's own workers would see only what is shared."""
        if file := next((path for path, seen in self._held.items() if has_changed(path, seen)), None):
            return Finding("dataset_changed", path=file)
        if isinstance(self._own, InOwnWorkers):
            changes = [change for part in self._baseline.shared for change in part.changes()]
        elif (now := self._read_surroundings()) != self._surroundings:
            return Finding("dataset_changed", path=next(key for key in now if now[key] != self._surroundings[key]))
        else:
            changes = self._baseline.changes()
        if changes:
            return Finding("dataset_changed", path=changes[0].path)
        return self._why_logging_differs()

    def why_wrong(self, guess: Loaded, ticket: Ticket, *, is_in_turn: bool) -> Finding | None:
        """`is_in_turn` says that one guesser has loaded every batch."""
        report: Report | None = guess.report
        if report is None and (guess.finding or guess.error):
            return failure_of(guess)
        if report is None or report.ticket != digest(ticket):
            return Finding("sampler_unforeseen")
        if name := self._unwatched_code(report):
            return Finding("runs_unwatched_code", name=name)
        if guess.finding and not report.has_only_failed:
            return guess.finding
        if guess.finding and not self._may_go_on_after_failing(report):
            return Finding("writes_and_fails", path=next((one.path for one in report.writes), "a cache"))
        if finding := self.why_draws_differ(guess):
            return finding
        if file := next((path for path, seen in report.files.items() if has_changed(path, seen)), None):
            return Finding("dataset_changed", path=file)
        if file := self._written_unseen(report.files | self._held):
            return Finding("file_is_mapped", path=file)
        if isinstance(self._own, InOwnWorkers) and report.keeps_what_it_read:
            # The user's own workers may have kept what the file held when they started.
            stamps = {path: seen for path, seen in report.files.items() if isinstance(seen, tuple)}
            if file := next((path for path, stamp in stamps.items() if stamp[4] > self._own.started_ns), None):
                return Finding("newer_than_workers", path=file)
        if isinstance(self._own, InTrainer) and (edited := self._edited_record(report)):
            is_a_memo = isinstance(self._reach.parts.get(edited), parts.Memo)
            return Finding("memo_differs" if is_a_memo else "dataset_changed", path=edited)
        self._log_levels |= report.log_levels
        if finding := self._why_logging_differs():
            return finding
        return self._why_writes_differ(report, is_in_turn and isinstance(self._own, InTrainer))

    def _why_logging_differs(self) -> Finding | None:
        if isinstance(self._own, InTrainer) and (logger := logger_at_another_level(self._log_levels)):
            return Finding("dataset_changed", path=f"the level of the logger {logger}")
        return None

    def _unwatched_code(self, report: Report) -> str | None:
        """Return the module of some that this guess ran. The real load imports it, and the next start watches it."""
        late_imports = self._own.evidence.late_imports
        if isinstance(self._own, InTrainer) and (imported := report.imported - self._modules - late_imports):
            late_imports |= imported
            return min(imported)
        return next((one.module for one in report.codes), None)

    def _may_go_on_after_failing(self, report: Report) -> bool:
        """The real load may fail at another sample and write something else, so later guesses must not read it."""
        if isinstance(self._own, InOwnWorkers):  # what they write cannot be followed
            return not report.has_changed_the_worker
        return not report.memo_calls and all(one.kind in ("addition", "handle") for one in report.writes)

    def _edited_record(self, report: Report) -> str | None:
        """Return the path of a container or a cache that would give this batch something else now."""
        calls = report.memo_calls
        if unknown := next((call.path for call in calls if call.path not in self._reach.parts), None):
            return unknown
        held = memo_calls.results_here(calls, self._reach)
        results: dict[Record, Any] = {(call.path, at): held[at] for at, call in enumerate(calls)}
        return self._records.edited(report.records, results)

    def why_draws_differ(self, guess: Loaded) -> Finding | None:
        own, used = self._own, guess.report.seeds
        for name in sorted(guess.drew):
            if own.evidence.is_exact:
                return Finding("draws_under_exact", generator=name)
            if isinstance(own, InTrainer) and (used.get(name) is None or used[name] != own.seeds.get(name)):
                return Finding("draws_unforeseen", generator=name)
        return None

    def _why_writes_differ(self, report: Report, is_in_turn: bool) -> Finding | None:
        is_replayed = isinstance(self._own, InTrainer)
        if isinstance(own := self._own, InOwnWorkers) and (kept := self._kept_by(own, report)):
            return Finding("loading_keeps_state", path=min(".".join(filter(None, slot)) for slot in kept))
        if not is_in_turn and (read := report.read_first & self._assigned):
            return Finding("loading_keeps_state", path=".".join(min(read)))
        for write in report.writes:
            part = self._reach.parts.get(write.slot[0])
            if write.kind == "tied":
                return Finding("keeps_a_reference", path=write.path)
            if write.kind == "real" or (is_replayed and write.kind != "handle" and part is None):
                return Finding("loading_writes", path=write.path)
            if is_replayed and part and write.kind == "handle" and self._lacks_handle(part, write.slot):
                return Finding("opens_anew", path=write.path)
            if write.kind == "in turn" and not is_in_turn:
                return Finding("loading_keeps_state", path=write.path)
            if is_replayed and part and write.kind != "handle" and writes.conflicts(write, part):
                return Finding("loading_keeps_state", path=write.path)
            if is_replayed and part and self._needs_a_real_hit(write, part):
                return Finding("loading_keeps_state", path=write.path)
        return None

    def _needs_a_real_hit(self, write: writes.Write, part: parts.Part) -> bool:
        """Another worker has made the same entry. Only a real load shows that a hit leaves it as it is."""
        evidence = self._own.evidence
        if part.path in evidence.plain_memos or not writes.may_be_edited_on_a_hit(write, part):
            return False
        evidence.doubted_memo = part.path
        return True

    def _kept_by(self, own: InOwnWorkers, report: Report) -> set[Slot]:
        """Return what those have written that this guess may have needed."""
        self._opened |= {write.slot for write in report.writes if write.kind == "handle"}
        self._filled |= {write.slot[0] for write in report.writes if write.kind in ("memo", "handle")}
        copies, worker = own.copies, own.worker_for(own.number)
        written = copies.slots | (copies.set_up - self._opened)
        kept = (written - own.evidence.assigned) | (written & report.read_first)
        # Only a container that the stand-ins fill for themselves is shown to be a memo.
        kept |= {(path, None) for path in copies.memos - self._filled}
        return kept | {(write.slot[0], None) for write in report.writes if copies.conflicts(worker, write)}

    def _lacks_handle(self, part: parts.Part, slot: Slot) -> bool:
        """Whether the plain run would open one now that the loop may count on, such as to close it."""
        evidence, present = self._own.evidence, part.get(slot[1])
        if slot in evidence.local or not (present is None or present is MISSING):
            return False
        return slot in evidence.first_uses or not isinstance(part, parts.Container) or not part.holder

    def accept(self, guess: Loaded) -> None:
        """Do what loading this batch in the plain run would have done."""
        report: Report = guess.report
        if isinstance(self._own, InTrainer):
            self._own.draws.move_on(guess.drew)
            for write in report.writes:
                if write.kind != "handle":
                    writes.replay(write, self._reach.parts[write.slot[0]])
            for call in report.memo_calls:
                memo_calls.repeat(call, self._reach)
        else:
            self._own.copies.owe(self._own.worker_for(self._own.number), report.writes)
        self.note_as_done(guess)

    def note_as_done(self, guess: Loaded) -> None:
        """What it wrote has now been written here too, and is no change that the guessers lack."""
        report: Report = guess.report
        stock.note(self._own.evidence, stock.against_guess(report, guess.drew, self._reach))
        self.has_changed_the_guessers |= bool(report.writes) or report.keeps_what_it_read
        self._assigned |= {write.slot for write in report.writes if write.kind == "scratch"}
        if report.keeps_what_it_read and len(self._held) < _MOST_HELD_FILES:
            self._held |= report.files
        if isinstance(self._own, InTrainer):
            paths = {write.slot[0] for write in report.writes if write.kind != "handle"}
            paths |= {call.path for call in report.memo_calls}
            self._baseline.accept({self._reach.parts[path] for path in paths})

    def replay_output(self, guess: Loaded) -> None:
        """The script's own handlers run here, so their errors are the script's."""
        for event in guess.report.events:
            event.replay(self._files)


def failure_of(guess: Loaded) -> Finding:
    """Return why it has no batch."""
    if guess.finding and guess.finding.detail("exit_code") == importing.EXIT_CODE:
        return Finding("import_has_effect")
    if guess.finding:
        return guess.finding
    return Finding("fails_elsewhere", error=last_line_of(guess.error))
