"""The second stage: finding the fastest safe setting of each answer, in few trials."""

import contextlib
from collections.abc import Callable

from autotune.model.measure import TrialFailed
from autotune.model.settings import Settings
from autotune.model.speed import CROWDED
from autotune.search.study.caching import cached_candidates
from autotune.search.study.lab import Lab
from autotune.search.study.space import Space
from autotune.search.study.study import Study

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
    def __init__(self, lab: Lab, until: Callable[[], float]) -> None:
        self._lab = lab
        self._until = until
        self._space = Space(lab)
        self._study = Study(self._space, lab.options.seed, may_pin=lab.may_pin)
        self._trials = 0
        self._rechecked = False
        self.ran_out_of_time = False

    def run(self) -> None:
        lab, space = self._lab, self._space
        self._study.run(lab.period, lab.baseline)
        with contextlib.suppress(_Enough):
            # Every family's best guess comes first, so that a short budget still finds most of the gain.
            seeds = {family: self._seed(family) for family in space.families}
            for settings in cached_candidates(lab, space):
                if not self._is_at_ceiling(self._best(stock=False)) or settings.batches_ahead == 0:
                    self._try(settings)
            if lab.options.suggested:
                suggested = lab.options.suggested
                self._try_if_promising(space.setting("stock", suggested.num_workers, suggested.prefetch_factor or 2))
            self._try_if_promising(space.setting("stock", 0))
            self._try_pinning()
            for seed in seeds.values():
                if seed in lab.timed() and seed.num_workers:
                    self._climb(seed)
            self._try_pinning()
            self._follow_proposals()

    def _seed(self, family: str) -> Settings | None:
        """Time what the rates predict for a family, or the nearest below it that is allowed."""
        lab, space = self._lab, self._space
        if family != "stock" and self._is_at_ceiling(self._best(stock=False)):
            return None
        if family == "queue":
            queue = space.setting("queue", 0)
            return queue if self._try_if_promising(queue, within=_NOISE**2) else None
        enough = lab.rates.enough_workers(space.setting(family, 1))
        is_core_bound = lab.rates.floor(space.setting(family, 1)) > lab.rates.step * _NOISE
        workers: int | None = space.nearest(enough) if is_core_bound else space.at_least(enough * _SPARE_WORKERS)
        while workers:
            for prefetch in (2, 1):
                for _ in range(2):  # a veto on persistence changes what `setting` gives
                    settings = space.setting(family, workers, prefetch)
                    if self._try(settings):
                        return settings
                if not lab.forecast.veto(settings):
                    break
            # After a crash, halve: each further crash costs a launch.
            workers = space.below(workers, 1 if lab.forecast.veto(settings) else 2)
        return None

    def _climb(self, best: Settings) -> None:
        """Add workers while that pays, else remove them while that pays; then see whether deeper queues do."""
        lab, space = self._lab, self._space
        self._recheck(best)
        if not lab.rates.has_outliers:
            is_crowded = lab.rates.crowding(lab.readings[best][-1].timing) > CROWDED and self._has_room(best)
            best = self._find_peak_of_storage(best) if is_crowded else self._climb_workers(best)
        if lab.rates.has_outliers:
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
        receiving = self._lab.readings[best][-1].timing.wait_cpu
        if not best.stock and self._has_room(best) and receiving > self._lab.period(best) * (_NOISE - 1):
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
        lab, space = self._lab, self._space
        # Storage is doing the work of workers / crowding, so the best count lies between the two.
        crowding = lab.rates.crowding(lab.readings[crowded][-1].timing)
        best, counts = crowded, [space.nearest(crowded.num_workers / crowding**0.5)]
        while counts:
            tried = [one for count in counts if self._try(one := self._resized(best, count))]
            best = min([best, *tried], key=lab.period)
            neighbours = filter(None, (step(best.num_workers, 1) for step in (space.above, space.below)))
            counts = [count for count in neighbours if self._is_new(self._resized(best, count))] if tried else []
        return best

    def _is_new(self, settings: Settings) -> bool:
        return not self._lab.readings.get(settings)

    def _climb_with_outliers(self, seed: Settings) -> None:
        """Only spare workers with deep queues keep the step fed while one slow batch holds up the rest."""
        lab, space = self._lab, self._space
        if not seed.stock and self._is_at_ceiling(self._best(stock=True)):
            return
        earlier = [settings for settings in lab.timed() if settings.family == seed.family and settings.num_workers]
        workers: int | None = space.at_least(2 * min(seed.num_workers, lab.rates.enough_workers(seed)))
        best = None
        while workers and (best is None or self._has_room(best)):
            deep = (self._resized(seed.updated(prefetch_factor=prefetch), workers) for prefetch in (8, 4))
            candidate = next((settings for settings in deep if not lab.objection(settings)), None)
            if candidate is None or not self._try(candidate) or (best and lab.period(candidate) > lab.period(best)):
                break
            best, workers = candidate, space.above(workers, 2)
        # Short readings that beat a long one of more workers were lucky to meet no slow batch.
        for settings in earlier if best else ():
            if settings not in (best, lab.baseline) and best and lab.period(settings) < lab.period(best) * _NOISE**4:
                lab.lucky.add(settings)

    def _recheck(self, settings: Settings) -> None:
        """Before we stop at a good reading, give rare slow batches a chance to show."""
        lab = self._lab
        if settings == self._best(stock=settings.stock) and not self._has_room(settings) and not self._rechecked:
            self._rechecked = True
            try:
                lab.time(settings, min(_RECHECK_SECONDS, _RECHECK_BATCHES * lab.period(settings)))
            except TrialFailed as failure:
                lab.reject(settings, failure.veto)
                raise _Enough from None

    def _resized(self, settings: Settings, workers: int) -> Settings:
        resized = self._space.setting(
            settings.family, workers, settings.prefetch_factor or 2, pinned=settings.pin_memory
        )
        if self._lab.objection(resized) and workers > settings.num_workers:  # go as far as is allowed
            nearer = self._space.below(workers, 1)
            return self._resized(settings, nearer) if nearer and nearer > settings.num_workers else resized
        return resized

    def _if_better(self, candidate: Settings, best: Settings) -> Settings | None:
        if candidate == best or not self._try_if_promising(candidate, rival=best):
            return None
        return candidate if self._lab.period(candidate) * _NOISE < self._lab.period(best) else None

    def _has_room(self, settings: Settings) -> bool:
        """Whether its family could still improve the answer that it competes for."""
        leader = self._best(stock=settings.stock)
        could_reach = self._lab.rates.floor(settings) * _OPTIMISM < self._lab.period(leader)
        is_in_reach = settings.stock or self._lab.period(settings) < self._lab.period(leader) * 1.5
        is_saturated = self._lab.period(settings) <= self._lab.rates.floor(settings) * _NOISE
        return could_reach and is_in_reach and not is_saturated and not self._is_at_ceiling(leader)

    def _could_use_more(self, settings: Settings) -> bool:
        """More batches in flight help only while the trainer waits for them and some core idles."""
        timing = self._lab.readings[settings][-1].timing
        period = timing.seconds / timing.batches
        return timing.wait - timing.wait_cpu > _FED * period and self._lab.rates.busy_share(timing) < _BUSY

    def _is_uneven(self, settings: Settings) -> bool:
        """Slower than its mean costs explain, as when one slow batch holds up the rest."""
        return self._lab.period(settings) > self._lab.rates.period(settings) * _NOISE**2

    def _try_pinning(self) -> None:
        lab = self._lab
        if not lab.facts.can_pin:
            return
        for family in self._space.families:
            if members := [settings for settings in lab.timed() if settings.family == family]:
                best = min(members, key=lab.period)
                self._try(self._space.expressible(best.updated(pin_memory=not best.pin_memory)))
        # Torch may be unable to pin a batch that the pipeline can.
        if "pooled" in self._space.families and not lab.forecast.batch.torch_can_pin:
            self._try(self._best(stock=True).updated(stock=False, pin_memory=True))

    def _follow_proposals(self) -> None:
        fruitless = 0
        for _ in range(_MOST_PROPOSALS):
            before, trials = (self._best(stock=True), self._best(stock=False)), self._trials
            if fruitless >= _MOST_FRUITLESS_PROPOSALS or self._is_at_ceiling(before[0]):
                return
            self._study.run(self._judge_proposal)
            if self._trials > trials:
                fruitless += before == (self._best(stock=True), self._best(stock=False))

    def _judge_proposal(self, settings: Settings) -> float:
        lab = self._lab
        leader = self._best(stock=settings.stock)
        # Far more workers than the rates call for only cost memory, and seconds to start.
        is_sensible = settings.num_workers <= 2 * lab.rates.enough_workers(settings) + 2
        restarts_for_nothing = settings.processes and leader.persistent_workers and not settings.persistent_workers
        could_lead = self._foreseen_period(settings) * _NOISE**2 < lab.period(leader)
        # A queue of one, or a shallower one where batches vary, can only win a window by luck.
        least_prefetch = (leader.prefetch_factor or 2) if lab.rates.has_outliers else 2
        is_fragile = settings.num_workers and (settings.prefetch_factor or 0) < least_prefetch
        if is_sensible and could_lead and not (restarts_for_nothing or is_fragile):
            return self._objective(settings)
        return (
            lab.period(settings) if lab.readings.get(settings) else max(lab.rates.period(settings), lab.period(leader))
        )

    def _foreseen_period(self, settings: Settings) -> float:
        """What the rates predict, allowing for how far its family's trials have all fallen short of them."""
        lab = self._lab
        kin = [one for one in lab.timed() if one.family == settings.family and one.batches_ahead]
        shortfall = min((lab.period(one) / lab.rates.period(one) for one in kin), default=1)
        return lab.rates.period(settings) * max(1, shortfall)

    def _try_if_promising(self, settings: Settings, rival: Settings | None = None, within: float = 1) -> bool:
        lab = self._lab
        if lab.readings.get(settings):
            return settings in lab.timed()
        rival = rival or self._best(stock=settings.stock)
        if self._is_at_ceiling(rival) and within == 1:
            return False
        return lab.rates.period(settings) * _OPTIMISM < lab.period(rival) * within and self._try(settings)

    def _try(self, settings: Settings) -> bool:
        lab = self._lab
        if not lab.readings.get(settings):
            self._study.run(self._objective, settings)
        return settings in lab.timed()

    def _objective(self, settings: Settings) -> float:
        lab = self._lab
        if lab.readings.get(settings):
            return lab.period(settings)
        period = None
        if (veto := lab.forecast.veto(settings)) and not lab.vetoes.against(settings):
            lab.skipped.setdefault(settings, veto)
        elif not lab.objection(settings):
            self.ran_out_of_time = self._trials > 0 and lab.measure.now() > self._until()
            if self._trials >= _MOST_TRIALS or self.ran_out_of_time:
                raise _Enough
            period = lab.attempt(settings)
            self._trials += period is not None
        # Optuna ignores failed trials and would propose them again; a poor value steers it away.
        return period or lab.period(lab.baseline) * _FAILED_PERIOD_FACTOR

    def _best(self, *, stock: bool) -> Settings:
        return min((settings for settings in self._lab.timed() if settings.stock or not stock), key=self._lab.period)

    def _is_at_ceiling(self, settings: Settings) -> bool:
        return self._lab.period(settings) <= self._lab.rates.step * _NOISE
