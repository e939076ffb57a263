"""What the first rank learns of the others, through torch's store. No rank waits for another."""

import contextlib
import math
from typing import Any, NamedTuple

import torch

from autotune.dataset.digest import digest
from autotune.findings.finding import Finding
from autotune.job.live.timeline import Stopwatch
from autotune.job.watching import say
from autotune.loading.seeding import has_ranks, mixed, rank
from autotune.loading.state import LoaderState

# Each stretch of batches ends this much later than the last, so a job of a million batches has some 50.
_FIRST_STRETCH_BATCHES, _GROWTH = 32, 1.25
# Of its time. Ranks that load alike differ by less.
_NOTABLY_MORE_WAITING = 0.15


def _store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


class RankDraws:
    """Compares the first rank's first batch with the second's and the last's."""

    def __init__(self, name: str) -> None:
        self.finding: Finding | None = None
        self._name = name
        self._others: set[int] | None = None
        self._due = 0

    def note(self, state: LoaderState, batches: int) -> None:
        if not state.first_draws or batches < self._due or self._others == set() or not has_ranks():
            return
        self._due = 2 * batches
        if self._others is None:
            self._others = {1, torch.distributed.get_world_size() - 1} - {0, torch.distributed.get_world_size()}
        ticket, states = state.first_draws
        try:
            self._compare(self._others, str(mixed(digest(ticket))), str(states))
        except RuntimeError:  # the store has gone with its rank
            self._others = set()

    def _compare(self, others: set[int], ticket: str, states: str) -> None:
        store = _store()
        if rank() in others:
            store.set(self._key(rank()), f"{states} {ticket}")
        if rank():
            others.clear()
        for other in sorted(others):
            if store.check([self._key(other)]):
                others.remove(other)
                their_states, _, their_ticket = store.get(self._key(other)).decode().partition(" ")
                if their_states == states and their_ticket != ticket and not self.finding:
                    self.finding = Finding("ranks_draw_alike", loader=self._name, rank=other)
                    say(str(self.finding))

    def _key(self, of_rank: int) -> str:
        return f"autotune/draws/{self._name}/{of_rank}"


class _Totals(NamedTuple):
    """A stopwatch's, as a stretch ended."""

    idle_seconds: float = 0
    loop_seconds: float = 0


class RankWaits:
    """Finds a rank that waits for data much more than the first, which sees that only as a slower step."""

    def __init__(self, name: str) -> None:
        self.finding: Finding | None = None  # of the last stretch that was compared
        self._name = name
        self._stretch = 0
        self._start = _Totals()

    def note(self, stopwatch: Stopwatch) -> None:
        if stopwatch.batches < _end_of(self._stretch) or not has_ranks():
            return
        now = _Totals(stopwatch.idle_seconds, stopwatch.loop_seconds)
        share = (now.idle_seconds - self._start.idle_seconds) / max(now.loop_seconds - self._start.loop_seconds, 1e-9)
        with contextlib.suppress(RuntimeError):  # the store has gone with its rank
            _store().append(self._key(self._stretch), f"{rank()}:{share:.2f} ")
            if rank() == 0 and self._stretch:  # by now, all have ended the one before
                self._compare(self._stretch - 1)
        self._start, self._stretch = now, self._stretch + 1

    def _compare(self, stretch: int) -> None:
        store, key = _store(), self._key(stretch)
        if not store.check([key]):  # the job has made a new store
            return
        entries = (entry.split(":") for entry in store.get(key).decode().split())
        shares = {int(number): float(share) for number, share in entries}
        slowest, own = max(shares, key=shares.__getitem__), shares.get(0, 1)
        self.finding = None
        if shares[slowest] > own + _NOTABLY_MORE_WAITING:
            self.finding = Finding(
                "rank_waits_more",
                rank=slowest,
                loader=self._name,
                share=shares[slowest],
                own=own,
                batch=_end_of(stretch),
            )

    def _key(self, stretch: int) -> str:
        return f"autotune/waits/{self._name}/{stretch}"


def _end_of(stretch: int) -> int:
    return math.ceil(_FIRST_STRETCH_BATCHES * _GROWTH**stretch)
