"""Inside a worker that guesses."""

import contextlib
import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from autotune.dataset.contents import MISSING
from autotune.dataset.digest import digest
from autotune.dataset.fetching import Fetch, Ticket
from autotune.dataset.generators import global_generators, states_kept
from autotune.findings.finding import Finding
from autotune.guess import shipping
from autotune.guess.draws import NativeGenerators, WorkerDraws, load_seeded
from autotune.guess.evidence import Slot
from autotune.guess.memo_calls import Sender
from autotune.guess.own_worker import Keepable
from autotune.guess.positions import positions_in
from autotune.guess.report import Order, Report
from autotune.guess.sandbox import calls, isolation, weights
from autotune.guess.sandbox.judge import Rules
from autotune.guess.sandbox.monitor import Address
from autotune.guess.sandbox.output import Recorder, writable_files
from autotune.guess.state import parts
from autotune.guess.state.aliases import Owned, holds_a_generator, holds_a_handle, mutable_parts
from autotune.guess.state.baseline import MOST_COPIED_BYTES, Baseline, surroundings
from autotune.guess.state.memos import Memos
from autotune.guess.state.opaque import Native
from autotune.guess.state.parts import Change
from autotune.guess.state.reach import Reach
from autotune.guess.state.recording import PackedCode, Recording
from autotune.guess.state.records import Record, Records
from autotune.guess.state.tripwires import Tripwires
from autotune.guess.writes import AttributeWatch, Sorter, Write
from autotune.loading import imported
from autotune.loading.counters import Loaded, load
from autotune.loading.indices import END, Forecast
from autotune.loading.thread_pool import ThreadPool
from autotune.stamps import stamp_of


