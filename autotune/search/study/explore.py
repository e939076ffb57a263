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
# Long enough to meet, five times in six, a slow batch that comes once in thirty.
_RECHECK_SECONDS, _RECHECK_BATCHES = 1.2, 60
# An answer is done once a proposer has brought nothing in so many trials running. Alone, Optuna has no seeds to go by.
_PATIENCE = {"policy": 3, "optuna": 1}
_PATIENCE_ALONE = 8
_MOST_TRIALS = 25
_MOST_ASKED = 40  # of each study: proposals that are repeats, or may not run, cost no time

Proposal = tuple[str, Settings | None]  # who, and what, unless Optuna is to choose


class _Enough(Exception):
    pass


class Explorer:
    def __init__(self, trials: Trials, until: Callable[[], float]) -> None:
        self._trials, self._until = trials, until
        self._timer, self._rates, self._period = trials.timer, trials.timer.rates, trials.timer.standing
        self._space = Space(trials)
        self._count = 0
        self._has_rechecked = self.ran_out_of_time = False

    def run(self) -> None:
        answers = [self._search(stock=True), *([self._search(stock=False)] * (len(self._space.families) > 1))]
        with contextlib.suppress(_Enough):
            # Each answer's best guess comes first, so that a short budget still finds most of the gain.
            for answer in answers:
                next(answer, None)
            for settings in cached_candidates(self._trials, self._space):
                if not self._is_at_ceiling(self._best(stock=False)) or settings.batches_ahead == 0:
                    self._measure("cache", settings)
            for answer in answers:
                list(answer)

    def _search(self, *, stock: bool) -> Iterator[None]:
        """Yields after each setting that was timed."""
        trials = self._trials
        study = Study(self._space, trials.options.seed, stock=stock, may_pin=trials.vetting.may_pin)
        for settings in trials.timed():
            if (settings.stock == stock and not settings.cache_ram_gb) or settings == trials.baseline:
                study.run(self._timer.period, settings)
        for proposer, seeded in self._proposals(stock=stock):
            count = self._count
            study.run(partial(self._measure, proposer), seeded)
            if self._count > count:
                yield

    def _proposals(self, *, stock: bool) -> Iterator[Proposal]:
        """The policy leads while its ideas pay, and takes turns with Optuna when they don't."""
        proposers = self._trials.options.proposers
        fruitless = dict.fromkeys(proposers, 0)
        advisor = Advisor(self._trials, self._space, stock=stock)
        for _ in range(_MOST_ASKED):
            if not self._has_room(stock=stock):
                break
            ready = sorted(
                (one for one in proposers if fruitless[one] < self._patience(one)), key=fruitless.__getitem__
            )
            idea = self._idea_of(advisor, stock=stock) if "policy" in ready else None
            if not (proposer := next((name for name in ready if idea or name == "optuna"), None)):
                break
            before, count = self._period(self._best(stock=stock)), self._count
            yield proposer, idea if proposer == "policy" else None
            has_paid = self._period(self._best(stock=stock)) * _NOISE < before
            fruitless[proposer] = 0 if has_paid else fruitless[proposer] + (self._count > count)
        if "policy" in proposers:
            yield from (("preset", one) for one in self._presets(stock=stock))
        yield from (("pinning", one) for one in self._other_pinning(stock=stock))

    def _patience(self, proposer: str) -> int:
        if "policy" not in self._trials.options.proposers:
            return _PATIENCE_ALONE
        has_a_peak = self._rates.is_crowded or self._rates.has_outliers
        return _PATIENCE[proposer] + (proposer == "optuna" and has_a_peak)

    def _idea_of(self, advisor: Advisor, *, stock: bool) -> Settings | None:
        members = [one for one in self._trials.timed() if one.stock == stock and not one.cache_ram_gb]
        present = min(members or [self._best(stock=True)], key=self._period)
        starts = [present, self._trials.baseline] if members else [self._trials.baseline, present]
        # The user's own settings may call for another kind of loader, and a first trial that lost shows why.
        starts = starts if not stock else members if present == self._trials.baseline else [present]
        return next(filter(None, map(advisor.next_after, starts)), None)

    def _presets(self, *, stock: bool) -> Iterator[Settings]:
        """No workers, and the preset for this machine, where the rates give them a chance."""
        space, suggested = self._space, self._trials.options.suggested
        presets = [space.setting("stock" if stock else "queue", 0)]
        if stock and suggested:
            presets.append(space.setting("stock", suggested.num_workers, suggested.prefetch_factor or 2))
        for settings in presets:
            best = self._best(stock=stock)
            if not self._is_at_ceiling(best) and self._rates.period(settings) * _NOISE < self._period(best):
                yield settings

    def _other_pinning(self, *, stock: bool) -> Iterator[Settings]:
        """Pinning changes the step itself, and for the worse where VRAM spills."""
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
        best, space = self._best(stock=stock), self._space
        if best == self._trials.baseline and not self._count:
            return True
        families = [family for family in space.families if (family == "stock") == stock]
        floor = min(self._rates.floor(space.setting(family, 1)) for family in families)
        has_tried = any(one.stock == stock and one != self._trials.baseline for one in self._trials.timed())
        could_lead = self._period(best) > floor * (_NOISE if has_tried else _OPTIMISM)
        return could_lead and not self._is_at_ceiling(best)

    def _give_slow_batches_a_chance(self, settings: Settings) -> None:
        timed = sum(one.timing.batches for readings in self._timer.readings.values() for one in readings)
        seconds = min(_RECHECK_SECONDS, (_RECHECK_BATCHES - timed) * self._period(settings))
        if settings.batches_ahead and not self._has_rechecked and seconds > SCREEN_SECONDS / 2:
            self._has_rechecked = True
            self._trials.time_or_reject(settings, seconds)

    def _measure(self, proposer: str, settings: Settings) -> float | None:
        trials = self._trials
        if self._timer.readings.get(settings):
            return self._timer.period(settings) if settings in trials.timed() else None
        if not self._space.admits(settings):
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
