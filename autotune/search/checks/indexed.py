"""Checking a map-style dataset: the same indices under the same seeds must give the same batches."""

import os
from collections import Counter
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

from torch.utils.data import get_worker_info

from autotune.dataset import handles
from autotune.dataset.digest import Digest, digest
from autotune.dataset.fetching import Fetch, Fetching
from autotune.dataset.generators import all_generators, global_generators
from autotune.findings.finding import Finding
from autotune.search.checks import epochs
from autotune.search.checks.rehearsal import Notes, Stage, Witness, entropy_seeded, other_data, seed_all, shortened
from autotune.tuning.settings import Settings

_BATCHES = 4  # two for each worker
# Each worker loads one batch this many times unseeded, to show whether its generators are its own.
_FREE_LOADS = 3


@dataclass
class _Run:
    """Two rehearsed epochs under one setting."""

    passes: list[list[Digest]] = field(default_factory=list)
    free: dict[int, list[tuple[Digest, Notes]]] = field(default_factory=dict)  # the unseeded loads, by worker
    shared: list[str] = field(default_factory=list)
    overwrites: set[tuple[str, int, int, str]] = field(default_factory=set)  # file, worker, epoch and ticket


class _Seeded:
    """An instrument whose tickets are (seed, ticket); a seed of None leaves the generators alone."""

    def __init__(self, witness: Witness) -> None:
        self._witness = witness

    def __call__(self, fetching: Fetching) -> Fetch:
        load = fetching.start()

        def fetch(order: tuple[int | None, Any]) -> tuple[Any, Notes]:
            seed, ticket = order
            if seed is not None:
                seed_all(all_generators(fetching), seed)
            if files := get_worker_info() and handles.rewritten_files():
                files.written = set()
            with entropy_seeded(seed is not None):
                batch = load(ticket)
            notes = self._witness.notes(fetching)
            if files:
                notes.overwrote = frozenset(files.written or ()) - {os.devnull}
            if seed is None:
                notes.generators = {one.name: one.mark() for one in all_generators(fetching)}
            return batch, notes

        return fetch


