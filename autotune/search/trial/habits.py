"""What loading and the training loop are seen to do to the dataset, by the live tuner's own checks."""

import time
from collections.abc import Callable
from typing import Any

from autotune.dataset.changes import loading_snapshot
from autotune.dataset.fetching import Fetching
from autotune.job.live.vetting import Vetting
from autotune.model.findings import Finding
from autotune.model.settings import Settings

# Writes add up between looks, so fast loops need few.
_LOOKING_SHARE = 0.005
# The rehearsals judge handles and randomness more finely than a live run can.
_LIMITS = ("loading_writes", "batches_on_device", "holds_a_position")


class Habits:
    def __init__(self, fetching: Fetching, own: Settings) -> None:
        self._fetching, self._own = fetching, own
        self._vetting = Vetting(own)
        self._snapshot = loading_snapshot(fetching)
        self._look_at = 0.0
        self._is_loop_alone = False
        self._found: dict[str, Finding] = {}

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(self._found.values())

    @property
    def limits(self) -> tuple[Finding, ...]:
        kinds = _LIMITS[:2] if self._fetching.is_stream else _LIMITS  # any stream may hold its iterator
        return tuple({one.scoped("ahead") for one in self._vetting.limits.values() if one and one.kind in kinds})

    def take(self, take: Callable[[], Any], settings: Settings, *, is_first: bool) -> Any:
        """`is_first` since an epoch or a feed began, when loading may open handles or start a stream."""
        if not is_first and time.perf_counter() > self._look_at:
            self.look_within_epoch()
        self._is_loop_alone = bool(settings.processes or not self._own.batches_ahead)
        try:
            if self._vetting.is_watching:
                is_first = True
                return self._vetting.watch(self._fetching, take, lambda action, *given: action(*given))
            return take()
        except StopIteration:
            is_first = True
            raise
        finally:
            if is_first:
                self._snapshot.writes()

    def look_within_epoch(self) -> None:
        if not (path := self._written()) or self.limits:
            return
        if self._own.batches_ahead:  # the user's workers get it with the next epoch
            self._changes_between_epochs(path)
        else:
            self._found.setdefault("within", Finding("dataset_changed", "ahead", path=path))

    def look_between_epochs(self) -> None:
        if path := self._written():
            self._changes_between_epochs(path)

    def _changes_between_epochs(self, path: str) -> None:
        if not self._own.persistent_workers:
            self._found.setdefault("between", Finding("frozen_epoch", change=f"what your loop writes to {path}"))

    def _written(self) -> str | None:
        began = time.perf_counter()
        paths = [write.path for write in self._snapshot.writes() if not write.is_shared]
        self._look_at = began + (time.perf_counter() - began) / _LOOKING_SHARE
        return min(paths) if paths and self._is_loop_alone else None
