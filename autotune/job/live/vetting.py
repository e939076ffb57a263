"""What may change on one dataset's loader, each limit with its reason."""

import weakref
from collections.abc import Callable
from typing import Any, Literal

from torch.utils.data import Sampler

from autotune.dataset.changes import Snapshot, loading_snapshot
from autotune.dataset.contents import held_iterator
from autotune.dataset.fetching import Fetching
from autotune.dataset.generators import could_draw
from autotune.dataset.handles import connections, open_descriptors, open_files, unshareable
from autotune.dataset.lazy import as_before_first_use, first_uses
from autotune.loading.audit import Audit
from autotune.loading.batches import tensors_in
from autotune.loading.state import LoaderState
from autotune.model.findings import Finding
from autotune.model.settings import Settings

# "count" holds the worker processes to the user's number, and "threads" covers the queue.
Aspect = Literal["count", "threads", "prefetch", "pinning", "capping"]
EVERYTHING: tuple[Aspect, ...] = ("count", "threads", "prefetch", "pinning")
# The first may open handles. What the second writes, every batch will.
_WATCHED_BATCHES = 2
_SNAPSHOT_SECONDS = 0.02


class Vetting:
    def __init__(self, own: Settings) -> None:
        self.state = LoaderState(audit=Audit(self.workers_are_current))
        # None where a limit is no fault of anything, and needs no word.
        self.limits: dict[Aspect, Finding | None] = {"threads": None} if own.processes else {}
        self.batch_bytes = 0
        self.is_exact = False
        self._own = own
        self._watched = 0
        self._is_current = True
        self._snapshot: Callable[[], Snapshot | None] = lambda: None

    @property
    def is_watching(self) -> bool:
        """The user's own workers watch themselves, so each of them must have delivered."""
        return self._watched < _WATCHED_BATCHES + self._own.processes

    def limit(self, finding: Finding | None, *aspects: Aspect) -> None:
        for aspect in aspects:
            self.limits[aspect] = self.limits.get(aspect) or finding

    def watch(self, fetching: Fetching, take: Callable[[], Any], guarded: Callable[..., Any]) -> Any:
        """Take one of the first batches, and see what loading it does. `guarded` calls what must not raise."""
        before = None if self._own.processes else guarded(lambda: (loading_snapshot(fetching), open_descriptors()))
        batch = take()
        self._watched += 1
        guarded(self._look_at, batch)
        if before:
            guarded(self._compare, fetching, *before)
        return batch

    def _look_at(self, batch: Any) -> None:
        tensors = tensors_in(batch)
        self.batch_bytes = max(self.batch_bytes, sum(one.numel() * one.element_size() for one in tensors))
        if not self._own.processes and (device := next((one.device for one in tensors if not one.is_cpu), None)):
            self.limit(Finding("batches_on_device", device=device.type), *EVERYTHING)

    def _compare(self, fetching: Fetching, snapshot: Snapshot, descriptors: set[str]) -> None:
        writes = snapshot.writes()
        if self._watched == 1:
            self.state.loading_writes.update(write.path for write in writes)
            if writes and (open_descriptors() != descriptors or connections(fetching)):
                self.state.first_uses = first_uses(writes)
        elif path := next((write.path for write in writes if not write.is_shared), None):
            self.limit(Finding("loading_writes", path=path), *EVERYTHING)
        if self.is_watching:
            return
        with as_before_first_use(fetching, self.state.first_uses):
            if handle := unshareable(fetching):
                self.limit(Finding("shared_handle", handle=handle), "count")
        if path := held_iterator(fetching.roots, (Sampler,)):
            self.limit(Finding("holds_a_position", path=path), *EVERYTHING)
        # The loop, or another loader, may use the same handle while a thread does.
        if handle or self.state.first_uses or connections(fetching) or open_files(fetching) or could_draw(fetching):
            self.limit(None, "threads")

    def note_workers_start(self, fetching: Fetching) -> Snapshot:
        """The user's own workers keep the dataset as it is now."""
        snapshot = Snapshot(fetching.roots, _SNAPSHOT_SECONDS)
        self._snapshot, self._is_current = weakref.ref(snapshot), True
        return snapshot

    def update(self) -> None:
        """From what the feed and the workers have seen."""
        state, own = self.state, self._own
        if state.drawn_from:
            self.limit(None, "threads")
            if self.is_exact:
                self.limit(Finding("draws_under_exact", generator=min(state.drawn_from)), "count")
            if self.is_exact and own.persistent_workers:  # what they load past a `break` moves their generators
                self.limit(None, "prefetch")
        if state.audit and state.audit.wrote:
            self.limit(Finding("loading_writes", path=state.audit.wrote), "count", "prefetch")

    def workers_are_current(self) -> bool:
        """If the user's hold an older dataset than a new one would, none may be added."""
        if (snapshot := self._snapshot()) and (writes := snapshot.writes(_SNAPSHOT_SECONDS)):
            self.limit(Finding("newer_than_workers", path=writes[0].path), "count")
            self._is_current = False
        return self._is_current
