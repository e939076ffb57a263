"""The checked feed of a stream's stages. Its tickets are the calls that the real stream makes."""

import io
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from autotune.dataset.fetching import Fetching, Ticket
from autotune.dataset.generators import global_generators
from autotune.dataset.handles import read_offsets
from autotune.findings.finding import Finding
from autotune.guess.checking import why_no_workers
from autotune.guess.draws import TrainerDraws
from autotune.guess.evidence import Evidence
from autotune.guess.feed import CheckedFeed
from autotune.guess.misses import Miss
from autotune.guess.own import InTrainer
from autotune.guess.probation import Observation
from autotune.guess.sandbox.weights import weights_in
from autotune.guess.state.baseline import MOST_COPIED_BYTES, Baseline
from autotune.guess.stream.calls import Call, Outcome, Snapshot
from autotune.guess.stream.checking import StageChecker
from autotune.guess.stream.guessers import StageGuessers, run_length
from autotune.guess.stream.stage import StageGroup, StageReach
from autotune.guess.stream.worker import Source
from autotune.loading.counters import Loaded, load_untimed, raise_error_of
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.loading.state import LoaderState
from autotune.tuning.cost import Cost
from autotune.tuning.settings import Settings


@dataclass
class StageEvidence(Evidence):
    """What is known of a group of stages. What counts batches elsewhere counts calls here."""

    is_exact: bool = True
    streams_batches: int = 0
    guessed_batches: int = 0  # of those, with no wrong guess
    calls: Counter[int] = field(default_factory=Counter)  # of each stage
    due: int = 0  # the stage that was last called
    drawn_from: set[str] = field(default_factory=set)
    stand_ins: dict[int, Snapshot] = field(default_factory=dict)  # a result of each that has been rehearsed
    requests: dict[int, list[bytes]] = field(default_factory=dict)  # of the last call of each that was observed

    @property
    def earlier_loads(self) -> int:
        return self.calls[self.due]

    def learn_from(self, guess: Loaded) -> None:
        super().learn_from(guess)
        self.drawn_from |= guess.drew

    def rehearse_again(self) -> None:
        super().rehearse_again()
        del self.stand_ins[self.due]


@dataclass
class _Due:
    """Stages as a dataset, whose one sample is the result of the call that is due."""

    group: StageGroup
    call: Call | None = None
    made: Loaded | None = None  # so that it is never made twice, whatever fails around it

    def __getitem__(self, _ticket: Ticket) -> Any:
        assert self.call is not None
        if self.made is None:
            self.made = load_untimed(self.group.run, 0, self.call)
        if self.made.error is not None:
            raise self.made.error
        return self.made.batch


