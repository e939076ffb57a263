"""Inside a worker that guesses stages' results. Its own copy of the stream runs ahead, to foresee the calls."""

import copy
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from autotune import patches, seccomp
from autotune.dataset.fetching import Fetch, Ticket
from autotune.dataset.generators import Generator, global_generators
from autotune.dataset.handles import Offsets, restore_offsets
from autotune.findings.finding import Finding
from autotune.guess.report import Order, Report
from autotune.guess.sandbox import calls
from autotune.guess.state.aliases import mutable_parts
from autotune.guess.state.baseline import process_surroundings
from autotune.guess.stream.calls import Call, Snapshot, checksum
from autotune.guess.stream.diversion import diverted
from autotune.guess.stream.fusing import fused
from autotune.guess.stream.modes import Modes
from autotune.guess.stream.stage import StageGroup
from autotune.guess.worker import Guesser
from autotune.loading.counters import Loaded
from autotune.loading.seeding import load_noting_draws

# The thread that sends results must not wait long for a stage that is pure Python.
_SWITCH_SECONDS = 0.0005


class RunLength(NamedTuple):
    """A run of calls goes to one worker, and comes back in one message. It ends before it would pass either count."""

    of_first_stage: int
    of_all: int


@dataclass(frozen=True)
class Source:
    """The stream as a fork finds it, between two batches or, for a rehearsal, within a call."""

    group: StageGroup
    fetcher: Any  # torch's
    batch_size: int
    run_length: RunLength
    due: Call | None
    stand_ins: dict[int, Snapshot]  # an earlier result of each stage
    drawn_from: frozenset[str]  # by the stages
    states: list[Any]  # of the global generators, since a fork seeds Python's anew
    offsets: Offsets  # which the trainer goes on moving


def state_of(generator: Generator) -> int:
    return checksum(generator.get(), set())


@dataclass(kw_only=True)
class StageGuesser(Guesser):
    """It makes the plain run's own draws, and reports the states that it made them from."""

    source: Source

    def begin(self, own_socket: int) -> None:
        super().begin(own_socket)
        sys.setswitchinterval(_SWITCH_SECONDS)
        restore_offsets(self.source.offsets)
        for one, state in zip(global_generators(), self.source.states, strict=False):
            one.put(state)
        self._drawing = [one for one in self._generators if one.name in self.source.drawn_from]
        self._first_drawing = [one.get() for one in self._drawing]
        self._surroundings_then = process_surroundings()
        self._ahead: _Ahead | None = None
        self._stages_thread: int | None = None
        calls.listen_in_all_threads(self._on_event)
        patches.precede(ThreadPoolExecutor, "submit", _revive)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A request for a stream's next item may take it from the server."""
        if event in ("http.client.send", "socket.connect") and threading.get_ident() != self._stages_thread:
            self._guard.refuse("reads from the network")
        self._guard.on_event(event, arguments)

    def load(self, fetch: Fetch, number: int, ticket: Ticket, order: Order, is_sampled: bool) -> Loaded:
        """Guess a run of calls. The batch has their outcomes, and the report has the rest of each guess."""
        length = 1 if self.is_rehearsal else self.source.run_length.of_all
        run = Loaded(number, [], report=[])
        for at in range(number * length, (number + 1) * length):
            if (guess := self._guess(number, at, order)) is None:
                break
            run.batch.append(Snapshot.of(guess.batch))
            run.report.append(replace(guess, batch=None))
            if self._objection:
                break
        return run

    def _guess(self, run: int, number: int, order: Order) -> Loaded | None:
        """None once the run has ended."""
        if self._objection:
            return Loaded(number, finding=self._objection)
        call = self._copy_of_due() if order.has_ticket else self._foresee(run)
        if call is None:
            return None
        if not isinstance(call, Finding) and (weight := self._weight_under_autocast(call)):
            call = Finding("weight_under_autocast", path=weight)
        if isinstance(call, Finding):
            self._objection = call
            return Loaded(number, finding=call)
        own_order = Order(is_repeat=order.is_repeat, undoes_writes=order.undoes_writes)
        loaded = super().load(partial(self._run, call), number, call.ticket, own_order, False)
        if loaded.report and not loaded.finding and (finding := self._why_not_repeatable(call, loaded)):
            loaded.batch, loaded.finding, self._objection = None, finding, finding
        return loaded

    def _weight_under_autocast(self, call: Call) -> str | None:
        with call.modes.applied():
            return self._state.baseline.weight_under_autocast()

    def _copy_of_due(self) -> Call:
        due, group = self.source.due, self.source.group
        assert due is not None
        kept = {id(one): one for one in group.stages[due.stage].context.values()}
        call = group.call_with(due.stage, *copy.deepcopy((due.arguments, due.options), kept))
        assert call is not None
        call.is_read_as_a_dict, call.modes, call.ticket = due.is_read_as_a_dict, due.modes, due.ticket
        return call

    def _foresee(self, run: int) -> Call | Finding | None:
        """The real stream has its own effects, so those of this copy are dropped."""
        self._ahead = self._ahead or _Ahead(self.source)
        call = self._ahead.next_call(run)
        self._recorder.take()
        self._trap.was_written_to()
        self._natives.drawn_from()
        refused = self._guard.end_batch().refused
        if isinstance(call, StopIteration) and not refused:
            return Finding("stream_unforeseen")
        if isinstance(call, BaseException):
            return Finding("stream_fails_ahead", what=refused or f"cannot share its source ({type(call).__name__})")
        if changes := self._state.baseline.changes():
            return Finding("dataset_changed", path=changes[0].path)
        if process_surroundings() != self._surroundings_then:
            return Finding("stream_unforeseen")
        return call

    def _run(self, call: Call, _ticket: Ticket) -> Any:
        self._stages_thread = threading.get_ident()
        call.remember()
        try:
            with call.modes.applied():
                result = self.source.group.run(call)
                has_kept_modes = Modes.present() == call.modes
        except Exception as error:
            self._answer(partial(_raise, error))
            raise
        self._answer(lambda: result)
        if not has_kept_modes:
            return None
        return call.outcome(result)

    def _answer(self, answer: Callable[[], Any]) -> None:
        if self._ahead:
            self._ahead.answer = answer

    def _load(self, plain: Callable[[], Loaded], report: Report, *, keeps_states: bool) -> Loaded:
        if self.is_rehearsal:
            for one, state in zip(self._drawing, self._first_drawing, strict=True):
                one.put(state)
        report.seeds = {one.name: state_of(one) for one in self._drawing}
        loaded = load_noting_draws(plain, self._generators)
        if loaded.batch:
            loaded.batch.states = {one.name: one.get() for one in self._drawing}
        return loaded

    def _why_not_repeatable(self, call: Call, loaded: Loaded) -> Finding | None:
        self._state.owned.add("given", mutable_parts(call.others))
        if loaded.batch is None or (call.others and self._state.owned.shared_with(loaded.batch)):
            return Finding("stage_result_cannot_travel", stage=self.source.group.stages[call.stage].name)
        return None


