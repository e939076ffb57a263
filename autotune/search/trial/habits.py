"""What loading and the training loop are seen to do to the dataset."""

import time
from collections.abc import Callable
from typing import Any

from autotune.dataset.changes import loading_snapshot
from autotune.dataset.fetching import Fetching
from autotune.findings.finding import Finding
from autotune.findings.kind import Scope
from autotune.handover.batches import tensors_in
from autotune.tuning.settings import Settings

# Writes add up between looks, so fast loops need few.
_LOOKING_SHARE = 0.005
# The first may open handles. What the second writes, every batch will.
_WATCHED_BATCHES = 2


class Habits:
    """Finds the writes to a dataset that stock workers would miss or lose, while no engine is there to see them."""

    def __init__(self, fetching: Fetching, own: Settings) -> None:
        self._fetching, self._own = fetching, own
        self._watched = _WATCHED_BATCHES if own.processes else 0  # the user's own workers watch themselves
        self._snapshot = loading_snapshot(fetching)
        self._written_by_loading: set[str] = set()
        self._look_at = 0.0
        self._is_loop_alone = False
        self._found: dict[str, Finding] = {}

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(self._found.values())

    def take(self, take: Callable[[], Any], settings: Settings, *, is_first: bool) -> Any:
        """`is_first` since an epoch or a feed began, when loading may open handles or start a stream."""
        is_watched = self._watched < _WATCHED_BATCHES
        if not is_first and (is_watched or time.perf_counter() > self._look_at):
            self.look_within_epoch()
        self._is_loop_alone = bool(settings.processes or not self._own.batches_ahead)
        try:
            batch = take()
        except StopIteration:
            self._writes()
            raise
        if is_watched:
            self._note_loading(batch, self._writes())
        elif is_first:
            self._writes()
        return batch

    def _note_loading(self, batch: Any, paths: set[str]) -> None:
        self._watched += 1
        if device := next((one.device for one in tensors_in(batch) if not one.is_cpu), None):
            self._found["device"] = Finding("batches_on_device", "ahead", device=device.type)
        elif paths and self._watched == _WATCHED_BATCHES:
            # A map-style dataset's pipeline repeats such writes in the trainer.
            scope: Scope = "ahead" if self._fetching.is_stream else "stock_workers"
            self._found["loading"] = Finding("loading_writes", scope, path=min(paths))
            self._written_by_loading = paths

    def look_within_epoch(self) -> None:
        if not (path := self._written_by_the_loop()):
            return
        if self._own.batches_ahead:  # the user's workers get it with the next epoch
            self._changes_between_epochs(path)
        else:
            self._found.setdefault("within", Finding("dataset_changed", "ahead", path=path))

    def look_between_epochs(self) -> None:
        if path := self._written_by_the_loop():
            self._changes_between_epochs(path)

    def _changes_between_epochs(self, path: str) -> None:
        if not self._own.persistent_workers:
            self._found.setdefault("between", Finding("frozen_epoch", change=f"what your loop writes to {path}"))

    def _written_by_the_loop(self) -> str | None:
        began = time.perf_counter()
        paths = self._writes() - self._written_by_loading
        self._look_at = began + (time.perf_counter() - began) / _LOOKING_SHARE
        if paths and self._is_loop_alone:
            return min(paths)
        return None

    def _writes(self) -> set[str]:
        return {write.path for write in self._snapshot.writes() if not write.is_shared}
