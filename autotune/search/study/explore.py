"""The second stage: finding the fastest safe setting of each answer, in few trials."""

import contextlib
from collections.abc import Callable

from autotune.model.settings import Settings
from autotune.model.speed import CROWDED
from autotune.search.study.caching import cached_candidates
from autotune.search.study.space import Space
from autotune.search.study.study import Study
from autotune.search.study.trials import Trials

# Single windows differ by about this much by chance.
_NOISE = 1.03
# The rates are rough, so a setting is skipped only if it loses even when they are this wrong in its favour.
_OPTIMISM = 0.9
# A few workers more than the mean cost calls for absorb its variation.
_SPARE_WORKERS = 1.1
_STRIDE = 1.3
_FED, _BUSY = 0.04, 0.9  # shares of the trainer's time spent waiting, and of the cores in use
_RECHECK_SECONDS, _RECHECK_BATCHES = 1.2, 60
_MOST_PROPOSALS = 20
_MOST_FRUITLESS_PROPOSALS = 2
_MOST_TRIALS = 22
_FAILED_PERIOD_FACTOR = 10


class _Enough(Exception):
    pass


class Explorer:
    def __init__(self, trials: Trials, until: Callable[[], float]) -> None:
        self._trials = trials
        self._timer, self._rates, self._period = trials.timer, trials.timer.rates, trials.timer.period
        self._until = until
        self._space = Space(trials)
        self._study = Study(self._space, trials.options.seed, may_pin=trials.vetting.may_pin)
        self._count = 0
        self._rechecked = False
        self.ran_out_of_time = False

    def run(self) -> None:
        space = self._space
        self._study.run(self._period, self._trials.baseline)
        with contextlib.suppress(_Enough):
            # Every family's best guess comes first, so that a short budget still finds most of the gain.
            seeds = {family: self._seed(family) for family in space.families}
            for settings in cached_candidates(self._trials, space):
                if not self._is_at_ceiling(self._best(stock=False)) or settings.batches_ahead == 0:
                    self._try(settings)
            if self._trials.options.suggested:
                suggested = self._trials.options.suggested
                self._try_if_promising(space.setting("stock", suggested.num_workers, suggested.prefetch_factor or 2))
            self._try_if_promising(space.setting("stock", 0))
            self._try_pinning()
            for seed in seeds.values():
                if seed in self._trials.timed() and seed.num_workers:
                    self._climb(seed)
            self._try_pinning()
            self._follow_proposals()

    def _seed(self, family: str) -> Settings | None:
        """Time what the rates predict for a family, or the nearest below it that is allowed."""
        space = self._space
        if family != "stock" and self._is_at_ceiling(self._best(stock=False)):
            return None
        if family == "queue":
            queue = space.setting("queue", 0)
            return queue if self._try_if_promising(queue, within=_NOISE**2) else None
        enough = self._rates.enough_workers(space.setting(family, 1))
        is_core_bound = self._rates.floor(space.setting(family, 1)) > self._rates.step * _NOISE
        workers: int | None = space.nearest(enough) if is_core_bound else space.at_least(enough * _SPARE_WORKERS)
        while workers:
            for prefetch in (2, 1):
                for _ in range(2):  # a veto on persistence changes what `setting` gives
                    settings = space.setting(family, workers, prefetch)
                    if self._try(settings):
                        return settings
                if not self._timer.forecast.veto(settings):
                    break
            # After a crash, halve: each further crash costs a launch.
            workers = space.below(workers, 1 if self._timer.forecast.veto(settings) else 2)
        return None

    def _climb(self, best: Settings) -> None:
        """Add workers while that pays, else remove them while that pays; then see whether deeper queues do."""
        space = self._space
        self._recheck(best)
        if not self._rates.has_outliers:
            is_crowded = self._rates.crowding(self._timer.latest(best)) > CROWDED and self._has_room(best)
            best = self._find_peak_of_storage(best) if is_crowded else self._climb_workers(best)
        if self._rates.has_outliers:
            self._climb_with_outliers(best)
            return
        while (
            self._has_room(best)
            and (best.prefetch_factor or 0) < 8
            and self._is_uneven(best)
            and self._could_use_more(best)
        ):
            deeper = space.expressible(best.updated(prefetch_factor=2 * (best.prefetch_factor or 1)))
            if (better := self._if_better(deeper, best)) is None:
                break
            best = better
        receiving = self._timer.latest(best).wait_cpu
        if not best.stock and self._has_room(best) and receiving > self._period(best) * (_NOISE - 1):
            self._try(best.updated(collation_queue_size=2))

    def _climb_workers(self, start: Settings) -> Settings:
        best = start
        for step in (self._space.above, self._space.below):
            while self._has_room(best) and (workers := step(best.num_workers, _STRIDE)):
                if workers > best.num_workers and not self._could_use_more(best):
                    break
                if (better := self._if_better(self._resized(best, workers), best)) is None:
                    break
                best = better
            if best != start:
                break
        return best

    def _find_peak_of_storage(self, crowded: Settings) -> Settings:
        """Speed falls on both sides of it, so stop only where both neighbours have been timed."""
        space = self._space
        # Storage is doing the work of workers / crowding, so the best count lies between the two.
        crowding = self._rates.crowding(self._timer.latest(crowded))
        best, counts = crowded, [space.nearest(crowded.num_workers / crowding**0.5)]
        while counts:
            tried = [one for count in counts if self._try(one := self._resized(best, count))]
            best = min([best, *tried], key=self._period)
            neighbours = filter(None, (step(best.num_workers, 1) for step in (space.above, space.below)))
            counts = [count for count in neighbours if self._is_new(self._resized(best, count))] if tried else []
        return best

    def _is_new(self, settings: Settings) -> bool:
        return not self._timer.readings.get(settings)

    def _climb_with_outliers(self, seed: Settings) -> None:
        """Only spare workers with deep queues keep the step fed while one slow batch holds up the rest."""
        space = self._space
        if not seed.stock and self._is_at_ceiling(self._best(stock=True)):
            return
        earlier = [settings for settings in self._trials.timed(seed.family) if settings.num_workers]
        workers: int | None = space.at_least(2 * min(seed.num_workers, self._rates.enough_workers(seed)))
        best = None
        while workers and (best is None or self._has_room(best)):
            deep = (self._resized(seed.updated(prefetch_factor=prefetch), workers) for prefetch in (8, 4))
            candidate = next((settings for settings in deep if not self._trials.vetting.objection(settings)), None)
            if candidate is None or not self._try(candidate) or (best and self._period(candidate) > self._period(best)):
                break
            best, workers = candidate, space.above(workers, 2)
        # Short readings that beat a long one of more workers were lucky to meet no slow batch.
        for settings in earlier if best else ():
            if (
                settings not in (best, self._trials.baseline)
                and best
                and self._period(settings) < self._period(best) * _NOISE**4
            ):
                self._trials.distrust(settings)

    def _recheck(self, settings: Settings) -> None:
        """Before we stop at a good reading, give rare slow batches a chance to show."""
        if settings == self._best(stock=settings.stock) and not self._has_room(settings) and not self._rechecked:
            self._rechecked = True
            if not self._trials.time_or_reject(
                settings, min(_RECHECK_SECONDS, _RECHECK_BATCHES * self._period(settings))
            ):
                raise _Enough

    def _resized(self, settings: Settings, workers: int) -> Settings:
        resized = self._space.setting(
            settings.family, workers, settings.prefetch_factor or 2, pinned=settings.pin_memory
        )
        if self._trials.vetting.objection(resized) and workers > settings.num_workers:  # go as far as is allowed
            nearer = self._space.below(workers, 1)
            return self._resized(settings, nearer) if nearer and nearer > settings.num_workers else resized
        return resized

    def _if_better(self, candidate: Settings, best: Settings) -> Settings | None:
        if candidate == best or not self._try_if_promising(candidate, rival=best):
            return None
        return candidate if self._period(candidate) * _NOISE < self._period(best) else None

    def _has_room(self, settings: Settings) -> bool:
        """Whether its family could still improve the answer that it competes for."""
        leader = self._best(stock=settings.stock)
        could_reach = self._rates.floor(settings) * _OPTIMISM < self._period(leader)
        is_in_reach = settings.stock or self._period(settings) < self._period(leader) * 1.5
        is_saturated = self._period(settings) <= self._rates.floor(settings) * _NOISE
        return could_reach and is_in_reach and not is_saturated and not self._is_at_ceiling(leader)

    def _could_use_more(self, settings: Settings) -> bool:
        """More batches in flight help only while the trainer waits for them and some core idles."""
        timing = self._timer.latest(settings)
        return timing.wait - timing.wait_cpu > _FED * timing.period and self._rates.busy_share(timing) < _BUSY

    def _is_uneven(self, settings: Settings) -> bool:
        """Slower than its mean costs explain, as when one slow batch holds up the rest."""
        return self._period(settings) > self._rates.period(settings) * _NOISE**2

    def _try_pinning(self) -> None:
        if not self._trials.facts.can_pin:
            return
        for best in filter(None, map(self._trials.fastest, self._space.families)):
            self._try(self._space.expressible(best.updated(pin_memory=not best.pin_memory)))
        # Torch may be unable to pin a batch that the pipeline can.
        if "pooled" in self._space.families and not self._timer.forecast.batch.torch_can_pin:
            self._try(self._best(stock=True).updated(stock=False, pin_memory=True))

    def _follow_proposals(self) -> None:
        fruitless = 0
        for _ in range(_MOST_PROPOSALS):
            before, count = (self._best(stock=True), self._best(stock=False)), self._count
            if fruitless >= _MOST_FRUITLESS_PROPOSALS or self._is_at_ceiling(before[0]):
                return
            self._study.run(self._judge_proposal)
            if self._count > count:
                fruitless += before == (self._best(stock=True), self._best(stock=False))

    def _judge_proposal(self, settings: Settings) -> float:
        leader = self._best(stock=settings.stock)
        # Far more workers than the rates call for only cost memory, and seconds to start.
        is_sensible = settings.num_workers <= 2 * self._rates.enough_workers(settings) + 2
        restarts_for_nothing = settings.processes and leader.persistent_workers and not settings.persistent_workers
        could_lead = self._foreseen_period(settings) * _NOISE**2 < self._period(leader)
        # A queue of one, or a shallower one where batches vary, can only win a window by luck.
        least_prefetch = (leader.prefetch_factor or 2) if self._rates.has_outliers else 2
        is_fragile = settings.num_workers and (settings.prefetch_factor or 0) < least_prefetch
        if is_sensible and could_lead and not (restarts_for_nothing or is_fragile):
            return self._objective(settings)
        return (
            max(self._rates.period(settings), self._period(leader))
            if self._is_new(settings)
            else self._period(settings)
        )

    def _foreseen_period(self, settings: Settings) -> float:
        """What the rates predict, allowing for how far its family's trials have all fallen short of them."""
        kin = [one for one in self._trials.timed(settings.family) if one.batches_ahead]
        shortfall = min((self._period(one) / self._rates.period(one) for one in kin), default=1)
        return self._rates.period(settings) * max(1, shortfall)

    def _try_if_promising(self, settings: Settings, rival: Settings | None = None, within: float = 1) -> bool:
        if not self._is_new(settings):
            return settings in self._trials.timed()
        rival = rival or self._best(stock=settings.stock)
        if self._is_at_ceiling(rival) and within == 1:
            return False
        return self._rates.period(settings) * _OPTIMISM < self._period(rival) * within and self._try(settings)

    def _try(self, settings: Settings) -> bool:
        if self._is_new(settings):
            self._study.run(self._objective, settings)
        return settings in self._trials.timed()

    def _objective(self, settings: Settings) -> float:
        if not self._is_new(settings):
            return self._period(settings)
        period = None
        if (veto := self._timer.forecast.veto(settings)) and not self._trials.vetting.vetoes.against(settings):
            self._trials.vetting.skip(settings, veto)
        elif not self._trials.vetting.objection(settings):
            self.ran_out_of_time = self._count > 0 and self._trials.measure.now() > self._until()
            if self._count >= _MOST_TRIALS or self.ran_out_of_time:
                raise _Enough
            period = self._trials.attempt(settings)
            self._count += period is not None
        # Optuna ignores failed trials and would propose them again; a poor value steers it away.
        return period or self._period(self._trials.baseline) * _FAILED_PERIOD_FACTOR

    def _best(self, *, stock: bool) -> Settings:
        return min((settings for settings in self._trials.timed() if settings.stock or not stock), key=self._period)

    def _is_at_ceiling(self, settings: Settings) -> bool:
        return self._period(settings) <= self._rates.step * _NOISE
