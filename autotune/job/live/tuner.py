"""One loader of the job, through all its epochs and rebuilt copies: timing it, and acting on what that shows."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from autotune.findings.finding import Finding
from autotune.guess.evidence import EVERYTHING
from autotune.guess.guessers import GuessersStandby
from autotune.guess.shelf import Shelf
from autotune.job.live import remembered
from autotune.job.live.fleeting import FleetingDatasets
from autotune.job.live.footprint import Footprint
from autotune.job.live.habits import Habits
from autotune.job.live.history import History
from autotune.job.live.lately import Lately
from autotune.job.live.news import News
from autotune.job.live.options import Options
from autotune.job.live.pinning_watch import PinningWatch
from autotune.job.live.ranks import RankWaits
from autotune.job.live.starts import WorkerStarts
from autotune.job.live.timeline import Lap, Stopwatch, Timeline
from autotune.job.live.warm_up import EPOCHS_BEFORE_WORKERS_STAY, warm_up_batches
from autotune.job.tuner import Knowledge, Tuner
from autotune.job.watching import say_from_any_rank
from autotune.loading import accelerator, pinning
from autotune.loading.main_guard import unguarded_script
from autotune.loading.processes import end
from autotune.loading.seeding import has_ranks, rank
from autotune.profiler.line_profile import LineProfile
from autotune.tuning.controller import Change, Controller, Remembered
from autotune.tuning.cost import Cost
from autotune.tuning.limits import Allowed, Room
from autotune.tuning.policy import competes_with_the_step
from autotune.tuning.reading import Reading
from autotune.tuning.settings import Settings

_BATCHES_OF_A_RESTART = 2  # the rehearsal, and the batch that waits for new workers
_NO_ROOM = Room(cores=1, spare_bytes=0, spare_files=0)


class LiveTuner(Tuner):
    """The chooser that times the job, and follows the controller."""

    def __init__(
        self, name: str, own: Settings, options: Options, timeline: Timeline, footprint: Footprint, file: Path
    ) -> None:
        self.lines = LineProfile()
        if rank():  # only the first rank reports, and one that looks at its stack holds up the others
            self.lines = LineProfile(share_of_job=1e-9)
        super().__init__(name, own, say_from_any_rank, self.lines)
        self.only_timed: Finding | None = None  # why
        self.described: dict[str, Any] = {}
        self.trains = True
        self.habits, self.history, self.news = Habits(name), History(own), News(name, own)
        self.rank_waits = RankWaits(name)
        self.fleeting = FleetingDatasets()
        self.starts = WorkerStarts()
        self.length: int | None = None
        self.last_load, self.last_surveying = Cost(), 0.0
        self.last_deciding = 0.0  # the part of the last wait that went on tuning
        self.stopwatch = Stopwatch(timeline, self._receiver)
        self.lately = Lately(self.stopwatch)
        self.spared_seconds = 0.0  # of loading, by the cache
        self.source: Callable[[], Any] = lambda: None  # the dataset that was last used
        self.loader: Callable[[], Any] = lambda: None
        self.iterator: Callable[[], Any] = lambda: None  # that loader's
        earlier = None
        if not options.fresh:
            earlier = remembered.recall(file, own)
        self.controller = Controller(own, earlier, ranks=_world_size())
        self.write_profile: Callable[[], None] = lambda: None
        self.held_at: Settings | None = None  # while workers get ready for the next settings
        self.is_on_first_rank = rank() == 0
        self._options, self._timeline, self._footprint, self._file = options, timeline, footprint, file
        if not options.fresh and remembered.has_deadlocked(file):
            self.known.evidence.hold(Finding("fork_deadlocks"), ["workers"])
        self.unguarded: Finding | None = None
        self._short_epochs: list[int] = []
        self._pinning = PinningWatch(options.pin_memory, is_pinned_already=own.pin_memory)
        self._saved: Settings | None = None
        self._clocks = self._read_clocks()
        self._own_worker_cpu = 0.0

    def is_taken(self, loader: Any) -> bool:
        """Whether another loader than this one is in the middle of an epoch under it."""
        is_under_way = self.iterator() is not None and self.stopwatch.position < (self.length or math.inf)
        return is_under_way and self.loader() is not loader

    def start_epoch(self) -> None:
        position = self.stopwatch.position
        is_whole = self.length is not None and position >= self.length
        if is_whole or not position:
            self._short_epochs = []
        else:
            self._short_epochs = [*self._short_epochs[-1:], position]
        if len(self._short_epochs) == 2:
            self.controller.note_epoch_length(max(self._short_epochs))
        self.stopwatch.start_epoch(last_was_whole=is_whole)

    def may_leave_to_torch(self, dataset: Any, is_needed: bool) -> bool:
        """Note that a pass over it begins. `is_needed` where our iterator has more to do than to load."""
        if self.own != Settings():
            return False
        seconds = math.inf
        if self.controller.settings == self.own and self.length and self.stopwatch.batches and not is_needed:
            seconds = self.length * self.stopwatch.loop_seconds / self.stopwatch.batches
        last_drew = bool(self.known.state.drawn_from)
        self.fleeting.note(dataset, is_known=self.knows(dataset), last_drew=last_drew, pass_seconds=seconds)
        return self.fleeting.is_present

    def learn(self, dataset: Any) -> Knowledge:
        is_new = not self.knows(dataset)
        known = super().learn(dataset)
        known.evidence.is_exact |= self._options.exact or (is_new and self.fleeting.keeps_plain_draws)
        return known

    def _closer_of(self, shelf: Shelf) -> Callable[[], None]:
        """A loop that drops its loader waits for the workers to end."""

        def close() -> None:
            if not shelf.is_empty:
                self.guarded(self.stopwatch.wait_for, shelf.close)
            shelf.close()

        return close

    def settings_for(self, known: Knowledge) -> Settings:
        """Return the settings that the next batch should load with."""
        settings = self.controller.settings
        is_in_doubt = known is not self.known or known.evidence.holds
        if settings is not self.own and (
            self.has_failed or (is_in_doubt and not self._allowed(known).permits(settings))
        ):
            settings = self.own
        if self._pinning.may_pin or not settings.pin_memory:
            return settings
        return replace(settings, pin_memory=False)

    def _receiver(self) -> Callable[[Lap], None]:
        """Return what takes the lap of the batch that was last delivered."""
        cost, settings = self.last_load, self.controller.settings
        if settings.processes:
            self._own_worker_cpu += cost.cpu_seconds
            self._timeline.worker_cpu_seconds += cost.cpu_seconds
        if self.trains and torch.is_grad_enabled():  # otherwise the first rank may have left, with the store
            self.guarded(self.rank_waits.note, self.stopwatch)
        if self.has_failed:
            return _ignore
        if self.held_at:
            return lambda lap: self.controller.note_getting_ready(lap.wait, is_first=lap.is_first)
        # Our own time is left out, or getting rid of it would count as a gain.
        ours = self.last_surveying
        cost = cost._replace(seconds=cost.seconds - ours, cpu_seconds=max(0, cost.cpu_seconds - ours))
        delay = ours / max(1, settings.num_workers)
        if settings == self.own and not settings.processes:
            delay += self.last_deciding
        return partial(self._on_lap, self.controller.switches, cost, delay)

    def _on_lap(self, switches: int, cost: Cost, our_delay: float, lap: Lap) -> None:
        controller = self.controller
        note = partial(self.habits.note, trains=self.trains)
        self.guarded(note, lap, cost.seconds, self.stopwatch, self.known.state)
        self.lately.note()
        if switches != controller.switches:  # the device was still on batches of the settings before
            return
        evidence, window = self.known.evidence, controller.window
        if evidence.has_missed_within(window.taken + 1):
            controller.note_miss()
        # Such a restart comes once, so it says nothing of the settings. What it cost still counts against the gain.
        if evidence.batches - evidence.rehearsed_again_at <= _BATCHES_OF_A_RESTART + controller.settings.processes:
            window.skip = max(window.skip, window.taken + 1)
        wait = max(0, lap.wait - our_delay)
        if lap.is_first and controller.settings == self.own:
            self.starts.note_own_wait(wait - cost.seconds)
        if controller.window.add(wait, lap.step, cost, is_first=lap.is_first):
            self.guarded(self._conclude)

    def judge_last_trial(self) -> None:
        """The job has ended."""
        controller = self.controller
        if controller.settings != controller.kept and controller.window.can_be_judged and not self.has_failed:
            self._conclude()

    def _conclude(self) -> None:
        controller, known = self.controller, self.known
        if known.evidence.is_on_probation and not self.only_timed:
            return
        self._look_for_main_guard()
        allowed, window = self._allowed(known), controller.window
        before, self._clocks = self._clocks, self._read_clocks()
        other_cores = (self._clocks[1] - before[1] - self._own_worker_cpu) / max(self._clocks[0] - before[0], 1e-9)
        self._own_worker_cpu = 0
        restart_seconds = self.starts.borne_out(allowed.restart_seconds(window.settings))
        reading = window.reading(allowed.epoch_batches, restart_seconds, other_cores, has_peers=controller.has_peers)
        has_cause = reading.is_starved or reading.has_busy_pools or allowed.pinning or not window.settings.stock
        has_cause |= allowed.between_steps and competes_with_the_step(reading)
        may_move = has_cause and not self.only_timed
        kept = controller.kept
        change = controller.conclude(reading, allowed, self.room() if may_move else _NO_ROOM)
        if not self._allowed(known).permits(controller.settings):
            if self._allowed(known).permits(controller.kept):
                controller.impose(controller.kept)
            else:
                controller.impose(self.own)
        self._allow_for_warm_up(reading)
        self.lately.note(is_a_change=controller.kept != kept)
        if self._options.out and self.is_on_first_rank and self.history.note(reading, controller.kept):
            self.write_profile()
        may_train = self.trains or torch.is_grad_enabled()
        self.stopwatch.watches_the_step = may_train and self.is_on_first_rank and self._is_fed
        if self.only_timed:
            return
        self._mind_vram(reading)
        self._announce(change)
        if (change or controller.is_settled) and controller.kept != self._saved:
            self.save()
            self.write_profile()

    def _announce(self, change: Change | None) -> None:
        controller = self.controller
        if change:
            self.news.of_change(change.after.settings)
        if controller.has_changed and not self.stopwatch.takes_turns:
            self.news.of_gain(controller.savings)
        if self.known.is_seeded:
            self.news.of_seeding()
        if controller.kept.cap_native_threads and self.known.evidence.has_rounded:
            self.news.of_rounding()

    def _allow_for_warm_up(self, before: Reading) -> None:
        settings, window = self.controller.settings, self.controller.window
        window.skip += warm_up_batches(before, settings, self.known.evidence)
        if self.stands_in(settings) and not self.stands_in(before.settings):
            window.skip += EPOCHS_BEFORE_WORKERS_STAY * (self.length or 0)

    def stands_in(self, settings: Settings) -> bool:
        """Whether workers that stay take the place of the user's own, which wait beside them."""
        return self.starts.forks and settings.persistent_workers > self.own.persistent_workers

    def _look_for_main_guard(self) -> None:
        """Workers that are not forked are tried only after much waiting, and a short job should hear this too."""
        is_needed = not (self.starts.forks or self.own.processes or self.controller.settings.processes)
        script = unguarded_script() if is_needed else None
        if script:
            self.unguarded = Finding("script_would_run_again", script=script, method=self.starts.method)
        else:
            self.unguarded = None

    def save(self) -> None:
        controller = self.controller
        reading, hold = controller.latest or controller.first, self.known.evidence.limits.get("workers")
        if reading and not (self.only_timed or self.has_failed) and self.is_on_first_rank:
            self._saved = controller.kept
            has_deadlocked = hold is not None and hold.kind == "fork_deadlocks"
            remembered.remember(self._file, Remembered(controller.kept, reading.period), has_deadlocked=has_deadlocked)

    @property
    def present_wait(self) -> float:
        """For one batch."""
        if (wait := self.lately.wait()) is not None:
            return wait
        if latest := self.controller.latest:
            return latest.wait
        return self.stopwatch.idle_seconds / max(1, self.stopwatch.batches)

    def room(self) -> Room:
        return self._footprint.room(self.known.evidence.batch_bytes, forks=self.starts.forks)

    @property
    def added_workers(self) -> int:
        """The user's own stay when others take over from them."""
        processes = max(self.controller.settings.processes, self.controller.kept.processes)
        if processes == self.own.processes and not self.stands_in(self.controller.settings):
            return 0
        return processes

    def _read_clocks(self) -> tuple[float, float]:
        return time.perf_counter(), time.process_time() + self._timeline.worker_cpu_seconds

    def _allowed(self, known: Knowledge) -> Allowed:
        own, evidence = self.own, known.evidence
        limits = dict.fromkeys(EVERYTHING) if self.only_timed or self.fleeting.is_present else evidence.limits
        most = self.most_added_workers(known)
        is_held = bool("workers" in limits or self.unguarded or known.why_draws_must_stay)
        draws = bool(known.state.drawn_from)
        # A thread shares the trainer's generators, so no seed can reach its draws.
        may_use_threads = not (own.processes or draws or "threads" in limits)
        # Twice cut short, as by a limit on batches, is how long its epochs are.
        short = math.inf
        if len(self._short_epochs) == 2:
            short = max(*self._short_epochs, self.stopwatch.position)
        return Allowed(
            own=own,
            least_workers=own.processes,
            most_workers=own.processes if is_held else max(most, own.processes),
            worker_step=max(1, own.processes),
            queue=may_use_threads and not (self.cap and self.cap.most == 0),
            unpacking=evidence.stages is None,
            threads=self._options.threads and may_use_threads,
            prefetch=not (own.processes and is_held),
            hand_over=not set(limits) >= set(EVERYTHING),
            pinning="pinning" not in limits and self._pinning.may_add(evidence),
            capping=not (evidence.is_exact or "capping" in limits or is_held),
            between_steps=accelerator.kind() == "cpu" and evidence.stages is None and not self.controller.has_peers,
            epoch_batches=max(1, min(self.length or math.inf, short)),
            start_seconds=self.starts.seconds_each,
            forks=self.starts.forks,
            workers_stay=self._shelf.is_of_use and self.starts.forks and not own.processes,
            may_persist=self._shelf.is_of_use and self.starts.forks and own.processes > 0 and not is_held,
        )

    def _on_setback(self, finding: Finding | None) -> None:
        super()._on_setback(finding)
        self.controller.impose(self.own)
        if finding and finding.kind == "fork_deadlocks":
            self.save()

    @property
    def has_added(self) -> bool:
        settings = self.controller.settings
        return settings.batches_ahead > self.own.batches_ahead or self.stands_in(settings)

    def shed(self, shortage: Finding) -> None:
        """Give up half of what was added."""
        running, own = self.controller.settings, self.own
        if not self.has_added:
            return
        count = own.processes + max(0, running.processes - own.processes) // 2
        count = min(count - count % max(1, own.processes), running.processes)
        self._cap_workers(count, shortage)
        self._shelf.clear()
        end(GuessersStandby.shared().workers)
        fewer = own
        if count > own.processes:
            fewer = running.updated(num_workers=count, prefetch_factor=min(2, running.prefetch_factor or 2))
        self.controller.impose(fewer)
        self._tell(shortage, f"down to {fewer.describe()}")

    def note_batch(self, batch: Any) -> None:
        self._pinning.note(batch, self.known.evidence)

    def mind_edits(self) -> None:
        """The loop has come for another batch."""
        if self._pinning.finds_first_edit():
            self.known.evidence.hold(None, ["pinning"])
            if self.controller.settings.pin_memory:
                self._tell(Finding("batch_is_edited"), "warning: no longer pinned")

    def _mind_vram(self, reading: Reading) -> None:
        could_pin = self._pinning.may_pin
        finding = self._pinning.judge(reading)
        if self._pinning.may_pin != could_pin:
            self.controller.impose(replace(self.controller.kept, pin_memory=self.own.pin_memory))
            pinning.release_pinned_memory()
        if finding:
            self._tell(finding, "warning: no longer pinned")

    @property
    def _is_fed(self) -> bool:
        latest = self.controller.latest
        return latest is not None and self.controller.is_settled and not latest.is_starved

    def step_findings(self) -> list[Finding]:
        """What could help, if the step is the limit."""
        timeline = self._timeline
        is_the_limit = self._is_fed and timeline.step_seconds > timeline.wait_seconds
        if not is_the_limit:
            return []
        return timeline.step_watch.findings()


def _world_size() -> int:
    if has_ranks():
        return torch.distributed.get_world_size()
    return 1


def _ignore(_lap: Lap) -> None:
    pass
