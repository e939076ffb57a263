"""Guessing in a thread of the trainer. It shares all memory, so it may take only steps seen to be harmless."""

import gc
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from autotune.dataset.digest import digest
from autotune.dataset.fetching import Fetch, Ticket
from autotune.findings.finding import Finding
from autotune.guess.draws import NativeGenerators
from autotune.guess.report import Report
from autotune.guess.sandbox import calls
from autotune.guess.sandbox.judge import Rules
from autotune.guess.sandbox.monitor import Address
from autotune.guess.state import parts
from autotune.guess.state.aliases import Owned
from autotune.guess.state.baseline import Baseline
from autotune.guess.state.code import catches_everything
from autotune.guess.state.memos import has_editable_results
from autotune.guess.state.reach import Reach
from autotune.guess.state.recording import NewCode, Recording, within
from autotune.loading.counters import Loaded, load


class _OwnTools(threading.local):
    """What each thread sets up once."""

    guard: calls.CallGuard | None = None
    natives: NativeGenerators


_tools = _OwnTools()


def is_fit_for_a_thread(reach: Reach, harmless: Recording) -> bool:
    """The loop or another loader may use a handle at the same time, and each thread has its own thread-locals.

    Only a worker can see which entries a batch takes from a very large container or a `functools` cache.
    A library's steps are not traced, and in training mode a layer may draw or keep statistics.
    """
    librarys = (code for identity, (code, _) in harmless.codes.items() if identity not in reach.codes)
    if any("training" in code.co_names for code in librarys):
        return False
    has_locals = any(isinstance(part.holder, threading.local) and part.keys for part in reach.of_type(parts.Namespace))
    is_unstoppable = any(
        catches_everything(code) for identity, code in reach.codes.items() if identity in harmless.codes
    )
    has_unwatched_state = reach.handles or reach.has_native_state or reach.on_device or reach.very_large
    has_cached_results = any(map(has_editable_results, reach.of_type(parts.Memo)))
    return bool(harmless.codes) and not (has_unwatched_state or has_cached_results or has_locals or is_unstoppable)


@dataclass
class ThreadGuesser:
    """Any number of threads may call `load`."""

    fetch: Fetch
    baseline: Baseline
    harmless: Recording
    rules: Rules
    monitor: Address | None

    def __post_init__(self) -> None:
        self._owned = Owned(self.baseline.reach)

    def load(self, number: int, ticket: Ticket, is_sampled: bool, wants_pinning: bool) -> Loaded:
        report = Report(digest(ticket))
        # The loop may change something, and change it back before this batch is due.
        if changes := self.baseline.changes():
            return Loaded(number, finding=Finding("dataset_changed", path=changes[0].path), report=report)
        loaded = self._load_guarded(partial(load, self._fetch_within, number, ticket, is_sampled), number, report)
        loaded.report = report
        if changes := self.baseline.changes():
            loaded.finding = Finding("dataset_changed", path=changes[0].path)
        if wants_pinning:
            report.may_be_pinned = not self._owned.shared_with(loaded.batch)
        return loaded

    def _fetch_within(self, ticket: Ticket) -> object:
        return within(self.harmless, lambda: self.fetch(ticket))

    def _load_guarded(self, plain: Callable[[], Loaded], number: int, report: Report) -> Loaded:
        if _tools.guard is None:
            _tools.guard, _tools.natives = calls.CallGuard(self.monitor), NativeGenerators(is_alone=False)
        guard, was_collecting = _tools.guard, gc.isenabled()
        guard.start(self.rules)
        gc.disable()  # or the loop's finalizers might run here, and be refused
        try:
            with calls.listening(guard.on_event):
                loaded = plain()
        except NewCode:
            loaded = Loaded(number, finding=Finding("runs_new_code"))
        finally:
            account = guard.end_batch(rests=True)
            if was_collecting:
                gc.enable()
        report.files = account.read
        if account.refused:
            loaded.finding = Finding("loading_has_effect", what=account.refused)
        elif native := _tools.natives.drawn_from():
            loaded.finding = Finding("draws_natively", generator=native)
        elif loaded.error is not None:
            loaded = Loaded(number, finding=Finding("fails_elsewhere", error=type(loaded.error).__name__))
        return loaded
