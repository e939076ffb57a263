"""Trying the policy's proposals on a running job, and keeping only those under which it ran faster."""

import copy
import math
from collections import deque
from dataclasses import dataclass, replace

from autotune.tuning.limits import Allowed, Room
from autotune.tuning.policy import cores_are_full, is_wait_hidden, propose, untried_caps
from autotune.tuning.reading import Reading, Window, is_obvious
from autotune.tuning.rhythm import MOST_BURST, Rhythm, rhythm_of
from autotune.tuning.savings import Savings
from autotune.tuning.settings import Settings
from autotune.tuning.trial import Trial, Verdict

_TRIAL_SECONDS, _SECONDS_WITH_OUTLIERS, _QUIET_SECONDS = 0.5, 1.5, 3.0
# The job has changed once two readings in a row are this far off, or one is twice as far.
_SHIFT = 1.35
# What trials that lost may cost: this much at the start, and this share of the job.
_FREE_SECONDS, _TRIALS_SHARE = 0.5, 0.005
# The share is this many times as large where there is much to gain.
_MUCH_TO_GAIN_RATIO = 6
# Stand-ins that stay need three starts and two rehearsals, each of two loads.
_RESTARTS_A_TRIAL_COSTS, _LOADS_A_TRIAL_COSTS = 4, 4
_MUCH_WAITING, _PROMISING_GAIN = 0.2, 1.2
# Rehearsing and starting workers takes about half a second with batches of 50 MB.
_START_SECONDS_PER_BYTE = 10e-9
# A cold heap can make a job wait this share of its first batches.
_COLD_WAITING = 0.6
_FIRST_RETRY_SECONDS = 60.0
# The user's settings are timed again once that costs this share of the time since they last ran. A gain under the
# doubtful one may come from a cold start, so it gets the larger share. Each further check waits four times as long.
_CHECK_SHARE, _CHECK_SHARE_IN_DOUBT, _DOUBTFUL_GAIN, _CHECK_GROWTH = 0.005, 0.03, 2, 4
_CHECK_SECONDS, _CHECK_BATCHES, _LEAST_SECONDS_BEFORE_CHECK = 1.0, 4, 3.0
_OBVIOUS_CHECK_SECONDS = 0.25


@dataclass(frozen=True)
class Remembered:
    """What an earlier run settled on."""

    settings: Settings
    period: float


@dataclass(frozen=True)
class Change:
    """A setting that was kept, with the readings before and after."""

    before: Reading
    after: Reading


