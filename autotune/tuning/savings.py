"""What tuning has saved: the job as it ran, against an estimate of the same batches under the user's settings."""

import math
import statistics
from collections import deque
from dataclasses import dataclass, field, replace

from autotune.tuning.reading import Batch, Reading, Window, likely_refaults
from autotune.tuning.settings import Settings

# A gain needs this many batches behind it, and this share of their time.
_LEAST_BATCHES, _LEAST_SHARE = 20, 0.03
# A job's first batches are few and cold. Until the user's settings have been timed again, only a large gain counts.
_LEAST_UNCHECKED_SHARE = 0.15
# Steps and loads that differ by less than these shares cost the same.
_SAME_STEP, _SAME_LOAD = 0.03, 0.15
# Of a plain batch's time. A setting that loses this much won its trial by luck.
_REFUTING_SHARE = 0.1
# A shift is noticed within this many readings.
_READINGS_OF_A_SHIFT = 3
# Costs have fallen with an epoch if so many batches after its start take this share of those before.
_BATCHES_AROUND_A_START, _FALLEN_SHARE = 5, 0.75


@dataclass
class Tally:
    """Sums over batches, in seconds."""

    batches: int = 0
    wait: float = 0
    step: float = 0
    load_cpu: float = 0
    load_waiting: float = 0
    rare_load: float = 0

    def add(self, reading: Reading, batches: int, wait: float) -> None:
        self.batches += batches
        self.wait += wait
        self.step += batches * reading.step
        self.load_cpu += batches * min(reading.load, reading.load_cpu)
        self.load_waiting += batches * max(0, reading.load - reading.load_cpu)
        self.rare_load += batches * reading.rare_load


