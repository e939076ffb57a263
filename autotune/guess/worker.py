"""Inside a worker that guesses."""

import contextlib
import dataclasses
import functools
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
from autotune.guess.branches import Branches, branches_run
from autotune.guess.draws import NativeGenerators, WorkerDraws, load_seeded
from autotune.guess.evidence import Place, Slot
from autotune.guess.own_worker import Keepable
from autotune.guess.pickling import pickled
from autotune.guess.report import Order, Report
from autotune.guess.sandbox import calls, isolation, weights
from autotune.guess.sandbox.judge import Rules
from autotune.guess.sandbox.monitor import Address
from autotune.guess.sandbox.output import Recorder, writable_files
from autotune.guess.state import parts
from autotune.guess.state.baseline import MOST_COPIED_BYTES, Baseline, surroundings
from autotune.guess.state.reach import Reach
from autotune.guess.state.recording import PackedCode, Recording
from autotune.guess.state.tripwires import Tripwires
from autotune.guess.state_watch import StateWatch, without_keys
from autotune.loading import imported
from autotune.loading.counters import Loaded, load
from autotune.loading.indices import END, Forecast
from autotune.loading.thread_pool import ThreadPool
from autotune.stamps import stamp_of

# That a rehearsal follows, in some 0.2 s. Each branch beyond them gets a rehearsal of its own.
_MOST_STEPS = 300_000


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
    is_rehearsal: bool
    rehearsed_places: set[Place]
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
            return pickled(sent)
        with first_uses_undone(reach, self.first_uses):
            sent.first_uses, sent.shipment = {}, shipping.Shipment.of(reach)
            return pickled(sent, tied=(part.holder for part in reach.of_type(parts.Numbers)))

    @property
    def needs_fresh_imports(self) -> bool:
        """A stand-in objects instead, since importing anew in each epoch would cost more than it gains."""
        return False

    def left_no_trace(self) -> bool:
        """Its next assignment brings all the state that this one could have changed."""
        return not self._state.has_changed_a_default and (self.stands_in_for_trainer or super().left_no_trace())

    def begin(self, own_socket: int) -> None:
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
        self._generators = global_generators() + reach.generators
        self._draws = WorkerDraws(self._generators)
        self._state = StateWatch(
            reach, self._generators, stands_in_for_trainer=self.stands_in_for_trainer, may_undo=self.is_rehearsal
        )
        self._state.watch_attributes(self.assigned - self.local)
        self._tripwires.lay(reach, in_packages_datasets=self.stands_in_for_trainer)
        self._state.start(self._baseline_for(reach, forbidden | self._state.unwatched), self.local, self._shared)
        # A process that is not forked may also lack what the script has set in a library's native code.
        self._has_hidden_state = reach.has_native_state or not self.is_forked
        self._has_hidden_state |= any(isinstance(place, str) for place in self.rehearsed_places)
        needs_traps = self._has_hidden_state and not self.is_rehearsal
        self._branches = Branches(reach.own_functions if needs_traps else (), self.rehearsed_places)
        weights.forbid(forbidden)

    def _baseline_for(self, reach: Reach, unwatched: set[parts.Part]) -> Baseline:
        if self.baseline and self.baseline.reach is reach:
            # We and the libraries' fork handlers have been at work. What the loop changed, the trainer sees for itself.
            self.baseline.ignore(unwatched)
            self.baseline.accept({change.part for change in self.baseline.changes()})
            return self.baseline
        if self.shipment:
            for memo in reach.of_type(parts.Memo):
                memo.holder.cache_clear()
        baseline = Baseline(reach, MOST_COPIED_BYTES, is_in_a_worker=True, ignored=unwatched)
        if baseline.unwatched:
            self._objection = Finding("too_large_to_watch", path=baseline.unwatched)
        return baseline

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
        if order.is_repeat:
            for one in self._generators:
                one.draw()
        if order.undoes_writes and not (self._has_hidden_state and self._state.undo_writes()):
            return Loaded(number)
        recording = Recording()
        if self.is_rehearsal and not (order.is_repeat or order.undoes_writes):
            fetch = partial(self._recorded, recording, order, fetch)
        plain = partial(load, partial(self._branches.fetch, fetch), number, ticket, is_sampled)
        watched = partial(self._state.during, plain, ticket, number)
        self._tripwires.take()  # the sampler's
        before = surroundings(), len(sys.modules)
        loaded = self._load(watched, report, keeps_states=not order.has_ticket)
        unread, report.imported = self._tripwires.take()
        if order.is_recorded:
            unread.add(recording)
        loaded.report, report.codes = report, unread.packed()
        report.places |= branches_run(recording) | self._branches.entered
        loaded.finding = self._note_effects(loaded, report, ticket)
        if self._has_hidden_state:  # what it has written may have come from a reader
            paths = (write.path for write in report.writes if write.kind != "handle")
            report.places |= {f"writing to {without_keys(path)}" for path in paths}
        if finding := self._changed_surroundings(*before) or self._why_trapped():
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

    def _recorded(self, recording: Recording, order: Order, fetch: Fetch, ticket: Ticket) -> Any:
        load = partial(fetch, ticket)
        if order.is_recorded:
            return recording.of(load, _MOST_STEPS)
        modules = {str(one.__globals__.get("__name__")) for one in self._state.baseline.reach.own_functions}
        if self._has_hidden_state:
            return recording.of(load, _MOST_STEPS, modules)
        return recording.of(load, _MOST_STEPS // 10, modules)  # in case this batch opens a handle

    def _why_trapped(self) -> Finding | None:
        if self._branches.entered:
            return Finding("runs_unwatched_code", name="a rare branch")
        return None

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
        return self._state.end_batch(loaded.batch, report, ticket)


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
