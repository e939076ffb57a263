"""Reading passes over a stream, as fingerprints of its samples."""

import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from autotune.dataset import handles
from autotune.dataset.changes import Snapshot
from autotune.dataset.digest import Digest, digest
from autotune.dataset.fetching import Fetch, Fetching
from autotune.dataset.generators import all_generators, global_generators, marks
from autotune.loading.feed import Feed
from autotune.search.checks import epochs
from autotune.search.checks.rehearsal import Notes, Stage, Witness, entropy_seeded, seed_all
from autotune.tuning.settings import Settings

LEAST_SAMPLES = 12  # from each worker
_SEED = 861_017_343  # none that the dataset has, or its own generator would seem to stand still


@dataclass
class Pass:
    """The fingerprints of one pass over the stream, or of its start."""

    samples: dict[int, list[Digest]] = field(default_factory=dict)  # by worker
    shared: list[str] = field(default_factory=list)
    bound: str | None = None  # a handle that only its own thread may use
    ended: bool = False

    @property
    def count(self) -> int:
        return sum(map(len, self.samples.values()))

    def by_field(self) -> dict[str, Counter[str]]:
        tallies: dict[str, Counter[str]] = defaultdict(Counter)
        for sample in chain.from_iterable(self.samples.values()):
            for name, value in sample.items():
                tallies[name][value] += 1
        return tallies


class _Sampling:
    """An instrument that yields fingerprints of single samples, each made under the same seed.

    Unless `seed_the_start`, the first sample keeps the worker's own seed, as a shuffle at the start would.
    """

    def __init__(self, witness: Witness, *, seed_the_start: bool) -> None:
        self._witness = witness
        self._seed_the_start = seed_the_start
        self._snapshot: Snapshot | None = None

    def __call__(self, fetching: Fetching) -> Fetch:
        self._snapshot = self._snapshot or Snapshot(fetching.roots, 0)
        counters = frozenset(write.path for write in self._snapshot.writes() if epochs.is_counting(write))
        if self._seed_the_start:
            seed_all(global_generators(), _SEED)
        before = marks(global_generators())
        load = replace(fetching, batched=False, collate_fn=digest).start()
        generators: list[Any] = []
        notes = Notes()

        def fetch(ticket: Any) -> tuple[Digest, Notes]:
            nonlocal notes
            if generators:
                seed_all(generators, _SEED)
                with entropy_seeded():
                    return load(None), notes
            with entropy_seeded(self._seed_the_start):
                sample = load(None)
            notes = self._witness.notes(fetching)
            notes.counters = counters
            notes.draws = marks(global_generators()) != before
            generators.extend(all_generators(fetching))
            return sample, notes

        return fetch


class PassReader:
    """Reads a stream under any setting, and notes what loading it was seen to do."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self.draws_randomly = False
        self.own_counters: set[str] = set()

    def read(
        self,
        settings: Settings,
        *,
        passes: int,
        seed_the_start: bool = False,
        sets_epoch: bool = False,
        seconds: float = 0,
        most: float = math.inf,
    ) -> list[Pass]:
        """Read the start of each pass, and go on with the first for `seconds` or up to `most` samples."""
        fetching, runs = self._stage.recipe.fetching, list[Pass]()
        with self._stage.untouched(by_workers=bool(settings.processes)):
            witness = Witness(fetching)
            with self._stage.feed(settings, _Sampling(witness, seed_the_start=seed_the_start)) as feed:
                for epoch in range(passes):
                    if sets_epoch:
                        epochs.set_epoch(fetching, epoch)
                    runs.append(run := self._read_one(feed, witness, settings, seconds, most))
                    if not settings.processes:
                        run.bound = handles.bound_to_another_thread(fetching)
                    if run.shared or run.bound:
                        break
                    seconds = 0
        return runs

    def _read_one(self, feed: Feed, witness: Witness, settings: Settings, seconds: float, most: float) -> Pass:
        run, deadline, count = Pass(), math.inf, 0
        feed.start_epoch()
        while count < LEAST_SAMPLES * max(1, settings.processes) or (time.perf_counter() < deadline and count < most):
            try:
                sample, notes = feed.take()
            except StopIteration:
                run.ended = True
                break
            deadline = min(deadline, time.perf_counter() + seconds)
            self._stage.progress()
            self.draws_randomly |= notes.draws
            self.own_counters |= notes.counters
            if settings.processes and notes.worker not in run.samples:
                run.shared += notes.shared + witness.moved_files()
            run.samples.setdefault(notes.worker, []).append(sample)
            count += 1
            if run.shared:  # what follows may be garbage that crashes a decoder
                break
        return run
