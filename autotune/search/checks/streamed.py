"""Checking a stream: workers may reorder its samples, but must neither repeat nor lose any."""

import contextlib
import math
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import combinations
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
from autotune.model.findings import Finding
from autotune.model.settings import Settings
from autotune.model.wording.kind import Scope
from autotune.search.checks import epochs
from autotune.search.checks.randomness import entropy_seeded, seed_all
from autotune.search.checks.rehearsal import Notes, Stage, Witness, other_data, other_epochs

_WHOLE_STREAM_SECONDS = 0.7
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
        self._references: dict[Settings, tuple[_Pass, list[_Pass]]] = {}
        self._random_fields: set[str] = set()
        self.draws_randomly = False
        self.epoch_batches: int | None = None
        self.unchecked: list[str] = []

    def check_alone(self, settings: Settings) -> Finding | None:
        if not settings.processes:
            return None
        single = settings.updated(num_workers=1, persistent_workers=False)
        veto = self.compare(settings, single) if settings != single else None
        is_fault = veto and not veto.undecided and veto.kind != "too_few_shards"
        is_by_design = veto and veto.scope == "persistence" and not epochs.has_epoch_setter(self._fetching)
        if veto and not is_fault:
            self.unchecked.append(f"Your own {settings.describe()}: {veto.cause}.")
        return veto if is_fault and not is_by_design else None

    def compare(self, settings: Settings, reference: Settings) -> Finding | None:
        whole, expected = self._reference(reference)
        starts = self._run(settings, passes=2, seed_the_start=True)
        if starts[0].shared:
            return Finding("shared_handle", handle=starts[0].shared[0])
        if starts[0].bound:
            return Finding("bound_to_thread", handle=starts[0].bound)
        if settings.processes > 1 and (veto := self._repeats_from_the_start(starts[0], whole)):
            return veto
        if max(settings.processes, reference.processes) <= 1:
            if self._start(starts[0]) != self._start(expected[0]):
                return other_data(settings)
        elif veto := self._whole_stream(settings, whole):
            return veto
        if self._changes(starts) != self._changes(expected):
            return other_epochs(settings, self._fetching)
        keeps_state = [not one.processes or one.persistent_workers for one in (settings, reference)]
        if keeps_state[0] != keeps_state[1] and epochs.changes_itself(self._fetching):
            return Finding("stream_changes_itself")
        return None

    def _reference(self, settings: Settings) -> tuple[_Pass, list[_Pass]]:
        if settings not in self._references:
            starts = self._run(settings, passes=2, seed_the_start=True)
            again = self._run(settings, passes=1, seed_the_start=True)
            for worker, samples in starts[0].samples.items():
                for one, other in zip(samples, again[0].samples.get(worker, ()), strict=False):
                    self._random_fields |= {name for name in one if one[name] != other.get(name)}
            [whole] = self._run(settings, passes=1, seconds=_WHOLE_STREAM_SECONDS)
            if whole.ended:
                self.epoch_batches = math.ceil(whole.count / (self._stage.recipe.batch_size or 1))
            self._references[settings] = whole, starts
        return self._references[settings]

    def _repeats_from_the_start(self, start: _Pass, whole: _Pass) -> Finding | None:
        streams = [self._identities(samples) for _, samples in sorted(start.samples.items())]
        twins = [pair for pair in combinations(streams, 2) if pair[0] == pair[1]]
        if not twins or whole.ended:
            return None
        if self.draws_randomly and len(set(twins[0][0][1:])) <= 1:
            return Finding("random_stream")
        if len(set(twins[0][0])) <= 1:
            return Finding("samples_alike")
        shards = len({tuple(stream) for stream in streams})
        return Finding("shards_repeat", shards=shards) if shards > 1 else Finding("unsharded")

    def _whole_stream(self, settings: Settings, whole: _Pass) -> Finding | None:
        # Repeats would make it longer, so one sample more than the reference is enough to tell.
        [run] = self._run(settings, passes=1, seconds=math.inf if whole.ended else 0, most=whole.count + 1)
        mine, theirs = self._tally(run), self._tally(whole)
        if whole.ended and not self.draws_randomly and not self._random_fields:
            extra, lost = mine - theirs, theirs - mine
        else:  # each worker's first sample was left unseeded, and cannot be recognised
            mine = self._tally(run, skip_first=True)
            is_distinct = max(self._tally(whole, skip_first=True).values(), default=1) == 1
            extra, lost = (mine - Counter(set(mine)) if is_distinct else Counter()), Counter()
        if (whole.ended and run.count > whole.count) or sum(extra.values()) > 1:
            return Finding("unsharded")
        if lost or (whole.ended and run.count < whole.count):
            scope: Scope = "this_many" if settings.processes > 1 else "setting"
            return Finding("loses_samples", scope, arrived=run.count, expected=whole.count)
        if 0 < len(run.samples) < settings.processes:
            return Finding("too_few_shards", most_workers=len(run.samples))
        if not whole.ended:
            self.unchecked.append("The stream is too long to read whole: only its start was checked for repeats.")
        if settings.processes > 1 and (generators := private_generators(self._fetching)):
            self.unchecked.append(
                f"Could not verify {generators[0].name}: unless you reseed it, workers get equal copies."
            )
        return None

    def _identities(self, samples: list[Digest]) -> list[tuple[str, ...]]:
        return [tuple(value for name, value in one.items() if name not in self._random_fields) for one in samples]

    def _tally(self, run: _Pass, *, skip_first: bool = False) -> Counter[tuple[str, ...]]:
        return Counter(one for samples in run.samples.values() for one in self._identities(samples[skip_first:]))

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
        with self._stage.untouched():
            witness = Witness(fetching)
            with self._stage.feed(settings, _Sampling(witness, seed_the_start=seed_the_start)) as feed:
                for epoch in range(passes):
                    runs.append(run := _Pass())
                    epochs.set_epoch(fetching, epoch)
                    feed.start_epoch()
                    deadline = math.inf
                    while run.count < least or (time.perf_counter() < deadline and run.count < most):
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
                        if run.shared:
                            return runs
                    if not settings.processes and (bound := handles.bound_to_another_thread(fetching)):
                        run.bound = bound
                        return runs
        return runs
