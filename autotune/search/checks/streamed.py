"""Checking a stream: workers may reorder its samples, but must neither repeat nor lose any."""

import contextlib
import math
import os
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import chain, combinations
from typing import Any

from autotune.dataset import handles
from autotune.dataset.digest import Digest, digest
from autotune.dataset.fetching import Fetch, Fetching
from autotune.dataset.generators import (
    all_generators,
    global_generators,
    marks,
    private_generators,
)
from autotune.findings.finding import Finding
from autotune.findings.kind import Scope
from autotune.search.checks import epochs
from autotune.search.checks.randomness import entropy_seeded, seed_all
from autotune.search.checks.rehearsal import Notes, Stage, Witness, other_data, other_epochs
from autotune.tuning.settings import Settings

# Another worker count needs a whole epoch read. The user's own count only gets a look for plain faults.
WHOLE_STREAM_SECONDS, _GLANCE_SECONDS = 20.0, 0.7
_LEAST_SAMPLES = 12  # from each worker


@dataclass
class _Pass:
    samples: dict[int, list[Digest]] = field(default_factory=dict)  # by worker
    shared: list[str] = field(default_factory=list)
    bound: str | None = None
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

    def __call__(self, fetching: Fetching) -> Fetch:
        if self._seed_the_start:
            seed_all(global_generators(), 0)
        before = marks(global_generators())
        load = replace(fetching, batched=False, collate_fn=digest).start()
        generators: list[Any] = []
        notes = Notes()

        def fetch(ticket: Any) -> tuple[Digest, Notes]:
            nonlocal notes
            if generators:
                seed_all(generators, 0)
                with entropy_seeded():
                    return load(None), notes
            with entropy_seeded() if self._seed_the_start else contextlib.nullcontext():
                sample = load(None)
            notes = self._witness.notes(fetching)
            notes.draws = marks(global_generators()) != before
            generators.extend(all_generators(fetching))
            return sample, notes

        return fetch


