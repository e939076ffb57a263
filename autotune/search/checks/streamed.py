"""Checking a stream: workers may reorder its samples, but must neither repeat nor lose any."""

import contextlib
import math
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

from autotune.dataset.generators import global_states
from autotune.loading.digest import Digest, digest
from autotune.loading.recipe import Fetch, Fetching
from autotune.model.measure import Veto
from autotune.model.settings import Settings
from autotune.search.checks import epochs, handles
from autotune.search.checks.randomness import entropy_seeded, global_dice, private_dice, seed_all
from autotune.search.checks.rehearsal import Notes, Stage, Witness, shared_handle_veto
from autotune.search.checks.vetoes import bound_veto, frozen_veto, mismatch_veto, unverified_veto

_WHOLE_STREAM_SECONDS = 0.7
_LEAST_SAMPLES = 12  # from each worker
_SHARD_IT = "Split the stream in __iter__ by get_worker_info().id and .num_workers."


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
            seed_all(global_dice(), 0)
        before = global_states()
        load = replace(fetching, batched=False, collate_fn=digest).start()
        dice: list[Any] = []
        notes = Notes()

        def fetch(ticket: Any) -> tuple[Digest, Notes]:
            nonlocal notes
            if dice:
                seed_all(dice, 0)
                with entropy_seeded():
                    return load(None), notes
            with entropy_seeded() if self._seed_the_start else contextlib.nullcontext():
                sample = load(None)
            notes = self._witness.notes(fetching)
            notes.draws = global_states() != before
            dice.extend(global_dice() + private_dice(fetching))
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

    def check_alone(self, settings: Settings) -> Veto | None:
        if not settings.processes:
            return None
        single = settings.updated(num_workers=1, persistent_workers=False)
        veto = self.compare(settings, single) if settings != single else None
        is_fault = veto and not veto.undecided and not veto.most_workers
        is_by_design = veto and veto.scope == "persistence" and not epochs.has_epoch_setter(self._fetching)
        if veto and not is_fault:
            self.unchecked.append(f"Your own {settings.describe()}: {veto.cause}.")
        return veto if is_fault and not is_by_design else None

    def compare(self, settings: Settings, reference: Settings) -> Veto | None:
        whole, expected = self._reference(reference)
        starts = self._run(settings, passes=2, seed_the_start=True)
        if starts[0].shared:
            return shared_handle_veto(starts[0].shared)
        if starts[0].bound:
            return bound_veto(starts[0].bound)
        if settings.processes > 1 and (veto := self._repeats_from_the_start(starts[0], whole)):
            return veto
        if max(settings.processes, reference.processes) <= 1:
            if self._start(starts[0]) != self._start(expected[0]):
                return mismatch_veto(settings)
        elif veto := self._whole_stream(settings, whole):
            return veto
        if self._changes(starts) != self._changes(expected):
            return frozen_veto(settings, self._fetching)
        keeps_state = [not one.processes or one.persistent_workers for one in (settings, reference)]
        if keeps_state[0] != keeps_state[1] and epochs.changes_itself(self._fetching):
            return unverified_veto(
                "the stream's __iter__ changes the dataset, which restarted workers forget",
                "persistence",
                "Keep per-epoch state in local variables, and set the epoch with set_epoch().",
            )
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

    def _repeats_from_the_start(self, start: _Pass, whole: _Pass) -> Veto | None:
        streams = [self._identities(samples) for _, samples in sorted(start.samples.items())]
        twins = [pair for pair in combinations(streams, 2) if pair[0] == pair[1]]
        if not twins or whole.ended:
            return None
        if self.draws_randomly and len(set(twins[0][0][1:])) <= 1:
            return unverified_veto("it ignores the worker id and draws its samples at random", "this_many", _SHARD_IT)
        if len(set(twins[0][0])) <= 1:
            return unverified_veto("its samples cannot be told apart", "this_many", "Yield an id with each sample.")
        return _repeat_veto(len({tuple(stream) for stream in streams}))

    def _whole_stream(self, settings: Settings, whole: _Pass) -> Veto | None:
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
            return _repeat_veto(None)
        if lost or (whole.ended and run.count < whole.count):
            return Veto(
                f"the stream loses samples: {run.count} of {whole.count} arrive",
                "Shard so that the remainder is delivered too, such as with items[id::num_workers].",
                "this_many" if settings.processes > 1 else "setting",
            )
        if 0 < len(run.samples) < settings.processes:
            return Veto(
                f"the stream has fewer shards than workers: only {len(run.samples)} of them get data",
                "Split the data into more shards.",
                "this_many",
                most_workers=len(run.samples),
            )
        if not whole.ended:
            self.unchecked.append("The stream is too long to read whole: only its start was checked for repeats.")
        if settings.processes > 1 and (dice := private_dice(self._fetching)):
            self.unchecked.append(f"Could not verify {dice[0].name}: unless you reseed it, workers get equal copies.")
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
                    feed.start_epoch(first=epoch == 0)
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


def _repeat_veto(distinct_streams: int | None) -> Veto:
    if distinct_streams and distinct_streams > 1:
        cause = f"the stream has only {distinct_streams} shards, and further workers repeat their samples"
        return Veto(cause, "Split the data into more shards, and let a worker without one yield nothing.", "this_many")
    return Veto(
        "the stream is not sharded between workers, so they repeat each other's samples", _SHARD_IT, "this_many"
    )