class IndexedCheck:
    """The comparisons for a map-style dataset, in workers and without. Its threads are left to the checked feed."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._fetching = stage.recipe.fetching
        self._tickets = list(islice(cycle(islice(stage.recipe.tickets, _BATCHES)), _BATCHES))
        self._are_whole = not self._fetching.batched
        self._references: dict[Settings, list[_Run]] = {}
        self.draws_randomly = False  # the engine keeps such a dataset from threads
        self.epoch_batches = None
        self.own_counters: set[str] = set()
        self.unchecked: list[str] = []

    def check_alone(self, settings: Settings) -> Finding | None:
        """Return a fault that needs no other setting to show."""
        if not settings.processes:
            return None
        run = self._reference(_with_company(settings), 0)
        if run.shared and settings.processes > 1:
            return Finding("shared_handle", handle=run.shared[0])
        if settings.processes > 1 and (path := _scratch_file(run)):  # no fault if it is never read back
            self.unchecked.append(f"Your own workers all overwrite {path}. If they read it back, samples get mixed up.")
        if (settings.processes > 1 or not settings.persistent_workers) and (veto := _copied_generator(run)):
            return veto
        if settings.persistent_workers and not _changes(run) and epochs.epoch_setter(self._fetching):
            restarting = settings.updated(persistent_workers=False)
            if _changes(self._reference(_with_company(restarting), 0)):
                return self._other_epochs(settings)
        return None

    def compare(self, settings: Settings, reference: Settings) -> Finding | None:
        settings = _with_company(settings)
        expected = self._reference(reference, 0)
        run = self._run(settings)
        if run.shared:
            return Finding("shared_handle", handle=run.shared[0])
        if veto := _copied_generator(run):
            return veto
        if (path := _scratch_file(run)) and reference.processes < 2:
            return Finding("shared_scratch_file", path=path)
        if run.passes == expected.passes:
            return None
        random_fields = _differing(expected, self._reference(reference, 1), range(2))
        if _differing(expected, run, range(2)) - random_fields:
            # A missed epoch gives the same wrong data every time. A race does not, and any workers may lose it.
            if settings.processes and _differing(run, self._run(settings), range(2)) - random_fields:
                return Finding("differs_in_workers")
            if not _differing(expected, run, range(1)) - random_fields:
                return self._other_epochs(settings)
            return other_data(settings)
        if random_fields:
            self.unchecked.append(
                "Some fields are random in a way that no seed controls; only the others were compared."
            )
        return None

    def _other_epochs(self, settings: Settings) -> Finding:
        if settings.persistent_workers:
            return Finding("frozen_epoch", change=epochs.epoch_setter(self._fetching) or "a change between epochs")
        return Finding("counts_its_epochs")

    def _reference(self, settings: Settings, number: int) -> _Run:
        runs = self._references.setdefault(settings, [])
        while len(runs) <= number:
            try:
                runs.append(self._run(settings))
            except Exception:  # a collate function may insist on whole batches; any other error will come again
                if self._are_whole or any(self._references.values()):
                    raise
                self._are_whole = True
        return runs[number]

    def _run(self, settings: Settings) -> _Run:
        settings = settings.updated(num_workers=min(settings.num_workers, 2), prefetch_factor=2)
        fetching, run = self._fetching, _Run()
        chosen = self._tickets if self._are_whole else list(map(shortened, self._tickets))
        seeded: list[tuple[int | None, Any]] = list(enumerate(chosen, 1))
        free: list[tuple[int | None, Any]] = [(None, ticket) for ticket in chosen[:1]]
        free *= _FREE_LOADS * settings.processes
        tickets: list[Any] = []
        with self._stage.untouched(by_workers=bool(settings.processes)):
            witness = Witness(fetching)
            with self._stage.feed(settings, _Seeded(witness), tickets=tickets) as feed:
                # The second epoch is rotated, so that its samples meet other workers, as under shuffling.
                for epoch, orders in enumerate([free + seeded, seeded[1:] + seeded[:1]]):
                    tickets[:] = orders
                    epochs.set_epoch(fetching, epoch)
                    feed.start_epoch()
                    digests = {}
                    for seed, ticket in orders:
                        batch, notes = feed.take()
                        self._stage.progress()
                        if settings.processes:
                            run.shared += notes.shared + witness.moved_files()
                        run.overwrites |= {(path, notes.worker, epoch, repr(ticket)) for path in notes.overwrote}
                        if seed is None:
                            run.free.setdefault(notes.worker, []).append((digest(batch), notes))
                        else:
                            digests[seed] = digest(batch)
                        if run.shared:  # what follows may be garbage that crashes a decoder
                            return run
                    run.passes.append([digests[seed] for seed in sorted(digests)])
        return run


def _with_company(settings: Settings) -> Settings:
    """Return them with two workers, if they have any: two show every kind of sharing."""
    return settings.updated(num_workers=min(2, 2 * settings.num_workers))


def _scratch_file(run: _Run) -> str | None:
    """Return a file that several workers overwrite for different batches. They rarely collide in a rehearsal."""
    batches = Counter(write[:3] for write in run.overwrites)
    writers = Counter(path for path, _ in {write[:2] for write in run.overwrites})
    return min((path for (path, _, _), count in batches.items() if count > 1 and writers[path] > 1), default=None)


def _changes(run: _Run) -> bool:
    return len(run.passes) == 2 and run.passes[0] != run.passes[1]


def _differing(one: _Run, other: _Run, passes: range) -> set[str]:
    return {
        name
        for number in passes
        if number < min(len(one.passes), len(other.passes))
        for mine, theirs in zip(one.passes[number], other.passes[number], strict=True)
        for name in mine.keys() | theirs.keys()
        if mine.get(name) != theirs.get(name)
    }


def _copied_generator(run: _Run) -> Finding | None:
    """A generator is copied if it moves on from load to load, and stands at the same place in both workers."""
    if len(run.free) < 2 or run.shared:
        return None
    first, second = run.free[0], run.free[1]
    for name in first[-1][1].generators:
        states, others = ([notes.generators.get(name) for _, notes in loads] for loads in (first, second))
        if states == others and len(set(states)) == len(states):
            if any(one.name == name for one in global_generators()):
                return Finding("copied_seed", name=name)
            return Finding("copied_generator", name=name)
    for name in first[-1][0]:
        mine, theirs = ([fields.get(name) for fields, _ in loads] for loads in (first, second))
        drawn_from = [one for one, state in first[-1][1].generators.items() if state != first[0][1].generators.get(one)]
        if mine == theirs and len(set(mine)) == len(mine) and not drawn_from:
            return Finding("copied_state")
    return None
