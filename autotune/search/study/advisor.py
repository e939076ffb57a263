"""Asking the policy that the live tuner follows, about the trials of one answer."""

import math
from dataclasses import replace

from autotune.search.study.space import Space
from autotune.search.study.trials import Trials
from autotune.tuning.limits import Allowed, Room
from autotune.tuning.policy import propose
from autotune.tuning.reading import Reading
from autotune.tuning.settings import Settings

# The policy sees one setting at a time, and would try the queue after workers have far outrun it.
_HOPELESS = 1.25


class Advisor:
    """The policy's ideas for one answer. It knows only autotune's loader, so for `loader` they are tried on torch's."""

    def __init__(self, trials: Trials, space: Space, *, stock: bool) -> None:
        self._trials, self._space, self._stock = trials, space, stock
        self._family = "stock" if stock else "pooled"  # of its worker processes
        self._ideas: dict[Settings, Settings] = {}  # with what was tried for each

    def next_after(self, present: Settings) -> Settings | None:
        """Return a setting that is untried and allowed, if the policy has an idea for one."""
        timer, room = self._trials.timer, Room(cores=self._trials.timer.rates.cores)
        while True:
            timed = [one for one, readings in timer.readings.items() if readings and not one.cache_ram_gb]
            named = {self._name_of(one): one for one in timed if one.stock or not self._stock}
            named |= {idea: one for idea, one in self._ideas.items() if one in timed}
            history = [self._reading(name, one) for name, one in named.items()]
            now = self._reading(self._name_of(present), present)
            idea = propose([*history, now], self._allowed(), room)
            settings = idea and self._space.allowed_near(self._expressed(idea))
            if idea is None or settings is None:
                return None
            self._ideas[idea] = settings
            if settings not in timed:
                return settings

    def _name_of(self, settings: Settings) -> Settings:
        if not (self._stock and settings.processes):
            return settings
        return settings.updated(stock=False, persistent_workers=self._persists())

    def _persists(self) -> bool:
        return self._space.setting(self._family, 1).persistent_workers

    def _expressed(self, idea: Settings) -> Settings:
        family = "stock" if self._stock else idea.family
        prefetch, queue = min(idea.prefetch_factor or 2, self._space.useful_prefetch), idea.collation_queue_size
        settings = self._space.setting(family, idea.num_workers, prefetch, queue, pinned=idea.pin_memory)
        if self._stock:
            return settings
        return settings.updated(cap_native_threads=idea.cap_native_threads, load_between_steps=idea.load_between_steps)

    def _allowed(self) -> Allowed:
        trials, space, facts = self._trials, self._space, self._trials.facts

        def is_open(family: str) -> bool:
            return not self._stock and family in space.families and bool(space.allowed_near(space.setting(family, 1)))

        has_workers = space.allowed_near(space.setting(self._family, 1))
        best_period = min(map(trials.timer.standing, trials.timed()))
        return Allowed(
            own=trials.baseline.updated(persistent_workers=self._persists()),
            most_workers=space.most_workers * bool(has_workers),
            queue=is_open("queue") and trials.timer.rates.period(space.setting("queue", 0)) < _HOPELESS * best_period,
            threads=is_open("threads"),
            capping=not self._stock,
            between_steps=not (self._stock or facts.is_stream) and facts.device == "cpu" and facts.ranks == 1,
            pinning=trials.vetting.may_pin,
            epoch_batches=trials.timer.epoch_batches or math.inf,
            start_seconds=trials.timer.rates.start_seconds(1),
            forks=not self._persists(),
        )

    def _reading(self, name: Settings, settings: Settings) -> Reading:
        timer = self._trials.timer
        timing, period = timer.pooled(settings), timer.standing(settings)
        period -= timing.other_wait  # the other loaders get their turn
        # The host's own share of a step says little on a device that runs behind it.
        ceiling = timer.rates.step - timer.wait_for_others
        if settings == self._trials.baseline and self._trials.ceiling_is_in_doubt():
            ceiling /= 2
        step = min(period, max(timing.period - timing.wait - timing.other_wait, ceiling))
        reading = replace(timing.as_reading(settings, step, period), settings=name)
        if settings.stock != self._stock:  # another kind of worker has another hand-over
            return reading
        sending = max(0, timing.worker_cpu - timing.load_cpu)
        return replace(reading, load=reading.load + sending, load_cpu=reading.load_cpu + sending)