@dataclass(kw_only=True)
class Guesser(Keepable):
    """A worker that we added. It leaves no trace, and reports what its batches assumed and would have done."""

    rules: Rules
    monitor: Address | None
    forecast: Forecast | None
    local: set[Slot]
    assigned: set[Slot]
    needs_a_new_thread: bool
    may_use_weights: bool
    is_exact: bool
    own_started_ns: int = 0  # when the workers that it stands in for did
    # A fork has the trainer's baseline and descriptors. Any other worker is sent the state that it must have.
    baseline: Baseline | None = None
    first_uses: dict[Slot, Any] = field(default_factory=dict)
    inherited: isolation.Descriptors = field(default_factory=dict)
    recording: Recording | None
    codes: list[PackedCode] = field(default_factory=list)  # of that, as they are sent
    shipment: shipping.Shipment | None = None

    def pickled(self, copies: dict[int, Any]) -> bytes:
        assert self.baseline is not None
        reach = self.baseline.reach
        sent = dataclasses.replace(self, baseline=None, recording=None, codes=shipping.codes_to_send(reach.recording))
        if not self.stands_in_for_trainer:  # the user's own workers go by their imports
            return shipping.pickled(sent, copies)
        with first_uses_undone(reach, self.first_uses):
            sent.first_uses, sent.shipment = {}, shipping.Shipment.of(reach)
            return shipping.pickled(sent, copies)

    @property
    def needs_fresh_imports(self) -> bool:
        """A stand-in objects instead, since importing anew in each epoch would cost more than it gains."""
        return False

    def left_no_trace(self) -> bool:
        """Its next assignment brings all the state that this one could have changed."""
        return not self._is_spoilt and (self.stands_in_for_trainer or super().left_no_trace())

    def begin(self, own_socket: int) -> None:
        self._is_spoilt = False
        calls.listen_in_all_threads(None)
        self._recorder, self._tripwires = _recorder(), _tripwires()
        self._tripwires.clear()
        if self.shipment:
            self.shipment.install()
        recording = self.recording or shipping.recording_of(self.codes)
        if self.baseline:
            reach = self.baseline.reach
        else:
            reach = Reach(self.fetching.roots, recording)
        captured = self._recorder.follow(writable_files(reach.handles.values()))
        self._trap = isolation.Trap({one: inode for one, inode in self.inherited.items() if one not in captured})
        self._shared = isolation.unshare_memory()
        self._recorder.take()  # what the trainer had yet to write
        self._recorder.take_log_levels()
        self._guard = _guard(self.monitor)
        self._guard.start(self.rules)
        calls.listen_in_all_threads(self._guard.on_event)
        isolation.forbid_devices(self._guard.refuse)
        if self.stands_in_for_trainer:
            self._objection = None
        else:
            self._objection = self._stand_in_for_own_worker() or self._why_imports_differ()
        self._natives = NativeGenerators(is_alone=True, may_seed=not self.is_exact)
        if not self.stands_in_for_trainer:  # `worker_init_fn` may have changed what loading reaches
            reach = Reach(self.fetching.roots, recording)
        self._watch_state(reach)
        self._thread: ThreadPool | None = None
        if self.needs_a_new_thread:
            self._thread = ThreadPool(1, "worker", torch_threads=1)

    def _stand_in_for_own_worker(self) -> Finding | None:
        before = []
        if self.baseline:
            before = [part for part in self.baseline.shared if self._is_shared(part)]
        for part in before:
            part.mark()
        with contextlib.suppress(PermissionError):
            self.become_torchs_worker()
        events, problem = self._recorder.take()
        what = self._guard.end_batch().refused or problem
        if events or self._trap.was_written_to():
            what = what or "prints, logs or writes"
        if any(part.changes() for part in before):
            what = what or "writes to shared memory"
        if what:
            return Finding("init_has_effect", what=what)
        return None

    def _why_imports_differ(self) -> Finding | None:
        """The user's own workers go by what the script read when they started."""
        for path, stamp in imported.files.items():
            if stamp != stamp_of(path) or (stamp and stamp[4] > self.own_started_ns):
                return Finding("import_reads_changing_file", path=path)
        return None

    def _is_shared(self, part: parts.Part) -> bool:
        return isinstance(part, parts.Numbers) and any(part.span.start in span for span in self._shared)

    def _watch_state(self, reach: Reach) -> None:
        self._kept = contextlib.ExitStack()  # for good: the trainer's handles must not be closed here
        self._kept.enter_context(first_uses_undone(reach, self.first_uses))
        forbidden = set() if self.may_use_weights else weights.weights_in(reach)
        unwatched = {*forbidden, *reach.of_type(parts.Memo), *reach.librarys_own()}
        for native in reach.of_type(Native):
            if self.stands_in_for_trainer and native.is_a_value:
                native.watch_properties_alone()
            else:
                unwatched.add(native)
        self._watches: dict[Slot, tuple[parts.Namespace, AttributeWatch]] = {}
        for path, key in self.assigned - self.local:
            part = reach.parts.get(path)
            is_watched = part not in unwatched
            if (
                is_watched
                and isinstance(part, parts.Namespace)
                and (watch := AttributeWatch.on(type(part.holder), key))
            ):
                self._watches[path, key] = part, watch
        self._tripwires.lay(reach, in_packages_datasets=self.stands_in_for_trainer)
        if self.baseline and self.baseline.reach is reach:
            self._baseline = self.baseline
            # We and the libraries' fork handlers have been at work. What the loop changed, the trainer sees for itself.
            self._baseline.ignore(unwatched)
            self._baseline.accept({change.part for change in self._baseline.changes()})
        else:
            if self.shipment:
                for memo in reach.of_type(parts.Memo):
                    memo.holder.cache_clear()
            self._baseline = Baseline(reach, MOST_COPIED_BYTES, is_in_a_worker=True, ignored=unwatched)
            if self._baseline.unwatched:
                self._objection = Finding("too_large_to_watch", path=self._baseline.unwatched)
        self._replaced: set[Slot] = set()
        self._opened: dict[str, list[Any]] = {}  # by the last batch
        self._records, self._owned = Records(reach), Owned(reach)
        self._sorter = Sorter(reach, self.local, set(self._watches), self._shared)
        self._generators = global_generators() + reach.generators
        self._draws = WorkerDraws(self._generators)
        self._memos = Memos(reach.of_type(parts.Memo), self._generators, self._records)
        self._sender = Sender(reach)
        weights.forbid(forbidden)

    def load(self, fetch: Fetch, number: int, ticket: Ticket, order: Order, is_sampled: bool) -> Loaded:
        self.follow_order(order)
        if not order.has_ticket:
            assert self.forecast is not None
            try:
                ticket = self.forecast.ticket(number)
            except PermissionError:
                if not (what := self._guard.end_batch().refused):
                    raise
                return Loaded(number, finding=Finding("sampler_has_effect", what=what))
            self._recorder.take()  # the real sampler prints for itself
        if ticket is END or self._objection:
            return Loaded(number, finding=self._objection, report=Report(digest(ticket) if self._objection else None))
        report = Report(digest(ticket), self._draws.seeds(order.turn) if order.turn else order.seeds)
        # With entropy a repeated batch may differ, so only its files can show that it reads on.
        reach, handles = self._baseline.reach, {}
        if order.is_repeat and reach.has_entropy:
            handles = reach.handles | self._opened
        positions, self._opened = positions_in(handles), {}
        if order.is_repeat:
            for one in self._generators:
                one.draw()
        recording = Recording()
        if order.is_recorded:
            fetch = partial(_recorded, recording, fetch)
        plain = partial(self._memos.during, partial(load, fetch, number, ticket, is_sampled))
        self._tripwires.take()  # the sampler's
        before = surroundings(), len(sys.modules)
        loaded = self._load(
            partial(self._records.during, plain, ticket, number), report, keeps_states=not order.has_ticket
        )
        report.records, report.objects_in_records = self._records.taken, self._records.object_count
        tripped, report.imported = self._tripwires.take()
        recording.add(tripped)
        loaded.report, report.codes = report, recording.packed()
        loaded.finding = self._note_effects(loaded, report, ticket)
        report.opened = {re.sub(r"\[.*?]", "", path) for path in self._opened}  # joined datasets count as one
        if moved := positions_in(handles) - positions:
            loaded.finding = Finding("holds_a_position", path=min(path for path, _, _ in moved))
            report.has_only_failed = False
        if finding := self._changed_surroundings(*before):
            loaded.finding, report.has_only_failed = finding, False
        if not report.has_only_failed:
            self._objection = loaded.finding
        if loaded.finding:
            loaded.batch = loaded.error = None
        return loaded

    def _load(self, plain: Callable[[], Loaded], report: Report, *, keeps_states: bool) -> Loaded:
        if thread := self._thread:
            plain = partial(lambda call: thread.submit(call).result(), plain)
        # The copy of the sampler may draw from the same generators.
        with states_kept([one for one in self._generators if keeps_states and one.name in report.seeds]):
            return load_seeded(plain, self._generators, report.seeds)

    def _changed_surroundings(self, before: dict[str, Any], modules: int) -> Finding | None:
        """What an import sets up, a spawned worker's trainer has had all along."""
        if not self.stands_in_for_trainer or len(sys.modules) != modules or (now := surroundings()) == before:
            return None
        return Finding("loading_has_effect", what=f"changes {next(key for key in now if now[key] != before[key])}")

    def _note_effects(self, loaded: Loaded, report: Report, ticket: Ticket) -> Finding | None:
        report.events, problem = self._recorder.take()
        report.log_levels = self._recorder.take_log_levels()
        account = self._guard.end_batch()
        report.files = account.read
        if what := account.refused or problem or (self._trap.was_written_to() and "writes to a pipe, socket or file"):
            return Finding("loading_has_effect", what=what)
        if weights.Forbidden.was_used:
            return Finding("uses_weights")
        finding = self._note_state(loaded, report, ticket)
        if loaded.error is None:
            return finding
        report.has_only_failed = finding is None
        return Finding("fails_elsewhere", error=f"{type(loaded.error).__name__}: {loaded.error}"[:200])

    def _note_state(self, loaded: Loaded, report: Report, ticket: Ticket) -> Finding | None:
        if native := self._natives.drawn_from():
            return Finding("draws_natively", generator=native)
        if self._records.too_many:
            return Finding("reads_too_many_entries", path=self._records.too_many)
        if edited := self._records.edited(report.records):
            return Finding("loading_writes", path=edited)
        return self._note_writes(loaded, report, ticket)

    def _note_writes(self, loaded: Loaded, report: Report, ticket: Ticket) -> Finding | None:
        changes = self._baseline.changes()
        changes += self._unseen_assignments(report, {one.slot for one in changes})
        if stale := report.read_first & self._replaced:  # it may have been edited in place
            return Finding("loading_writes", path=".".join(min(stale)))
        report.writes = [self._sorter.write_for(one, ticket) for one in changes]
        self._owned.start_batch()
        fresh = {(call.memo.path, at) for at, call in enumerate(self._memos.calls) if call.is_new}
        self._own_records(lambda record: record[:2] not in fresh)
        finding = self._note_memo_calls(report)
        self._own_records(lambda record: record[:2] in fresh)
        for change, write in zip(changes, report.writes, strict=True):
            self._note_new_value(change, write)
        report.keeps_what_it_read = bool(fresh) or any(one.kind == "handle" for one in report.writes)
        self._is_spoilt |= any(one.part.path.startswith("a default of") for one in changes)
        self._baseline.accept({one.part for one in changes})
        if self.stands_in_for_trainer and (shared := self._owned.shared_with(loaded.batch)):
            return Finding("batch_is_the_datasets", path=shared)
        return finding

    def _own_records(self, is_wanted: Callable[[Record], bool]) -> None:
        for record, objects in self._records.objects():
            if is_wanted(record):
                self._owned.add(record[0], objects.values())

    def _note_new_value(self, change: Change, write: Write) -> None:
        if write.kind == "handle":
            self._opened.setdefault(write.path, []).append(change.new)
        if write.kind in ("handle", "real"):
            return
        if self._owned.shared_with(change.new):  # the trainer would get a copy, which later edits do not reach
            write.kind = "tied"
        elif write.kind == "scratch" and any(True for _ in mutable_parts(change.new)):
            self._replaced.add(change.slot)
        elif isinstance(change.part, parts.Container) and write.kind in ("memo", "in turn"):
            self._owned.add(change.path, mutable_parts(change.new))
            self._records.include(change.part)

    def _note_memo_calls(self, report: Report) -> Finding | None:
        calls = self._memos.calls
        if drawn := next((call for call in calls if call.drew), None):
            return Finding("keeps_a_draw", path=drawn.memo.path)
        for call in (call for call in calls if call.is_new):
            held = [one for one in mutable_parts(call.result) if type(one) not in (dict, list)]
            if holds_a_generator(held):
                return Finding("loading_writes", path=call.memo.path)
            if holds_a_handle(held):
                self._opened.setdefault(call.memo.path, []).append(call.result)
        if not self.stands_in_for_trainer:
            return None
        if tied := next((call for call in calls if call.is_new and self._owned.shared_with(call.result)), None):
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


def _recorded(recording: Recording, fetch: Fetch, ticket: Ticket) -> Any:
    return recording.of(partial(fetch, ticket))


@contextlib.contextmanager
def first_uses_undone(reach: Reach, first_uses: dict[Slot, Any]) -> Iterator[None]:
    """Meanwhile, the dataset is as it was before it opened its handles."""
    with contextlib.ExitStack() as afterwards:
        for (path, key), old in first_uses.items():
            if (part := reach.parts.get(path)) and (present := part.get(key)) is not MISSING:
                afterwards.callback(part.put, key, present)
                part.put(key, old)
        yield


# A warm worker has several assignments, and these cannot be taken back.
_recorder = functools.cache(Recorder)
_tripwires = functools.cache(Tripwires)
_guards: list[calls.CallGuard] = []


def _guard(monitor: Address | None) -> calls.CallGuard:
    if not _guards:
        _guards.append(calls.CallGuard(monitor))
        _guards[0].follow_aiohttp()
    return _guards[0]