@dataclass
class _Phase:
    """A stretch in which the job's own costs stayed the same."""

    own: Reading | None = None  # the latest under the user's settings
    is_own_stale: bool = False  # from an earlier phase
    checks: int = 0  # such readings that came after a change
    tuned: Tally = field(default_factory=Tally)
    doubted_wait: float = 0  # by which later readings of the user's settings would price earlier batches higher
    freed_seconds: float = 0  # that the user's own workers would have taken from the steps
    start_seconds: float = 0  # their starts as they fell, less the batches' shares. A start already paid is no saving
    calm_cpu: float = math.inf  # of a load, when the cores last had room
    longest_period: float = 0  # of `plain_period`, since its last readings may hold batches of the next phase

    def note_own(self, reading: Reading) -> None:
        """A few slow batches now do not show that the plain run would have been as slow all along."""
        was_fresh, before = self.own is not None and not self.is_own_stale, self.plain_wait(self.tuned)
        self.own, self.is_own_stale = reading, False
        if was_fresh:
            self.doubted_wait = max(0, self.doubted_wait + self.plain_wait(self.tuned) - before)

    @property
    def saved_wait(self) -> float:
        plain_wait = self.plain_wait(self.tuned) + self.freed_seconds + self.start_seconds
        return plain_wait - self.doubted_wait - self.tuned.wait

    def freed_step(self, reading: Reading) -> float:
        """Return how much longer that step would have been beside the user's own workers, which is a wait for data."""
        own = self.own
        if own is None or self.is_own_stale or not (own.settings.processes and reading.settings.load_between_steps):
            return 0
        # Loading that has got cheaper would have disturbed it less.
        return max(0, own.step - reading.step) * min(1, reading.load_cpu / max(own.load_cpu, 1e-9))

    def uncrowded(self, reading: Reading, *, is_crowded: bool) -> Reading:
        """Return it without what our added workers cost one another, which would hide that loading has got cheaper."""
        if (own := self.own) is None or reading.settings.processes <= own.settings.processes:
            return reading
        load = reading.load - max(0, reading.load_queued - own.load_queued)
        if not is_crowded:
            return replace(reading, load=load)
        if not reading.load_queued and not own.settings.processes:  # uncounted here, so any wait may be for a core
            load = min(load, reading.load_cpu)
        excess = max(0, reading.load_cpu - self.calm_cpu)
        return replace(reading, load=load - excess, load_cpu=reading.load_cpu - excess)

    def comparable(self, reading: Reading) -> Reading:
        """Return it with the load that the user's settings would have had, where ours make loading cheaper."""
        if (own := self.own) is None:
            return reading
        if reading.median_load > (1 + _SAME_LOAD) * own.median_load:  # its slow batches may come of crowding
            reading = replace(reading, median_load=math.inf)
        if reading.settings.cap_native_threads != own.settings.cap_native_threads:
            return replace(reading, load=own.load, load_cpu=own.load_cpu)
        if reading.settings.load_between_steps and own.settings.processes:  # those also wait for a core
            return replace(reading, load=reading.load_cpu + max(0, own.load - own.load_cpu))
        if reading.settings.family == "pooled":
            spared = likely_refaults(own.refault_cpu, own.batches)
            # Torch has no pool in a worker, and ranks' pools hold one another up.
            spared += max(0, own.pool_cpu - reading.native_cpu)
            return replace(reading, load=reading.load + spared, load_cpu=reading.load_cpu + spared)
        return reading

    def plain_wait(self, tuned: Tally) -> float:
        """Return how long those batches would have been waited for under the user's settings.

        Loading that got cheaper would have done so anyway. Where it got dearer, our workers may have crowded it.
        But rare slow batches among unchanged others are the data's, though a short reading may have met none.
        """
        if (own := self.own) is None:
            return tuned.wait
        plain = Tally()
        plain.add(own, tuned.batches, tuned.batches * (own.period - own.step))
        cheaper = max(0, plain.load_cpu - tuned.load_cpu) + max(0, plain.load_waiting - tuned.load_waiting)
        if own.is_starved and not own.settings.batches_ahead:  # nothing would have hidden them
            plain.wait += max(0, tuned.rare_load - plain.rare_load)
        return max(0, plain.wait - cheaper / max(1, own.settings.num_workers))

    def plain_period(self) -> float:
        """Return what one of its batches would have taken under the user's settings, with their step."""
        if self.own is None:
            return math.inf
        if not self.tuned.batches:
            return self.own.period
        return self.own.step + self.plain_wait(self.tuned) / self.tuned.batches

    def hidden_wait(self) -> float:
        """Return the plain wait that this phase's longer steps would have covered."""
        if not (self.is_own_stale and (own := self.own)):
            return 0
        loads_beside_the_step = own.settings.batches_ahead or own.wait < own.load - own.step / 2
        if not loads_beside_the_step:
            return 0
        return min(self.slower_steps(self.tuned), self.plain_wait(self.tuned))

    def slower_steps(self, tuned: Tally) -> float:
        """Return what the steps lost, which may be our workers' doing."""
        if self.own is None:
            return 0
        return max(0, tuned.step - tuned.batches * self.own.step)


@dataclass
class _Lead:
    """The waiting that earlier phases saved, and how many batches that put the job ahead of its plain run."""

    seconds: float = 0
    batches: float = 0

    def lost(self, plain_period: float) -> float:
        """Where costs fall with time, the plain run would have made those batches up at the later cost."""
        if not self.batches:
            return 0
        return max(0, self.seconds - self.batches * plain_period)


def _fall_with_an_epoch(batches: list[Batch]) -> bool:
    """Whether their costs fall just where their one new epoch starts, rather than some time near it."""
    starts = [at for at, batch in enumerate(batches) if batch.is_first and at]
    if len(starts) != 1:
        return False
    before = batches[: starts[0]][-_BATCHES_AROUND_A_START:]
    after = batches[starts[0] :][:_BATCHES_AROUND_A_START]
    return _usual_cost(after) < _FALLEN_SHARE * _usual_cost(before)


def _usual_cost(batches: list[Batch]) -> float:
    return statistics.median(batch.load + batch.step for batch in batches)


