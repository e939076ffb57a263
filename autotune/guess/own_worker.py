"""Inside one of the user's own workers."""

from dataclasses import dataclass
from functools import partial

from autotune.dataset.fetching import Fetch, Ticket
from autotune.dataset.generators import global_generators
from autotune.dataset.handles import unshare_files
from autotune.guess.copies import Written
from autotune.guess.draws import WorkerDraws, load_seeded
from autotune.guess.evidence import Slot
from autotune.guess.report import Order, Report
from autotune.guess.state import parts
from autotune.guess.state.aliases import holds_a_handle
from autotune.guess.state.baseline import MOST_COPIED_BYTES, Baseline
from autotune.guess.state.memory import Checksum
from autotune.guess.state.opaque import Native
from autotune.guess.state.reach import Reach
from autotune.guess.state.records import keys_in
from autotune.guess.writes import Sorter, replay
from autotune.loading.assignment import Assignment
from autotune.loading.counters import Loaded, load


class Keepable(Assignment):
    """A worker that may serve later epochs in place of a new one."""

    _draws: WorkerDraws

    def follow_order(self, order: Order) -> None:
        """Only the global generators are seeded by torch. The dataset's own start each epoch as they did the first."""
        self.follow(order.cache_terms)
        if order.seed and order.seed != self.seed:
            self.seed = order.seed
            self.become_torchs_worker()
            self._draws.start_from(global_generators())


@dataclass(kw_only=True)
class OwnWorker(Keepable):
    """It is torch's, but for the seeds of each batch."""

    def begin(self, own_socket: int) -> None:
        if self.is_forked and self.is_unforeseen:
            unshare_files(also_writable=False)
        self.become_torchs_worker()
        reach = Reach(self.fetching.roots)
        self._generators = global_generators() + reach.generators
        self._draws = WorkerDraws(self._generators)
        ignored = {*reach.of_type(parts.Memo), *reach.of_type(Native), *reach.librarys_own()}
        self._baseline = Baseline(reach, MOST_COPIED_BYTES, is_in_a_worker=True, way=Checksum, ignored=ignored)
        self._set_up: set[Slot] | None = None

    def load(self, fetch: Fetch, number: int, ticket: Ticket, order: Order, is_sampled: bool) -> Loaded:
        self.follow_order(order)
        for write in order.writes:
            if part := self._baseline.reach.parts.get(write.slot[0]):
                replay(write, part)
        seeds = self._draws.seeds(order.turn) if order.turn else {}
        loaded = load_seeded(partial(load, fetch, number, ticket, is_sampled), self._generators, seeds)
        try:
            if self._set_up is None:
                self._note_set_up()
            if order.asks_for_writes:
                loaded.report = Report(written=self._written_so_far())
        except Exception:  # they look into the user's objects, and must not cost the batch
            loaded.report = Report(written=Written(slots={("the dataset", None)}))
        return loaded

    def _note_set_up(self) -> None:
        """What a stand-in sets up for itself it does not lack, unless this worker has assigned it again."""
        changes = self._baseline.changed_attributes()
        self._set_up = {change.slot for change in changes}
        self._baseline.accept({change.part for change in changes})

    def _written_so_far(self) -> Written:
        """Return what this worker has that a stand-in would lack. What cannot be watched counts too."""
        baseline, written = self._baseline, Written(set(self._set_up or ()))
        if baseline.unwatched:
            written.slots.add((baseline.unwatched, None))
        sorter = Sorter(baseline.reach, set(), set(), [])
        for change in baseline.changes():
            # The tickets are gone, so any number among the keys may have been a sample's own index.
            kind = sorter.kind_of(change, [key for key in keys_in(change.key) if type(key) is int])
            is_attribute = isinstance(change.part, parts.Namespace)
            if is_attribute and change.fills_a_gap and holds_a_handle(change.new):
                written.set_up.add(change.slot)
            elif is_attribute:
                written.slots.add(change.slot)
            elif kind in ("memo", "handle"):
                written.note_entry(change.slot, change.new)
            elif kind != "addition":
                written.slots.add((change.part.path, None))
        return written
