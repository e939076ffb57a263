"""Noticing a sampler that reading ahead would change by more than the order of its draws."""

from typing import Any

from torch.utils.data import Dataset

from autotune.dataset.changes import Snapshot
from autotune.dataset.contents import held_iterator
from autotune.findings.finding import Finding

_SNAPSHOT_SECONDS = 0.005


class SamplerWatch:
    """Make it after an epoch's first ticket, which may make the order, and look before its last, which may count it."""

    def __init__(self, sampler: Any) -> None:
        self._roots = {"sampler": sampler}
        self._snapshot = Snapshot(self._roots, _SNAPSHOT_SECONDS, closed=(Dataset,))

    def after_a_ticket(self) -> Finding | None:
        """Return where it keeps a position, which a checkpoint would save too far on."""
        if path := self._written() or held_iterator(self._roots, (Dataset,)):
            return Finding("sampler_keeps_position", path=path)
        return None

    def after_a_step(self) -> Finding | None:
        if path := self._written():
            return Finding("loop_writes_to_sampler", path=path)
        return None

    def _written(self) -> str | None:
        return next((write.path for write in self._snapshot.writes()), None)