class Savings:
    """Gets every reading of one loader. Its doubts count against the tuning, so it errs on the low side."""

    def __init__(self, own: Settings) -> None:
        self.readying_seconds = 0.0  # that batches were waited for longer, while workers got ready
        self._waiting_seconds = self._seconds = 0.0
        self.tuned = Tally()
        self._own = own
        self._phase = _Phase()
        self._earlier_waiting = self._earlier_seconds = 0.0
        self._lead = _Lead()
        self._recent: deque[list[Batch]] = deque(maxlen=_READINGS_OF_A_SHIFT)
        self._was_checked = self._was_tuned = False

    @property
    def waiting_seconds(self) -> float:
        """The wait that was saved."""
        return self._waiting_seconds - max(0, self.readying_seconds)

    @property
    def seconds(self) -> float:
        """The same, less what the steps lost."""
        return self._seconds - max(0, self.readying_seconds)

    @property
    def checks(self) -> int:
        """How often the user's settings have been timed again since the job's costs last shifted."""
        return self._phase.checks

    def add(self, window: Window, reading: Reading, *, is_crowded: bool, has_shifted: bool = False) -> None:
        """`is_crowded` says that the cores were full, and `has_shifted` that the job's own costs have changed."""
        self._recent.append(window.batches)
        if has_shifted:
            self._start_phase()
        phase = self._phase
        reading = phase.uncrowded(reading, is_crowded=is_crowded)
        if not is_crowded and reading.settings.cap_native_threads == self._own.cap_native_threads:
            phase.calm_cpu = phase.comparable(reading).load_cpu
        if reading.settings == self._own:
            phase.note_own(reading)
            phase.checks += self._was_tuned
            self._was_checked |= self._was_tuned and self.tuned.batches >= _LEAST_BATCHES
        else:
            phase.tuned.add(phase.comparable(reading), window.taken, window.waited)
            phase.freed_seconds += window.taken * phase.freed_step(reading)
            if phase.own:
                epoch_starts = sum(one.is_first for one in window.batches)
                phase.start_seconds += phase.own.wait_beyond_share(window.taken, epoch_starts)
            self.tuned.add(reading, window.taken, window.waited)
        self._was_tuned = reading.settings != self._own
        phase.longest_period = max(phase.longest_period, phase.plain_period())
        waiting = phase.saved_wait - self._lead.lost(phase.plain_period())
        self._waiting_seconds = self._earlier_waiting + waiting - phase.hidden_wait()
        self._seconds = self._earlier_seconds + waiting - phase.slower_steps(phase.tuned)

    def _start_phase(self) -> None:
        """Costs that shift with a new epoch would have done so at the same batch of the plain run."""
        phase = self._phase
        waiting = phase.saved_wait
        self._earlier_waiting += waiting - phase.hidden_wait()
        self._earlier_seconds += waiting - phase.slower_steps(phase.tuned)
        if waiting > 0 and not _fall_with_an_epoch([one for batches in self._recent for one in batches]):
            self._lead.seconds += waiting
            self._lead.batches += waiting / phase.longest_period
        self._phase = _Phase(phase.own, is_own_stale=True)

    def plain_period(self, reading: Reading) -> float:
        """Return what a batch of that reading would have taken under the user's settings."""
        one = Tally()
        one.add(self._phase.comparable(reading), 1, reading.wait)
        step = reading.step + self._phase.freed_step(reading) - self._phase.slower_steps(one)
        return step + self._phase.plain_wait(one)

    def refutes(self, reading: Reading) -> bool:
        """Whether it waits longer and is slower than the user's settings, even if they had its dearer loading."""
        if (own := self._phase.own) is None or reading.settings == self._own:
            return False
        plain_wait = own.wait + max(0, reading.load - own.load) / max(1, own.settings.num_workers)
        faster_step = max(0, (own.step_alone or own.step) - (reading.step_alone or reading.step))
        lost = reading.wait - plain_wait - faster_step
        return lost > _REFUTING_SHARE * (reading.step + plain_wait)

    def confirms(self, reading: Reading) -> bool:
        """Whether the step and the load cost what they did under the user's settings, which were then not cold."""
        if (own := self._phase.own) is None:
            return False
        is_same_step = math.isclose(reading.step, own.step, rel_tol=_SAME_STEP)
        return is_same_step and math.isclose(reading.load, own.load, rel_tol=_SAME_LOAD)

    @property
    def is_borne_out(self) -> bool:
        """Whether enough of the job shows a gain."""
        least_share = _LEAST_UNCHECKED_SHARE
        if self._was_checked:
            least_share = _LEAST_SHARE
        took = self.tuned.wait + self.tuned.step
        return self.tuned.batches >= _LEAST_BATCHES and self.seconds > least_share * took