class _Ahead:
    """The copy of the stream, in a thread that runs only while the worker waits for it.

    Another worker's call gets an earlier result. If later calls depend on that, they are foreseen wrongly.
    """

    def __init__(self, source: Source) -> None:
        self.answer: Callable[[], Any] = lambda: None  # to the call that was last returned
        self._source = source
        self._run = self._wanted = 0
        self._first_stages_calls = self._all_calls = 0  # of that run
        self._orders: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._calls: queue.SimpleQueue[Call | BaseException | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, args=(Modes.present(),), name="autotune-stream", daemon=True).start()

    def next_call(self, run: int) -> Call | BaseException | None:
        """Return that run's, None after its last, or what ended the stream. Runs must not fall."""
        self._orders.put(run)
        return self._calls.get()

    def _read(self, modes: Modes) -> None:
        fetcher, places = self._source.fetcher, [None] * self._source.batch_size
        if fetcher.collate_fn is default_collate:  # no stage lies within it, and it draws nothing
            fetcher.collate_fn = lambda _samples: None
        self._wanted = self._orders.get()
        try:
            seccomp.take_no_locks()  # it would hold them while it waits, and keep the real stream out
            with modes.applied(), fused(), diverted(self._source.group, self._on_call):
                while True:
                    fetcher.fetch(places)
        except BaseException as error:
            self._calls.put(error)

    def _on_call(self, call: Call) -> Any:
        self._count(call)
        while self._run > self._wanted:
            self._calls.put(None)
            self._wanted = self._orders.get()
        if self._run < self._wanted:
            return self._source.stand_ins[call.stage].copy()
        self._calls.put(call)
        self._wanted = self._orders.get()
        return self.answer()

    def _count(self, call: Call) -> None:
        """A run begins with the first stage, so that the later ones get its real results."""
        length, is_first = self._source.run_length, call.stage == 0
        if self._all_calls == length.of_all or (is_first and self._first_stages_calls == length.of_first_stage):
            self._run += 1
            self._first_stages_calls = self._all_calls = 0
        self._first_stages_calls += is_first
        self._all_calls += 1


def _revive(pool: Any, *_: Any, **__: Any) -> None:
    """A pool's threads have stayed behind in the trainer, and it would wait for them."""
    if not all(thread.is_alive() for thread in pool._threads):
        pool._threads, pool._work_queue, pool._idle_semaphore = set(), queue.SimpleQueue(), threading.Semaphore(0)


def _raise(error: Exception) -> None:
    raise error