class StreamedCheck:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._fetching = stage.recipe.fetching
        self._starts: dict[Settings, list[_Pass]] = {}
        self._wholes: dict[tuple[Settings, float], _Pass] = {}
        self._with_count: dict[tuple[int, int], _Pass] = {}
        self._random_fields: set[str] = set()
        self.draws_randomly = False
        self.epoch_batches: int | None = None
        self.unchecked: list[str] = []

    def check_alone(self, settings: Settings) -> Finding | None:
        if not settings.processes:
            return None
        single = settings.updated(num_workers=1, persistent_workers=False)
        veto = self._compare(settings, single, _GLANCE_SECONDS) if settings != single else None
        is_fault = veto and not veto.undecided and veto.kind not in ("too_few_shards", "other_epoch_length")
        is_by_design = veto and veto.scope == "persistence" and not epochs.has_epoch_setter(self._fetching)
        if veto and not is_fault and veto.kind != "other_epoch_length":
            self.unchecked.append(f"Your own {settings.describe()}: {veto.cause}.")
        return veto if is_fault and not is_by_design else None

    def compare(self, settings: Settings, reference: Settings) -> Finding | None:
        return self._compare(settings, reference, WHOLE_STREAM_SECONDS)

    def _compare(self, settings: Settings, reference: Settings, seconds: float) -> Finding | None:
        expected = self._reference_starts(reference)
        starts = self._run(settings, passes=2, seed_the_start=True)
        if starts[0].shared:
            return Finding("shared_handle", handle=starts[0].shared[0])
        if starts[0].bound:
            return Finding("bound_to_thread", handle=starts[0].bound)
        if max(1, settings.processes) == max(1, reference.processes):
            if self._start(starts[0]) != self._start(expected[0]):
                return other_data(settings)
        elif veto := self._with_another_count(settings, starts[0], reference, seconds):
            return veto
        if self._changes(starts) != self._changes(expected):
            return other_epochs(settings, self._fetching)
        keeps_state = [not one.processes or one.persistent_workers for one in (settings, reference)]
        if keeps_state[0] != keeps_state[1] and epochs.changes_itself(self._fetching):
            return Finding("stream_changes_itself")
        return None

    def _reference_starts(self, settings: Settings) -> list[_Pass]:
        if settings not in self._starts:
            starts = self._starts[settings] = self._run(settings, passes=2, seed_the_start=True)
            [again] = self._run(settings, passes=1, seed_the_start=True)
            for worker, samples in starts[0].samples.items():
                for one, other in zip(samples, again.samples.get(worker, ()), strict=False):
                    self._random_fields |= {name for name in one if one[name] != other.get(name)}
        return self._starts[settings]

    def _whole(self, settings: Settings, seconds: float) -> _Pass:
        if (settings, seconds) not in self._wholes:
            [whole] = self._run(settings, passes=1, seconds=seconds)
            self._wholes[settings, seconds] = whole
            if whole.ended and seconds != _GLANCE_SECONDS:
                self.epoch_batches = self._batches(whole)
        return self._wholes[settings, seconds]

    def _with_another_count(
        self, settings: Settings, start: _Pass, reference: Settings, seconds: float
    ) -> Finding | None:
        repeats = self._repeats_from_the_start(start)
        if repeats and not repeats.undecided:
            return repeats
        whole = self._whole(reference, seconds)
        # Repeats would make it longer, so one sample more than the reference is enough to tell.
        if (key := (settings.processes, whole.count)) not in self._with_count:
            seconds = math.inf if whole.ended else 0
            [self._with_count[key]] = self._run(settings, passes=1, seconds=seconds, most=whole.count + 1)
        run = self._with_count[key]
        if not whole.ended:
            return repeats or (Finding("unsharded") if self._has_repeats(run, whole) else Finding("stream_too_long"))
        if run.count > whole.count:
            return Finding("unsharded" if self._has_repeats(run, whole) else "longer_epoch", expected=whole.count)
        if run.count < whole.count:
            scope: Scope = "this_many" if settings.processes > 1 else "setting"
            return Finding("loses_samples", scope, arrived=run.count, expected=whole.count)
        if veto := self._other_samples(run, whole):
            return veto
        if len(run.samples) < settings.processes:
            return Finding("too_few_shards", most_workers=len(run.samples))
        if self._batches(run) != self._batches(whole):
            batches, rank = self._batches(run), os.environ.get("RANK", "")
            return Finding("other_epoch_length", batches=batches, expected=self._batches(whole), rank=rank)
        if settings.processes > 1 and (generators := private_generators(self._fetching)):
            self.unchecked.append(
                f"Could not verify {generators[0].name}: unless you reseed it, workers get equal copies."
            )
        return None

    def _batches(self, run: _Pass) -> int:
        """Each worker batches its own samples, so each has a remainder."""
        size, rounded = self._stage.recipe.batch_size or 1, math.floor if self._fetching.drop_last else math.ceil
        return sum(rounded(len(samples) / size) for samples in run.samples.values())

    def _repeats_from_the_start(self, start: _Pass) -> Finding | None:
        streams = [self._identities(samples) for _, samples in sorted(start.samples.items())]
        if not (twins := [one for one, other in combinations(streams, 2) if one == other]):
            return None
        if self.draws_randomly and len(set(twins[0][1:])) <= 1:
            return Finding("random_stream")
        if len(set(twins[0])) < max(2, len(twins[0])):
            return Finding("samples_alike")
        shards = len({tuple(stream) for stream in streams})
        return Finding("shards_repeat", shards=shards) if shards > 1 else Finding("unsharded")

    def _has_repeats(self, run: _Pass, whole: _Pass) -> bool:
        """In a field that tells the reference's samples apart."""
        mine = run.by_field()
        return any(
            len(tally) == whole.count and run.count - len(mine[name]) > 1 for name, tally in whole.by_field().items()
        )

    def _other_samples(self, run: _Pass, whole: _Pass) -> Finding | None:
        """Field by field and in any order, since a shuffle or an augmentation may have a seed of its own."""
        mine, theirs = run.by_field(), whole.by_field()
        is_random = self.draws_randomly or bool(self._random_fields)
        # Each worker's first sample was left unseeded.
        unseeded = (len(run.samples) + len(whole.samples)) * self.draws_randomly
        kept = [name for name, tally in theirs.items() if (tally - mine[name]).total() <= unseeded]
        # A class label says little about which sample it came with.
        telling = max(map(len, theirs.values()), default=0) - unseeded
        if len(kept) == len(theirs) or (is_random and any(len(theirs[name]) >= telling for name in kept)):
            return None
        if self._has_repeats(run, whole):
            return Finding("shares_overlap")
        return Finding("random_samples") if is_random else Finding("differs_in_workers", "this_many")

    def _identities(self, samples: list[Digest]) -> list[tuple[str, ...]]:
        return [tuple(value for name, value in one.items() if name not in self._random_fields) for one in samples]

    def _start(self, run: _Pass) -> list[list[tuple[str, ...]]]:
        return [self._identities(samples[:_LEAST_SAMPLES]) for _, samples in sorted(run.samples.items())]

    def _changes(self, passes: list[_Pass]) -> bool:
        return self._start(passes[0]) != self._start(passes[-1])

    def _run(
        self,
        settings: Settings,
        *,
        passes: int,
        seed_the_start: bool = False,
        seconds: float = 0,
        most: float = math.inf,
    ) -> list[_Pass]:
        fetching, runs = self._fetching, []
        least = _LEAST_SAMPLES * max(1, settings.processes)
        with self._stage.untouched(by_workers=bool(settings.processes)):
            witness = Witness(fetching)
            with self._stage.feed(settings, _Sampling(witness, seed_the_start=seed_the_start)) as feed:
                for epoch in range(passes):
                    runs.append(run := _Pass())
                    epochs.set_epoch(fetching, epoch)
                    feed.start_epoch()
                    deadline, count = math.inf, 0
                    while count < least or (time.perf_counter() < deadline and count < most):
                        try:
                            sample, notes = feed.take()
                        except StopIteration:
                            run.ended = True
                            break
                        deadline = min(deadline, time.perf_counter() + seconds)
                        self._stage.progress()
                        self.draws_randomly |= notes.draws
                        if settings.processes and notes.worker not in run.samples:
                            run.shared += notes.shared + witness.moved_files()
                        run.samples.setdefault(notes.worker, []).append(sample)
                        count += 1
                        if run.shared:
                            return runs
                    if not settings.processes and (bound := handles.bound_to_another_thread(fetching)):
                        run.bound = bound
                        return runs
        return runs
