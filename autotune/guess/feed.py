"""Epochs of batches under settings that can change at any time. Each is the plain run's, or a guess that passed."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from autotune.dataset.fetching import Ticket
from autotune.findings.finding import Finding
from autotune.guess import misses, rehearsal, stock
from autotune.guess.checking import Checker, failure_of, why_no_workers
from autotune.guess.delivery import Delivery
from autotune.guess.evidence import Evidence, Place
from autotune.guess.guessers import Guessers, GuessersStandby, start_method_for_guessers
from autotune.guess.misses import Miss
from autotune.guess.own import InTrainer
from autotune.guess.own_workers import InOwnWorkers
from autotune.guess.probation import MOST_BYTES_FOR_A_THREAD, look_at_batch
from autotune.guess.sampler_watch import SamplerWatch
from autotune.guess.sandbox.weights import weights_in
from autotune.guess.shelf import Kept, Shelf
from autotune.guess.state.baseline import MOST_COPIED_BYTES, Baseline
from autotune.guess.state.reach import Reach
from autotune.guess.thread import is_fit_for_a_thread
from autotune.loading.counters import Loaded
from autotune.loading.indices import is_harmless_to_copy
from autotune.loading.main_guard import unguarded_script
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.loading.state import LoaderState
from autotune.tuning.settings import Settings


class CheckedFeed(Delivery):
    """A batch whose guess is wrong is loaded as the user set it up, and the guessers start anew from that state."""

    shelf: Shelf | None = None  # where workers may wait for the next epoch

    def __init__(
        self, recipe: Recipe, plan: Plan, state: LoaderState, evidence: Evidence, guarded: Callable[..., Any]
    ) -> None:
        super().__init__(recipe, plan, state, evidence, guarded)
        self._standby = evidence.standby = GuessersStandby.shared()
        self._guessers: Guessers | None = None
        self._sampler_watch: SamplerWatch | None = None
        self._kept: Kept | None = None  # just taken from the shelf
        self._new_places: set[Place] = set()  # that the last guess came to, and no rehearsal has

    def start_epoch(self) -> None:
        self._stop_guessing()
        if self.settings.family != "queue":
            self._standby.dismiss_loading_threads()
        self._evidence.is_exact |= torch.are_deterministic_algorithms_enabled()
        self._has_ended, self._resumes_at = False, 0
        if isinstance(own := self._own, InTrainer):
            own.start_epoch()
            return
        own.start_epoch(partial(own.guarded, self._find_unused_workers))
        if self._kept:
            self._go_on_with(self._kept)
        if not self._wants_guesses():
            own.send(self.settings)

    def _find_unused_workers(self) -> InTrainer | InOwnWorkers | None:
        if self.shelf and self._keeps_stand_ins(self.settings):
            self._kept = self.shelf.take(self._own)
        if self._kept is None:
            return None
        return self._kept.own

    def _keeps_stand_ins(self, settings: Settings) -> bool:
        """Whether they are to do all the loading, in place of workers that the user's loader starts each epoch."""
        is_wanted = settings.persistent_workers and not self.plan.original.persistent_workers
        if not (is_wanted and self.shelf and isinstance(self._own, InOwnWorkers)):
            return False
        return self.shelf.is_of_use and self._own.method == "fork"

    def retune(self, settings: Settings) -> None:
        """From the next batch on."""
        if settings.family != self.settings.family:
            self._stop_guessing()
            self._standby.dismiss_loading_threads()
        self.settings, self._resumes_at = settings, 0

    def is_ready_for(self, settings: Settings) -> bool:
        """If not, it gets ready while the job goes on. Spawned workers first spend seconds on imports."""
        if self._own.method == "fork" or not settings.processes or not self._needs_guessers(settings):
            return True
        if isinstance(self._own, InTrainer) and unguarded_script():
            return True
        running = self.settings.processes if self._guessers else 0
        return self._standby.warm_up(start_method_for_guessers(self._own), settings.processes - running)

    def _mind_the_sampler(self) -> None:
        """Once, from one ticket to the next. Ours advances when the plain run's does, and torch's would run ahead."""
        watch, self._sampler_watch = self._sampler_watch, None
        if watch:
            stock.note(self._evidence, watch.after_a_ticket())
        elif not (self.plan.original.processes or is_harmless_to_copy(self.recipe.tickets)):
            self._sampler_watch = SamplerWatch(self.recipe.tickets)

    def _load(self, ticket: Ticket) -> Loaded:
        if self._evidence.is_on_probation:
            self._own.guarded(self._mind_the_sampler)
        if self._wants_guesses():
            loaded = self._guessed_or_real(ticket)
        else:
            self._stop_guessing()
            loaded = self._real(ticket, is_observed=self._evidence.is_on_probation)
        if loaded.error is not None and self.plan.original.processes and isinstance(self._own, InTrainer):
            return self._from_own_workers(ticket, loaded)
        return loaded

    def _from_own_workers(self, ticket: Ticket, failed: Loaded) -> Loaded:
        """Give back the workers that a profile took away. The dataset may count on being in one."""
        self._stop_guessing()
        earlier, self.settings = self._own, self.plan.original
        self.plan = replace(self.plan, settings=self.settings, unchecked=None)
        self._own = InOwnWorkers(self.recipe, self.plan, self.state, self._evidence, earlier.guarded)
        self._own.take_over(earlier)
        self._evidence.needs_own_workers = True
        self.state.on_setback(failure_of(failed))
        return self._real(ticket, is_observed=False)

    def _needs_guessers(self, settings: Settings) -> bool:
        own = self.plan.real
        if not own.processes:
            return settings.batches_ahead > 0
        is_as_own = (settings.num_workers, settings.prefetch_factor) == (own.num_workers, own.prefetch_factor)
        is_as_own &= settings.cap_native_threads == own.cap_native_threads
        return not is_as_own or self._keeps_stand_ins(settings)

    def _wants_guesses(self) -> bool:
        is_paused = self._evidence.is_on_probation or self._own.number + 1 < self._resumes_at
        return self._needs_guessers(self.settings) and not is_paused

    def _real(self, ticket: Ticket, *, is_observed: bool, is_recorded: bool = True) -> Loaded:
        own = self._own
        if isinstance(own, InOwnWorkers):
            loaded = own.load(self.settings, own.number if self._wants_guesses() else math.inf)
        else:
            loaded = own.load(ticket, is_observed=is_observed, is_recorded=is_recorded)
        if loaded.error is not None:
            self._evidence.note_real_error()
        elif self._evidence.is_on_probation:
            own.guarded(look_at_batch, loaded.batch, self._evidence, self.plan.device)
        return loaded

    @property
    def _lacks_recording(self) -> bool:
        """The user's own workers load where no probation sees it, but a later epoch must know all that they read."""
        return not self._evidence.recording.codes and self._keeps_stand_ins(self.settings)

    @property
    def _needs_rehearsal(self) -> bool:
        is_rehearsed = self.settings.cap_native_threads in self._evidence.rehearsed
        return self.settings.processes > 0 and (self._lacks_recording or not is_rehearsed)

    def _guessed_or_real(self, ticket: Ticket) -> Loaded:
        if self._needs_rehearsal:
            return self._rehearse(ticket)
        guess, self._new_places = None, set()
        with self._minding_misses():
            guess = self._checked_guess(ticket)
        if self._new_places:
            real = self._rehearse(ticket)
            if self._evidence.rehearsed:
                self._evidence.rehearsed_places |= self._new_places
            return real
        if guess and guess.finding:
            return self._real_after_failure(ticket, guess)
        if guess:
            self._checker.replay_output(guess)
            return guess
        return self._real(ticket, is_observed=True)

    def _real_after_failure(self, ticket: Ticket, guess: Loaded) -> Loaded:
        """If the plain run fails too, the workers were right, and go on for a loop that catches the error."""
        real = self._real(ticket, is_observed=False)
        with self._minding_misses():
            if real.error is None:
                raise Miss(guess.finding)
            self._checker.note_as_done(guess)
        return real

    def _checked_guess(self, ticket: Ticket) -> Loaded | None:
        """None if the user's own workers already have this batch, or if it must be rehearsed."""
        own, settings = self._own, self.settings
        if self._guessers is None:
            self._resume_guessing()
        elif finding := self._checker.why_stale():
            raise Miss(finding)
        assert self._guessers is not None
        if settings.processes > self._guessers.most_workers > 0:
            self._mind_own_workers_state()
        self._guessers.top_up(settings, ticket)
        if own.number < self._guessers.first:
            return None
        return self._checked(self._guessers, ticket)

    def _checked(self, guessers: Guessers, ticket: Ticket) -> Loaded | None:
        """Accept their next guess, or raise Miss. One that has only failed is returned with its finding."""
        guess = guessers.pop()
        if guess.report and (new := guess.report.places - self._evidence.rehearsed_places):
            if not misses.may_learn_more(self._evidence):
                raise Miss(guess.finding, is_final=True)
            self._new_places = new  # only loading this batch again shows whether it reads on
            self._evidence.rehearse_again()
            return None
        self._evidence.learn_from(guess)
        if finding := self._checker.why_wrong(guess, ticket, is_in_turn=guessers.most_workers <= 1):
            raise Miss(finding)
        if guess.finding is None:
            self._checker.accept(guess)
        return guess

    def _resume_guessing(self) -> None:
        """Start, with the last epoch's workers if they still fit."""
        own = self._own
        if self.shelf and isinstance(own, InTrainer) and self.settings.processes and (kept := self.shelf.take(own)):
            self._go_on_with(kept)
        else:
            self._start_guessing()

    def _go_on_with(self, kept: Kept) -> None:
        own, self._checker, self._kept = self._own, kept.checker, None
        self._checker.go_on_with(own)
        self._guessers = Guessers(own, kept.guessers.baseline, max(0, own.number), self._standby)
        self._guessers.take_over(kept.guessers)
        self._known = self._knowledge()

    def _start_guessing(self) -> None:
        own = self._own
        if isinstance(own, InOwnWorkers):
            self._mind_own_workers_state()
            assert own.baseline is not None
            baseline, first = own.baseline, own.relieve()
        else:
            baseline, first = self._baseline_now(own), own.number
        if self.settings.processes and (finding := why_no_workers(baseline, is_forked=own.method == "fork")):
            raise Miss(finding, is_final=True)
        self._checker = Checker(own, baseline)
        self._guessers, self._known = Guessers(own, baseline, first, self._standby), self._knowledge()

    def _baseline_now(self, own: InTrainer) -> Baseline:
        if not self.settings.processes:
            reach = Reach(self.recipe.fetching.roots, self._evidence.recording)
            baseline = Baseline(reach, MOST_BYTES_FOR_A_THREAD)
            is_checkable = not (baseline.unwatched or baseline.weight_under_autocast())
            if not (is_checkable and own.indices.is_harmless and is_fit_for_a_thread(reach, self._evidence.harmless)):
                raise Miss(None, is_final=True)
            return baseline
        if own.method != "fork" and (script := unguarded_script()):
            raise Miss(Finding("script_would_run_again", script=script, method=own.method), is_final=True)
        with self.state.starting_workers():  # a long walk may be most of what a start costs
            reach = Reach(self.recipe.fetching.roots, self._evidence.recording)
            ignored = set() if self._evidence.uses_weights else weights_in(reach)
            return Baseline(reach, MOST_COPIED_BYTES, is_for_forks=own.method == "fork", ignored=ignored)

    def _mind_own_workers_state(self) -> None:
        """A worker that starts now must get the dataset that the user's own have."""
        if not isinstance(own := self._own, InOwnWorkers):
            return
        if own.baseline is None or not self.recipe.in_order:
            raise Miss(None, is_final=True)
        if path := own.changed_since_start():
            raise Miss(Finding("newer_than_workers", path=path), is_final=True)

    def _rehearse(self, ticket: Ticket) -> Loaded:
        """Return the real batch."""
        own, is_begun = self._own, False
        self._stop_guessing()
        with self._minding_misses():
            self._start_guessing()
            assert self._guessers is not None
            self._guessers.first = own.number
            self._guessers.rehearse(self.settings, ticket, is_recorded=self._lacks_recording)
            is_begun = True
        if isinstance(own, InOwnWorkers):
            own.send(self.settings)  # so that they do not idle meanwhile
        real = self._real(ticket, is_observed=True, is_recorded=False)
        with self._minding_misses():
            if is_begun and real.error is None:
                if isinstance(own, InOwnWorkers):  # its copy to a device may still be under way
                    own.finisher.hand_to_trainer(real.batch, own.plan.original)
                self._judge_rehearsal(real)
            self._stop_guessing()
        return real

    def _judge_rehearsal(self, real: Loaded) -> None:
        assert self._guessers is not None
        rehearsal.judge(self._own, self._guessers, self._checker, real, self._has_learnt)

    def _has_learnt(self) -> bool:
        """Whether guessers that started now would watch more than these do."""
        return self._knowledge() != self._known

    def _knowledge(self) -> tuple[int, ...]:
        evidence = self._evidence
        return len(evidence.assigned), len(evidence.local), len(evidence.recording.codes), len(evidence.late_imports)

    @contextlib.contextmanager
    def _minding_misses(self) -> Iterator[None]:
        """Around guessing, in which no code of the user's runs for real. Any error there is a miss."""
        try:
            yield
        except Miss as miss:
            self._on_miss(miss)
        except Exception as error:
            self._on_miss(Miss(Finding("own_error", error=f"{type(error).__name__}: {error}")))

    def _on_miss(self, miss: Miss) -> None:
        guessers, number = self._guessers, self._own.number
        generator = miss.finding and miss.finding.detail("generator")
        is_new_generator = bool(generator) and generator not in self.state.drawn_from | self._evidence.unforeseen
        if generator:
            self._evidence.unforeseen.add(generator)
        attempt = misses.Attempt(
            has_processes=self.settings.processes > 0,
            has_own_workers=isinstance(self._own, InOwnWorkers),
            workers=guessers.most_workers if guessers else 0,
            delivered=number - guessers.first if guessers else 0,
            has_learnt=is_new_generator or (guessers is not None and self._has_learnt()),
        )
        self._stop_guessing()
        if (pause := misses.batches_to_pause(miss, attempt, self._evidence)) is not None:
            self._resumes_at = number + 2 + pause
            return
        real = self.plan.real
        self.settings = real.updated(pin_memory=self.settings.pin_memory and real.pin_memory)
        self.state.on_setback(miss.finding)

    def _stop_guessing(self, *, may_keep: bool = False) -> None:
        guessers, self._guessers = self._guessers, None
        if guessers:
            if not (may_keep and self._own.guarded(self._shelve, guessers)):
                guessers.close()
            del self._checker
            if self._own.number - guessers.first >= misses.LEAST_USEFUL_BATCHES + guessers.most_workers:
                self._evidence.note_useful_start()

    def _shelve(self, guessers: Guessers) -> bool:
        may_stay = isinstance(self._own, InTrainer) or self._keeps_stand_ins(self.settings)
        if self.shelf and may_stay and self.settings.processes and not self._has_learnt():
            return self.shelf.offer(guessers, self._own, self._checker)
        return False

    def _stop_working_ahead(self) -> None:
        if self._has_ended and self._evidence.batches == self._own.number + 1:
            self._evidence.end_first_epoch()
        self._stop_guessing(may_keep=True)