class StageFeed(CheckedFeed):
    """For one epoch. Its numbers are those of the stream's batches, between which alone a stream can be forked."""

    _evidence: StageEvidence
    _own: "_Calls"
    _checker: StageChecker

    def __init__(
        self,
        group: StageGroup,
        fetcher: Any,
        batch_size: int,
        state: LoaderState,
        evidence: StageEvidence,
        guarded: Any,
    ) -> None:
        self._due = _Due(group)
        recipe = Recipe(
            Fetching(self._due, False, lambda result: result, False), (), None, torch.Generator(), None, None, 0, True
        )
        parts = recipe, Plan(Settings(), Settings(), start_method="fork"), state, evidence, guarded
        super().__init__(*parts)
        self.group = group
        self.calls = 0
        self._has_failed = self._had_guessers = False
        self.guessed = Cost()  # in workers, until the reader resets it
        self._own = _Calls(*parts)
        self._fetcher, self._batch_size = fetcher, batch_size
        self.start_epoch()

    def retune(self, settings: Settings) -> None:
        """Each worker has its share of the calls from its start, and one alone can draw in turn."""
        if self._evidence.drawn_from and settings.processes > 1:
            settings = settings.updated(num_workers=1)
        if settings.processes != self.settings.processes:
            self._stop_guessing()
        self.settings = settings

    def begin_batch(self) -> None:
        self._own.number += 1
        self._evidence.streams_batches += 1
        if self._guessers:
            self._checker.look_into_natives(True)
        self.send_ahead()
        self._had_guessers = self._guessers is not None

    def end_batch(self) -> None:
        self._evidence.guessed_batches += self._had_guessers and self._guessers is not None
        self.retune(self.settings)
        self.send_ahead()

    def send_ahead(self) -> None:
        """Only between two batches."""
        with self._minding_misses():
            if self._guessers is None and self._evidence.rehearsed and self._may_guess():
                self._start_guessing()
            if isinstance(self._guessers, StageGuessers):
                self._guessers.send_ahead(self.settings, sum(self._calls_a_batch))

    @property
    def _calls_a_batch(self) -> list[int]:
        """Of each stage."""
        calls, batches = self._evidence.calls, max(1, self._evidence.streams_batches)
        return [max(1, math.ceil(calls[number] / batches)) for number in range(len(self.group))]

    def has_missed_twice_within(self, batches: int) -> bool:
        missed_at = self._evidence.missed_at
        return len(missed_at) > 1 and missed_at[-1] - missed_at[-2] <= batches * sum(self._calls_a_batch)

    def answer(self, call: Call) -> Any:
        self.calls += 1
        self._due.call, self._is_guessed = call, False
        self._evidence.due = call.stage
        try:
            result = self._guess_or_make()
        finally:
            self._evidence.calls[call.stage] += 1
            self._due.call = self._due.made = None
        if not self._is_guessed:
            return result
        for one in self._own.draws.generators:
            if one.name in result.states:
                one.put(result.states[one.name])
        return call.repeat(result)

    def _guess_or_make(self) -> Any:
        if not self._has_failed:
            try:
                return self._take()
            except Exception as error:
                made = self._due.made
                is_of_a_handler = self._is_guessed and not made  # to which the guess's output went
                if is_of_a_handler or (made and made.error is error):
                    raise
                self._has_failed = True
                self._own.guarded(raise_error_of, Loaded(0, error=error))
        return self._due[None]

    def _wants_guesses(self) -> bool:
        is_rehearsed = self._evidence.due in self._evidence.stand_ins
        return self._may_guess() and (self._guessers is not None or not is_rehearsed)

    def _may_guess(self) -> bool:
        return super()._wants_guesses() and "workers" not in self._evidence.limits

    def _guessed_or_real(self, ticket: Ticket) -> Loaded:
        loaded = super()._guessed_or_real(ticket)
        if self._is_guessed:
            self._due.made = loaded
        return loaded

    def _checked_guess(self, ticket: Ticket) -> Loaded | None:
        guessers, checker = self._guessers, self._checker
        assert isinstance(guessers, StageGuessers)
        if finding := checker.why_stale():
            raise Miss(finding)
        checker.look_into_natives(False)
        if len(self.group.classes) != self._known[-1]:  # nothing watches the new one's attributes
            raise Miss(None)
        if guessers.is_running_low:
            guessers.send_ahead(self.settings, sum(self._calls_a_batch))
        guess = self._checked(guessers, ticket)
        self._is_guessed = guess is not None and guess.finding is None
        return guess

    def _start_guessing(self) -> None:
        own, evidence = self._own, self._evidence
        reach = StageReach(self.group.roots, evidence.recording)
        ignored = set() if evidence.uses_weights else weights_in(reach)
        baseline = Baseline(reach, MOST_COPIED_BYTES, is_for_forks=True, ignored=ignored)
        if finding := why_no_workers(baseline, is_forked=True) or _why_position_matters(reach):
            raise Miss(finding, is_final=True)
        own.draws.generators = global_generators() + reach.generators
        states = [one.get() for one in global_generators()]
        length = run_length(self._calls_a_batch, evidence.slowest_load_seconds)
        source = Source(
            *(self.group, self._fetcher, self._batch_size, length, self._due.call),
            *(evidence.stand_ins, frozenset(evidence.drawn_from), states, read_offsets()),
        )
        self._checker = StageChecker(own, baseline)
        self._guessers = StageGuessers(own, baseline, own.number, self._standby, source=source)
        self._known = self._knowledge()

    def _rehearse(self, ticket: Ticket) -> Loaded:
        assert self._due.call is not None
        self._own.guarded(self._due.call.remember)
        return super()._rehearse(ticket)

    def _judge_rehearsal(self, real: Loaded) -> None:
        own, evidence = self._own, self._evidence
        assert self._due.call is not None
        outcome = self._due.call.outcome(real.batch) or Outcome(None)
        outcome.states = {one.name: one.get() for one in own.draws.generators if one.name in evidence.drawn_from}
        self._checker.is_rehearsal = True
        super()._judge_rehearsal(replace(real, batch=outcome))
        if evidence.rehearsed:
            evidence.stand_ins[evidence.due] = Snapshot.of(real.batch if outcome.refers_back else outcome.result)
        if len(evidence.stand_ins) < len(self.group):
            evidence.rehearsed.clear()

    def _knowledge(self) -> tuple[int, ...]:
        return *super()._knowledge(), len(self._evidence.drawn_from), len(self.group.classes)

    def _count(self, loaded: Loaded) -> None:
        super()._count(loaded)
        self._evidence.drawn_from |= loaded.drew
        if self._is_guessed:
            cost = Cost(loaded.seconds, loaded.cpu_seconds, queued_seconds=loaded.queued_seconds)
            self.guessed = self.guessed.plus(cost)

    def _on_miss(self, miss: Miss) -> None:
        if miss.finding and miss.finding.kind in ("sampler_unforeseen", "fork_deadlocks", "worker_hung"):
            miss = Miss(Finding("stream_unforeseen"), is_final=miss.finding.kind == "worker_hung")
        super()._on_miss(miss)


def _why_position_matters(reach: StageReach) -> Finding | None:
    """The stream may read on from where the stage has left a file."""
    for path, handle in reach.handles.items():
        if isinstance(handle, io.IOBase) and not handle.closed and handle.readable():
            return Finding("holds_a_position", path=path)
    return None


class _PlainDraws(TrainerDraws):
    """Nothing is seeded, and a guess brings its generators' states along."""

    def move_on(self, drew: frozenset[str]) -> None:
        pass


class _Calls(InTrainer):
    """Makes the call that is due for real."""

    evidence: StageEvidence

    def start_epoch(self) -> None:
        super().start_epoch()
        self.draws = _PlainDraws(global_generators())

    def advance(self) -> Ticket:
        return self.recipe.fetching.dataset.call.ticket

    def _find_generators(self) -> None:
        """They come with each walk that is made anyway."""

    def _observe(self, is_recorded: bool) -> Observation:
        self._reach = StageReach(self.recipe.fetching.dataset.group.roots, self.evidence.recording)
        self.draws.generators = global_generators() + self._reach.generators
        return super()._observe(is_recorded)

    def _load_observed(self, ticket: Ticket, observation: Observation) -> Loaded:
        loaded, evidence = super()._load_observed(ticket, observation), self.evidence
        # Each answer to the same request may use an item up.
        if observation.requests and observation.requests in evidence.requests.values():
            evidence.hold(Finding("loading_has_effect", what="asks a server for the next item"), ["workers"])
        evidence.requests[evidence.due] = observation.requests
        return loaded
