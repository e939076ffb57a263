"""Loading a batch again the user's own way now and then, which catches the faults that nobody foresaw."""

import time
from collections.abc import Callable

from autotune.dataset.digest import Digest, digest
from autotune.loading.counters import Loaded
from autotune.loading.rounding import fields_within_rounding
from autotune.model.findings import Finding

_SHARE_OF_JOB = 0.005
_LEAST_GAP_SECONDS = 1.0


class Audit:
    def __init__(self, is_unchanged: Callable[[], bool]) -> None:
        # Whether a worker that started now would get the dataset that the user's own have.
        self.is_unchanged = is_unchanged
        self.count = 0
        self.wrote: str | None = None  # a path that loading writes to in a worker
        # A capped batch passed but for its last bits. Only an uncapped one can show that the cap is the reason.
        self.owes_exact_check = self.has_rounded = False
        self._began = time.perf_counter()
        self._due = self._spent = 0.0
        self._owed: dict[str, int] = {}
        self._unseeded: set[str] = set()  # fields that differ from load to load, by the clock or fresh entropy

    def wants(self, way: str, at_once: int) -> bool:
        """Whether to check the next batch that is loaded in this `way`. The first `at_once` are, at any cost."""
        if owed := self._owed.setdefault(way, at_once):
            self._owed[way] = owed - 1
        elif time.perf_counter() < self._due:
            return False
        self._due = time.perf_counter() + max(_LEAST_GAP_SECONDS, self._spent / max(1, self.count) / _SHARE_OF_JOB)
        return True

    def spend(self, seconds: float) -> None:
        self._spent += seconds
        self._due = max(self._due, self._began + self._spent / _SHARE_OF_JOB)

    def compare(self, loaded: Loaded, own: Loaded, again: Callable[[], Loaded], *, may_vary: bool) -> Finding | None:
        """`may_vary` is false where a field that first agreed and now varies would betray a copied generator."""
        self.count += 1
        if loaded.error is not None or loaded.finding or own.finding:
            return None
        kind = "cap_changes_batches" if loaded.is_capped else "differs_from_own_way"
        if own.error is not None:
            return Finding(kind, field="")
        expected = digest(own.batch)
        fields = _differing(digest(loaded.batch), expected) - self._unseeded
        rounded = (
            fields & set(fields_within_rounding(loaded.batch, own.batch)) if fields and loaded.is_capped else set()
        )
        self.owes_exact_check = bool(rounded)
        self.has_rounded |= bool(rounded)
        fields -= rounded
        if fields and (may_vary or self._unseeded or self.count == 1):
            self._unseeded |= _differing(digest(again().batch), expected)
        fields -= self._unseeded
        return Finding(kind, field=min(fields)) if fields else None


def _differing(one: Digest, other: Digest) -> set[str]:
    return {path for path in one.keys() | other.keys() if one.get(path) != other.get(path)}
