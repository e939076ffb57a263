"""The second stage: finding the fastest safe setting of each answer, in few trials."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from autotune.search.study.advisor import Advisor
from autotune.search.study.caching import cached_candidates
from autotune.search.study.space import Space
from autotune.search.study.study import Study
from autotune.search.study.timer import SCREEN_SECONDS
from autotune.search.study.trials import Trials
from autotune.tuning.settings import Settings

# Single windows differ by about this much by chance.
_NOISE = 1.03
# The rates are rough, so an answer is given up only if it loses even when they are this wrong in its favour.
_OPTIMISM = 0.9
_DEAR_HAND_OVER = 1.1
# Long enough to meet, five times in six, a slow batch that comes once in thirty.
_RECHECK_SECONDS, _RECHECK_BATCHES = 1.2, 60
# An answer is done once a proposer has brought nothing in so many trials running. Alone, Optuna has no seeds to go by.
_PATIENCE = {"policy": 3, "optuna": 1}
_PATIENCE_ALONE = 8
_MOST_TRIALS = 25
_MOST_ASKED = 40  # of each study: proposals that are repeats, or may not run, cost no time

Proposal = tuple[str, Settings | None]  # who, and what, unless Optuna is to choose


class _Enough(Exception):
    """Exploring has used up its trials or its time."""


class Explorer:
    """The trials of both answers, `loader` and `pipeline`, which share one budget."""

    def __init__(self, trials: Trials, until: Callable[[], float]) -> None:
        self._trials, self._until = trials, until
        self._timer, self._rates, self._period = trials.timer, trials.timer.rates, trials.timer.standing
        self._space = Space(trials)
        self._count = 0
        self._has_rechecked = self.ran_out_of_time = False

    def run(self) -> None:
        answers = [self._search(stock=True)]
        if len(self._space.families) > 1:
            answers.append(self._search(stock=False))
        with contextlib.suppress(_Enough):
            # Each answer's best guess comes first, so that a short budget still finds most of the gain.
            for answer in answers:
                next(answer, None)
            for settings in cached_candidates(self._trials, self._space):
                if not self._is_at_ceiling(self._best(stock=False)) or settings.batches_ahead == 0:
                    self._measure("cache", settings)
            # Where torch's hand-over is the limit, trials of its workers are slow, and would use up the budget.
            if len(answers) > 1 and self._floor(stock=False) * _DEAR_HAND_OVER < self._floor(stock=True):
                answers.reverse()
            for answer in answers:
                list(answer)

    def _search(self, *, stock: bool) -> Iterator[None]:
        """Time one setting after another, and yield after each."""
        trials = self._trials
        study = Study(self._space, trials.options.seed, stock=stock, may_pin=trials.vetting.may_pin)
        for settings in trials.timed():
            if (settings.stock == stock and not settings.cache_ram_gb) or settings == trials.baseline:
                study.run(self._timer.period, settings)
        fruitless = dict.fromkeys(trials.options.proposers, 0)
        for proposer, seeded in self._proposals(fruitless, stock=stock):
            before, count = self._period(self._best(stock=stock)), self._count
            study.run(partial(self._measure, proposer), seeded)
            if self._count == count:
                continue
            has_paid = self._period(self._best(stock=stock)) * _NOISE < before
            if proposer in fruitless:
                fruitless[proposer] = 0 if has_paid else fruitless[proposer] + 1
            yield

    def _proposals(self, fruitless: dict[str, int], *, stock: bool) -> Iterator[Proposal]:
        """Let the policy lead while its ideas pay, and take turns with Optuna when they don't."""
        advisor = Advisor(self._trials, self._space, stock=stock)
        for asked in range(_MOST_ASKED):
            if not stock and "policy" in fruitless and asked < 2:
                yield from self._queue(is_first=asked == 0)
            if not self._has_room(stock=stock):
                break
            ready = [one for one in fruitless if fruitless[one] < self._patience(one)]
            is_policys_turn = min(ready, key=fruitless.__getitem__, default=None) == "policy"
            if is_policys_turn and (idea := self._idea_of(advisor, stock=stock)):
                yield "policy", idea
            elif "optuna" in ready:
                yield "optuna", None
            else:
                break
        if stock and "policy" in fruitless:
            yield from self._short_of_the_peak()
            yield from self._if_promising(self._space.setting("stock", 0), _NOISE)
            if preset := self._trials.options.suggested:
                workers, prefetch = preset.num_workers, preset.prefetch_factor or 2
                yield from self._if_promising(self._space.setting("stock", workers, prefetch), _NOISE)
        yield from (("pinning", one) for one in self._other_pinning(stock=stock))

    def _patience(self, proposer: str) -> int:
        if "policy" not in self._trials.options.proposers:
            return _PATIENCE_ALONE
        has_a_peak = self._rates.is_crowded or self._rates.has_outliers
        return _PATIENCE[proposer] + (proposer == "optuna" and has_a_peak)

    def _idea_of(self, advisor: Advisor, *, stock: bool) -> Settings | None:
        members = [one for one in self._trials.timed() if one.stock == stock and not one.cache_ram_gb]
        present = min(members or [self._best(stock=True)], key=self._period)
        # The user's own settings may call for another kind of loader, and a first trial that lost shows why.
        if stock and present == self._trials.baseline:
            starts = members
        elif stock:
            starts = [present]
        elif members:
            starts = [present, self._trials.baseline]
        else:
            starts = [self._trials.baseline, present]
        return next(filter(None, map(advisor.next_after, starts)), None)

    def _queue(self, *, is_first: bool) -> Iterator[Proposal]:
        """Propose the queue early, as the policy goes by a cold reading. It is first if no workers could beat it."""
        queue = self._space.setting("queue", 0)
        if not is_first or self._rates.period(queue) * _OPTIMISM < self._floor(stock=False):
            yield from self._if_promising(queue, _OPTIMISM)

    def _short_of_the_peak(self) -> Iterator[Proposal]:
        """Propose the most workers that crowded storage may serve undisturbed. The policy nears that from above."""
        best = self._best(stock=True)
        if self._rates.is_crowded and best.num_workers:
            workers = int(self._rates.load(Settings()) / self._period(best))
            if 0 < workers < best.num_workers:
                yield "preset", self._space.setting("stock", workers, best.prefetch_factor or 2, pinned=best.pin_memory)

    def _if_promising(self, settings: Settings, doubt: float) -> Iterator[Proposal]:
        """Propose a preset if its foreseen period, times `doubt`, would lead."""
        best = self._best(stock=settings.stock)
        if not self._is_at_ceiling(best) and self._rates.period(settings) * doubt < self._period(best):
            yield "preset", settings

    def _other_pinning(self, *, stock: bool) -> Iterator[Settings]:
        """Yield the best with its pinning switched. That changes the step itself, for the worse where VRAM spills."""
        if not self._trials.facts.can_pin:
            return
        best = self._best(stock=stock)
        if best.stock == stock:
            yield self._space.expressible(best.updated(pin_memory=not best.pin_memory))
        elif not self._timer.forecast.batch.torch_can_pin:
            yield best.updated(stock=False, pin_memory=True)

    def _has_room(self, *, stock: bool) -> bool:
        if not self._could_improve(stock=stock):
            self._give_slow_batches_a_chance(self._best(stock=stock))
        return self._could_improve(stock=stock)

    def _could_improve(self, *, stock: bool) -> bool:
        best = self._best(stock=stock)
        if best == self._trials.baseline and not self._count:
            return True
        if not stock and self._is_storage_the_limit():
            return False
        has_tried = any(one.stock == stock and one != self._trials.baseline for one in self._trials.timed())
        doubt = _NOISE if has_tried else _OPTIMISM
        return self._period(best) > self._floor(stock=stock) * doubt and not self._is_at_ceiling(best)

    def _is_storage_the_limit(self) -> bool:
        """Return whether torch's workers have met the storage's peak, which no cheaper hand-over can raise."""
        best = self._best(stock=True)
        crowded = [one for one in self._trials.timed("stock") if one.num_workers in self._rates.crowded_counts]
        has_met_it = any(0 < best.num_workers < one.num_workers for one in crowded)
        return has_met_it and self._period(best) > self._floor(stock=True) * _NOISE

    def _floor(self, *, stock: bool) -> float:
        families = [family for family in self._space.families if (family == "stock") == stock]
        return min(self._rates.floor(self._space.setting(family, 1)) for family in families)

    def _give_slow_batches_a_chance(self, settings: Settings) -> None:
        timed = sum(one.timing.batches for readings in self._timer.readings.values() for one in readings)
        seconds = min(_RECHECK_SECONDS, (_RECHECK_BATCHES - timed) * self._period(settings))
        if settings.batches_ahead and not self._has_rechecked and seconds > SCREEN_SECONDS / 2:
            self._has_rechecked = True
            self._trials.time_or_reject(settings, seconds)

    def _measure(self, proposer: str, settings: Settings) -> float | None:
        trials = self._trials
        if settings in trials.timed():
            return self._timer.period(settings)
        if self._timer.readings.get(settings) or not self._space.admits(settings):
            return None
        self.ran_out_of_time = self._count > 0 and trials.measure.now() > self._until()
        if self._count >= _MOST_TRIALS or self.ran_out_of_time:
            raise _Enough
        trials.proposers[settings] = proposer
        period = trials.attempt(settings)
        self._count += period is not None
        return period

    def _best(self, *, stock: bool) -> Settings:
        return min((settings for settings in self._trials.timed() if settings.stock or not stock), key=self._period)

    def _is_at_ceiling(self, settings: Settings) -> bool:
        return self._period(settings) <= self._rates.step * _NOISE
