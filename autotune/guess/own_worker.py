"""Inside one of the user's own workers."""

from dataclasses import dataclass
from functools import partial

from autotune.dataset.fetching import Fetch, Ticket
from autotune.dataset.generators import global_generators
from autotune.dataset.handles import unshare_files
from autotune.guess.draws import WorkerDraws, load_seeded
from autotune.guess.evidence import Slot
from autotune.guess.report import Order, Report
from autotune.guess.state import parts
from autotune.guess.state.baseline import Baseline
from autotune.guess.state.opaque import Native
from autotune.guess.state.reach import Reach
from autotune.loading.assignment import Assignment
from autotune.loading.counters import Loaded, load
from autotune.units import MB

# Every worker pays for this copy, whether or not any is ever added.
_MOST_COPIED_BYTES = 1 * MB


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
        self._baseline = Baseline(reach, _MOST_COPIED_BYTES, ignored=ignored)

    def load(self, fetch: Fetch, number: int, ticket: Ticket, order: Order, is_sampled: bool) -> Loaded:
        self.follow_order(order)
        seeds = self._draws.seeds(order.turn) if order.turn else {}
        loaded = load_seeded(partial(load, fetch, number, ticket, is_sampled), self._generators, seeds)
        if order.asks_for_writes:
            loaded.report = Report(ever_written=self._ever_written())
        return loaded

    def _ever_written(self) -> set[Slot]:
        """Return what this worker has that a stand-in would lack. A new entry of a memo makes no difference."""
        written = set()
        for change in self._baseline.changes():
            is_new_entry = isinstance(change.part, parts.Container) and change.fills_a_gap
            if isinstance(change.part, parts.Namespace):
                written.add(change.slot)
            elif not (is_new_entry or change.part in self._baseline.shared):
                written.add((change.part.path, None))
        return written