class Controller:
    """Fill `window`, call `conclude`, and load under `settings`. With peers, other ranks' waits count as our step."""

    def __init__(self, own: Settings, remembered: Remembered | None = None, *, ranks: int = 1) -> None:
        self.settings = self.kept = own
        self.window = Window(own, 1 + own.num_workers, _TRIAL_SECONDS)
        self.earliest: Reading | None = None
        self.first: Reading | None = None  # the last before any change, since a cold start would flatter a gain
        self.latest: Reading | None = None  # under the settings that are kept
        self.savings = Savings(own)
        self.is_settled = False
        self.has_changed = False  # a trial has won
        self.switches = 0
        self._own = own
        self._batches = 0
        self._own_until = 0.0  # when the user's settings last ran
        self._remembered = remembered
        self.has_peers = ranks > 1
        self._trials_share = _TRIALS_SHARE / ranks  # every rank waits for a trial that loses
        self._history: dict[Settings, Reading] = {}
        self._usual: Reading | None = None
        self._was_off = self._is_crowded = self._is_in_flux = False
        self._trial: Trial | None = None
        self._gaps: deque[float] = deque(maxlen=3 * MOST_BURST)
        self._rhythm = Rhythm()
        self._seconds = self._waited = self._lost = self._quiet_until = 0.0
        self._retry_gap = self._retry_at = _FIRST_RETRY_SECONDS

    @property
    def history(self) -> list[Reading]:
        """The latest reading of each setting since the job's costs last shifted. The newest is last."""
        return list(self._history.values())

    @property
    def promising(self) -> Settings | None:
        """The settings whose trial is still open, unless a pair has shown little gain."""
        if self._trial and min(self._trial.gains, default=math.inf) > _PROMISING_GAIN:
            return self._trial.settings
        return None

    def impose(self, settings: Settings) -> None:
        """Go to these settings, whatever was measured."""
        self.switches += 1
        self.is_settled = False
        self._trial, self._usual, self._remembered = None, None, None
        self._history.clear()
        if settings != self.kept:
            self.kept, self.latest = settings, None
        self._switch(settings, math.inf)

    def note_epoch_length(self, batches: int) -> None:
        """Its epochs have turned out to be cut short. A trial of more workers than that is not worth its end."""
        if self._is_on_trial(self.settings) and self.settings.processes > max(batches, self.kept.processes):
            self.impose(self.kept)
            self.window.hurried_seconds = Window.hurried_seconds

    def note_flux(self, *, is_over: bool) -> None:
        """Loading is getting cheaper. No trial starts from the open window, which is cut short once that is over."""
        if not is_over:
            self._is_in_flux = True
        elif self._is_in_flux and self._trial is None:
            self.window.is_cut_short = True

    def note_getting_ready(self, wait: float, *, is_first: bool = False) -> None:
        """A batch was waited for that long while the next settings got ready. It belongs to no window."""
        if self.latest:
            self.savings.readying_seconds += wait - self.latest.wait - self.latest.wait_beyond_share(1, is_first)

    def note_miss(self) -> None:
        """A guess was wrong during the open window. A short trial could win between two such restarts."""
        if self._is_on_trial(self.settings):
            self.window.least_seconds, self.window.hurried_seconds = _SECONDS_WITH_OUTLIERS, math.inf

    def conclude(self, reading: Reading, allowed: Allowed, room: Room) -> Change | None:
        window = self.window
        is_in_flux, self._is_in_flux = self._is_in_flux, False
        if self._finds_bursts(window):
            self.savings = Savings(self._own)
            self.impose(self.kept)
            return None
        allowed = replace(allowed, burst=self._rhythm.burst)
        self._seconds += window.seconds
        self._batches += window.taken
        self._waited += window.taken * reading.wait
        if reading.settings == self._own:
            self._own_until = self._seconds
        self._is_crowded = cores_are_full(reading, room.cores) and (reading.is_starved or reading.load_queued > 0)
        has_shifted = self._trial is None and self._has_shifted(reading)
        self.savings.add(window, reading, is_crowded=self._is_crowded, has_shifted=has_shifted)
        if has_shifted:  # this window may hold some of both
            self.window = Window(self.kept, 0, _TRIAL_SECONDS, rhythm=self._rhythm)
            return None
        change = None
        if self._trial is None:
            self._keep(reading)
        elif reading.settings == self.kept:
            self._keep(reading)
            if self._wants_another_pair(self._trial, allowed, room):
                self._switch(self._trial.settings, allowed.epoch_batches)
                return None
        elif (change := self._judge(self._trial, reading)) is None:
            self._switch(self.kept, allowed.epoch_batches)
            return None
        if is_in_flux or self._may_only_be_cold(reading, room):
            self._trial, self._history, self.is_settled = None, {}, False
            self._switch(self.kept, allowed.epoch_batches)
        else:
            self._go_on(reading, allowed, room)
        return change

    def _wants_another_pair(self, trial: Trial, allowed: Allowed, room: Room) -> bool:
        """Pairs take long, and the last reading may have shown something better to try."""
        others = [one for one in self.history if one.settings != trial.settings]
        is_still_best = self._remembered or trial.settings in (self._own, propose(others, allowed, room))
        if trial.gains and is_still_best:
            return allowed.permits(trial.settings)
        self._history.pop(trial.settings, None)
        return False

    def _judge(self, trial: Trial, reading: Reading) -> Change | None:
        """Keep the trial's settings, if they have won."""
        before = self.latest
        assert before is not None
        verdict = trial.judge(before, reading)
        if verdict is Verdict.WON:
            self.kept, self._usual, self._lost, self.has_changed = reading.settings, None, 0, True
            if trial.is_the_users:  # all that came before was a trial that lost
                self._lost = max(0, -self.savings.seconds)
            self._keep(reading)
            return Change(before, reading)
        self._lost += max(0, self.window.seconds - self.window.taken * before.period)
        self._history[reading.settings] = reading
        if verdict is Verdict.LOST:
            self._trial = self._remembered = None
        return None

    def _go_on(self, reading: Reading, allowed: Allowed, room: Room) -> None:
        """With the next trial, a check of the user's settings, or those that are kept."""
        settings = self._next_trial(reading, allowed, room)
        if self.savings.refutes(reading):
            settings = self._own
        self.is_settled = settings is None
        if self.is_settled and self._is_check_due(reading, allowed):
            settings = self._own
        self._trial = None
        if settings:
            self._trial = Trial(settings, is_the_users=settings == self._own, has_peers=self.has_peers)
        self._switch(settings or self.kept, allowed.epoch_batches)

    def _finds_bursts(self, window: Window) -> bool:
        """Note the rhythm. True if readings were taken without knowing of it, and so may have missed the steps."""
        self._gaps.extend(one.step for one in window.batches)
        self._rhythm = rhythm_of(self._gaps, has_peers=self.has_peers)
        is_news = self._rhythm.burst > 1 and window.rhythm.burst == 1
        return is_news and (self._batches > 0 or window.last_pause is not None)

    def _may_only_be_cold(self, reading: Reading, room: Room) -> bool:
        """A modest wait for large batches is sat out until it has cost half of what the first workers would."""
        if self.switches or self._remembered or self._own.processes or not reading.is_starved:
            return False
        is_modest = reading.wait < _COLD_WAITING * reading.period
        return is_modest and self._waited < room.batch_bytes * _START_SECONDS_PER_BYTE / 2

    def savings_so_far(self) -> Savings:
        """Return `savings` with the window that is still open."""
        savings = copy.deepcopy(self.savings)
        if not self.window.is_empty and self.settings != self._own:
            savings.add(self.window, self.window.reading(math.inf, 0, 0), is_crowded=self._is_crowded)
        return savings

    def _keep(self, reading: Reading) -> None:
        self.earliest = self.earliest or reading
        if self.first is None or (self.first is self.latest and reading.settings == self.first.settings):
            self.first = reading
        self.latest, self._usual = reading, self._usual or reading
        self._history.pop(reading.settings, None)
        self._history[reading.settings] = reading

    def _has_shifted(self, reading: Reading) -> bool:
        """If so, or if it is time to try again, what lost earlier is forgotten."""
        usual = self._usual or reading

        def distance(now: float, then: float) -> float:
            floor = 0.1 * usual.period  # a small part may double without changing anything
            return abs(math.log(max(now, floor) / max(then, floor))) / math.log(_SHIFT)

        off = distance(reading.step_alone or reading.step, usual.step_alone or usual.step) / (1 + self.has_peers)
        # Rare slow batches move a short reading's mean, though nothing has changed.
        doubt = max(reading.load_deviation, usual.load_deviation) / math.sqrt(min(reading.batches, usual.batches))
        if abs(reading.load - usual.load) > 2 * doubt or reading.load > 3 * usual.load:
            off = max(off, distance(reading.load, usual.load))
        is_due = reading.is_starved and self._seconds > self._retry_at
        has_shifted, self._was_off = off > 2 or (off > 1 and self._was_off), off > 1
        if has_shifted or is_due:
            fewest = min(self.history, key=lambda one: one.settings.batches_ahead, default=None)
            self._history = {}
            if fewest and not has_shifted:  # crowding shows against the reading with the fewest readers
                self._history = {fewest.settings: fewest}
            self._usual, self._quiet_until, self._was_off = None, 0, False
            if off > 2:
                self._lost = 0
            self._retry_gap *= 1 + is_due
            self._retry_at = self._seconds + self._retry_gap
        return has_shifted

    def _is_check_due(self, reading: Reading, allowed: Allowed) -> bool:
        """Among several ranks, one that went back would hold up all the others."""
        since = self._seconds - self._own_until
        if self.kept == self._own or self.has_peers or since < _LEAST_SECONDS_BEFORE_CHECK:
            return False
        plain = max(self.savings.plain_period(reading), reading.period)
        seconds = _CHECK_SECONDS
        if is_obvious(plain, reading.period, reading.load_deviation / math.sqrt(_CHECK_BATCHES)):
            seconds = _OBVIOUS_CHECK_SECONDS
        seconds = max(seconds, _CHECK_BATCHES * max(allowed.burst, self._own.num_workers) * plain)
        cost = seconds * (1 - reading.period / plain) + self.kept.processes * allowed.start_seconds + reading.load
        share = _CHECK_SHARE
        if plain < _DOUBTFUL_GAIN * reading.period and not self.savings.confirms(reading):
            share = _CHECK_SHARE_IN_DOUBT
        return cost * math.pow(_CHECK_GROWTH, self.savings.checks) <= share * since

    def _next_trial(self, reading: Reading, allowed: Allowed, room: Room) -> Settings | None:
        if remembered := self._remembered:
            settings = room.trimmed(remembered.settings, self.kept, allowed.worker_step)
            is_untried = settings not in self._history and (reading.is_starved or settings.pin_memory)
            if is_untried and allowed.permits(settings) and room.fits(settings, self.kept):
                return settings
            self._remembered = None
            if settings == self.kept and reading.period < 1.1 * remembered.period:
                self._quiet_until = self._retry_at
        has_much_to_gain = reading.wait > _MUCH_WAITING * reading.period and not cores_are_full(reading, room.cores)
        has_much_to_gain |= reading.is_starved and bool(untried_caps(self.history, allowed))
        if not self.has_peers and is_wait_hidden(self.history, room.cores):
            return None
        share = self._trials_share
        if has_much_to_gain:
            share = _MUCH_TO_GAIN_RATIO * _TRIALS_SHARE
        elif self._seconds < self._quiet_until:
            return None
        if len(self._history) > 2 and self._lost > _FREE_SECONDS + share * self._seconds:
            return None
        if not (self.kept.persistent_workers or self._have_restarts_cost_a_trial(reading, allowed)):
            allowed = replace(allowed, may_persist=False)
        trial = propose(self.history, allowed, room)
        if trial is None or allowed.forks:
            return trial
        # The job may end at any moment, so it spends no more on starting workers than it has already lost.
        affordable = self.kept.processes + int(self._waited * room.cores / allowed.start_seconds)
        affordable -= affordable % allowed.worker_step
        if affordable >= trial.processes:
            return trial
        fewer = trial.updated(num_workers=affordable)
        if affordable >= self.kept.processes + room.cores and fewer not in self._history:
            return fewer
        return None

    def _have_restarts_cost_a_trial(self, reading: Reading, allowed: Allowed) -> bool:
        restart = max(1, self.kept.processes) * allowed.start_seconds
        cost = _RESTARTS_A_TRIAL_COSTS * restart + _LOADS_A_TRIAL_COSTS * reading.load_cpu
        return self._batches / allowed.epoch_batches * restart >= cost

    def _is_on_trial(self, settings: Settings) -> bool:
        return self._trial is not None and settings == self._trial.settings

    def _switch(self, settings: Settings, epoch_batches: float) -> None:
        if settings == self.settings:
            stale = 0
        elif not settings.batches_ahead:  # what was loaded ahead is dropped
            stale = 1
        else:
            stale = self.settings.batches_ahead + max(1, settings.num_workers)
        window = Window(settings, int(min(stale, epoch_batches)), _TRIAL_SECONDS, hurried_seconds=math.inf)
        window.rhythm = self._rhythm
        window.may_skip_less = settings.num_workers > self.settings.num_workers
        if self.latest and self.is_settled and self._trial is None and not stale:
            window.least_seconds, window.hurried_seconds = _QUIET_SECONDS, _TRIAL_SECONDS
            window.against = self.latest.period
        elif any(one.has_outliers for one in self._history.values()):
            window.least_seconds = _SECONDS_WITH_OUTLIERS
        elif self.latest and self._is_on_trial(settings) and settings == self._own:
            window.least_seconds, window.hurried_seconds = _CHECK_SECONDS, _OBVIOUS_CHECK_SECONDS
            window.against = self.latest.period
        elif self.latest and self._trial and self._is_on_trial(settings) and not self._trial.gains:
            window.hurried_seconds, window.against = Window.hurried_seconds, self.latest.period
            if not self.has_peers:  # or a gain shows only once all have moved
                window.to_beat = self.latest.period
        self.switches += settings != self.settings
        self.settings, self.window = settings, window
