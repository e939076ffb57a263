"""One loader of the job, through all its epochs and rebuilt copies: timing it, and acting on what that shows."""

import math
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from autotune.job.live import remembered
from autotune.job.live.footprint import Footprint
from autotune.job.live.options import Options
from autotune.job.live.timeline import Stopwatch, Timeline
from autotune.job.live.vetting import EVERYTHING, Aspect, Vetting
from autotune.job.record import Once
from autotune.job.watching import say, say_from_any_rank
from autotune.loading import pinning
from autotune.loading.line_profile import LineProfile
from autotune.loading.main_guard import unguarded_script
from autotune.loading.processes import end
from autotune.loading.seeding import has_ranks, rank
from autotune.model.controller import Change, Controller, Remembered
from autotune.model.findings import Finding
from autotune.model.policy import Allowed, Room, cores_are_full
from autotune.model.reading import Reading
from autotune.model.settings import LEAST_FREE_VRAM_SHARE, Settings
from autotune.units import MB, format_period

# Starting and stopping one, until that has been measured.
_FORK_SECONDS, _SPAWN_SECONDS = 0.04, 3.0
# A worker that we added is hung after this long, or after so many times the slowest batch so far.
_LEAST_PATIENCE_SECONDS, _PATIENCE_RATIO, _IMPORT_PATIENCE_SECONDS = 5.0, 20, 90.0
# A cap on workers is lifted after this long, which doubles with each.
_FIRST_CAP_SECONDS = 600.0
_LEAST_PINNED_BYTES = 1 * MB
_SUDDEN_SLOWDOWN = 3
# A job's first batches can be slower than its later ones would have been.
_FEW_BATCHES = 10
_NO_ROOM = Room(cores=1, spare_bytes=0, spare_files=0)
_ABOUT_THE_COUNT = ("worker_lost", "worker_hung", "batch_not_received")
_ASPECTS: dict[str, tuple[Aspect, ...]] = {
    "batch_not_finished": ("pinning",),
    "vram_is_full": ("pinning",),
    "steps_slowed": ("pinning",),
    "cap_changes_batches": ("capping",),
    "draws_under_exact": ("count", "threads"),
}


class Tuner:
    def __init__(
        self, name: str, own: Settings, options: Options, timeline: Timeline, footprint: Footprint, file: Path
    ) -> None:
        self.name = name
        self.own = own
        self.only_timed: Finding | None = None  # why
        self.described: dict[str, Any] = {}
        self.trains = True
        self.start_method = "fork"
        self.length: int | None = None
        self.last_load, self.last_surveying = (0.0, 0.0, 0.0), 0.0
        self.worker_starts, self.start_seconds = 0, 0.0
        self.stopwatch = Stopwatch(timeline, self._on_batch)
        self.vetting = Vetting(own)
        self.lines = LineProfile()
        self.controller = Controller(
            own, None if options.fresh else remembered.recall(file, own), has_peers=has_ranks()
        )
        self.on_news: Callable[[], None] = lambda: None
        self.has_failed = False
        self.held_at: Settings | None = None  # while workers get ready for the next settings
        self.is_on_first_rank = rank() == 0
        self._options, self._timeline, self._footprint, self._file = options, timeline, footprint, file
        self._vettings: dict[int, Vetting] = {}
        self._cap: tuple[int, float, Finding] | None = None  # most workers, until when, and why
        self._caps = 0
        self._unguarded: Finding | None = None
        self._short_epochs: list[int] = []
        self._may_pin = options.pin_memory != "never"
        self._least_step = math.inf
        self._slowest_load = 0.0
        self._saved: Settings | None = None
        self._clocks = self._read_clocks()
        self._own_worker_cpu = 0.0
        self._tell = Once(say_from_any_rank, name)

    @property
    def forks(self) -> bool:
        return self.start_method == "fork"

    def guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Whatever goes wrong here ends the tuning, never the job."""
        try:
            return action(*arguments)
        except Exception as error:
            self.give_up(error)
            return None

    def give_up(self, error: Exception) -> None:
        self.has_failed = True
        self._tell(Finding("own_error", error=f"{type(error).__name__}: {error}"), "back to your settings")

    def vet(self, dataset: Any) -> Vetting:
        """A loader that is made anew may come with a dataset that nothing has checked."""
        if (vetting := self._vettings.get(id(dataset))) is None:
            vetting = Vetting(self.own)
            vetting.limits |= self.vetting.limits
            vetting.state.on_setback, vetting.state.lines = self._on_setback, self.lines
            if hasattr(type(dataset), "__weakref__"):
                self._vettings[id(dataset)] = vetting
                weakref.finalize(dataset, self._vettings.pop, id(dataset), None).atexit = False
        self.vetting = vetting
        self._set_patience()
        return vetting

    def start_epoch(self) -> None:
        position = self.stopwatch.position
        is_whole = self.length is not None and position >= self.length
        self._short_epochs = [] if is_whole or not position else [*self._short_epochs[-1:], position]
        self.stopwatch.start_epoch(last_was_whole=is_whole)

    def settings_for(self, vetting: Vetting) -> Settings:
        """For the next batch."""
        settings = self.controller.settings
        if settings is not self.own and (
            self.has_failed or vetting.is_watching or vetting.limits is not self.vetting.limits
        ):
            is_fine = not (self.has_failed or vetting.is_watching) and self._allowed(vetting).permits(settings)
            settings = settings if is_fine else self.own
        return settings if self._may_pin or not settings.pin_memory else replace(settings, pin_memory=False)

    def _on_batch(self, wait: float, starved: float, step: float, is_first: bool) -> None:
        load, load_cpu, native_cpu = self.last_load
        if self.controller.settings.processes:
            self._own_worker_cpu += load_cpu
            self._timeline.worker_cpu_seconds += load_cpu
        if ours := self.last_surveying:  # or getting rid of our own delay would count as a gain
            delay = ours / max(1, self.controller.settings.num_workers)
            wait, starved = max(0, wait - delay), max(0, starved - delay)
            load, load_cpu = load - ours, max(0, load_cpu - ours)
        is_counted = not (self.has_failed or self.held_at)
        if is_counted and self.controller.window.add(wait, starved, step, load, load_cpu, is_first, native_cpu):
            self.guarded(self._conclude)

    def _conclude(self) -> None:
        controller, vetting = self.controller, self.vetting
        if vetting.is_watching and not self.only_timed:
            return
        vetting.update()
        self._look_for_main_guard()
        allowed, window = self._allowed(vetting), controller.window
        before, self._clocks = self._clocks, self._read_clocks()
        other_cores = (self._clocks[1] - before[1] - self._own_worker_cpu) / (self._clocks[0] - before[0])
        self._own_worker_cpu = 0
        reading = window.reading(
            allowed.epoch_batches, allowed.restart_seconds(window.settings), other_cores, has_peers=controller.has_peers
        )
        self._slowest_load = max(self._slowest_load, reading.slowest_load)
        has_cause = reading.is_starved or reading.has_busy_pools or allowed.pinning or not window.settings.stock
        may_move = has_cause and not self.only_timed
        change = controller.conclude(reading, allowed, self.room() if may_move else _NO_ROOM)
        if self.own.processes and controller.settings.processes > window.settings.processes:
            vetting.workers_are_current()
        if not self._allowed(vetting).permits(controller.settings):
            is_kept_fine = self._allowed(vetting).permits(controller.kept)
            controller.impose(controller.kept if is_kept_fine else self.own)
        may_train = self.trains or torch.is_grad_enabled()
        self.stopwatch.watches_the_step = may_train and self.is_on_first_rank and self._is_fed
        if self.only_timed:
            return
        self._set_patience()
        self._mind_vram(reading)
        if change:
            say(f"{self.name} {_wording(change, self.own)}")
        if vetting.state.drawn_from and not vetting.is_exact:
            self.say_it_is_seeded()
        if controller.kept.cap_native_threads and vetting.state.audit and vetting.state.audit.has_rounded:
            say(f"{self.name} gives other last bits with native threads capped (--exact keeps the plain run's)")
        if (change or controller.is_settled) and controller.kept != self._saved:
            self.save()
            self.on_news()

    def _look_for_main_guard(self) -> None:
        """Workers that are not forked are tried only after much waiting, and a short job should hear this too."""
        is_needed = not (self.forks or self.own.processes or self.controller.settings.processes)
        script = unguarded_script() if is_needed else None
        self._unguarded = Finding("script_would_run_again", script=script, method=self.start_method) if script else None

    def say_it_is_seeded(self) -> None:
        say(
            f"{self.name} draws random numbers, so each batch gets a seed of its own: a seeded run repeats whatever "
            "is tuned, but differs from the plain run (--exact keeps those draws)"
        )

    def save(self) -> None:
        controller = self.controller
        if controller.latest and not (self.only_timed or self.has_failed) and self.is_on_first_rank:
            self._saved = controller.kept
            remembered.remember(self._file, Remembered(controller.kept, controller.latest.period))

    def room(self) -> Room:
        return self._footprint.room(self.vetting.batch_bytes, forks=self.forks)

    def _read_clocks(self) -> tuple[float, float]:
        return time.perf_counter(), time.process_time() + self._timeline.worker_cpu_seconds

    def _allowed(self, vetting: Vetting) -> Allowed:
        own, limits = self.own, dict.fromkeys(EVERYTHING) if self.only_timed else vetting.limits
        cap = self._cap[0] if self._cap and time.perf_counter() < self._cap[1] else math.inf
        # Twice cut short, as by a limit on batches, is how long its epochs are.
        short = max(*self._short_epochs, self.stopwatch.position) if len(self._short_epochs) == 2 else math.inf
        start_seconds = _FORK_SECONDS if self.forks else _SPAWN_SECONDS
        if self.forks and self.worker_starts:
            start_seconds = self.start_seconds / self.worker_starts
        is_worth_pinning = self._may_pin and vetting.batch_bytes >= _LEAST_PINNED_BYTES and "pinning" not in limits
        return Allowed(
            own=own,
            least_workers=own.processes if "count" in limits or own.persistent_workers else min(1, own.processes),
            most_workers=own.processes if "count" in limits or self._unguarded else cap,
            queue="threads" not in limits and cap > 0,
            threads=self._options.threads and "threads" not in limits,
            prefetch=not (own.processes and "prefetch" in limits),
            hand_over=not set(limits) >= set(EVERYTHING),
            pinning=is_worth_pinning and pinning.training_cuda_device() is not None and not self._vram_objection(),
            # What holds the count also keeps a new worker from checking a batch.
            capping=not (vetting.is_exact or "capping" in limits or "count" in limits),
            epoch_batches=max(1, min(self.length or math.inf, short)),
            start_seconds=start_seconds,
            forks=self.forks,
        )

    def _set_patience(self) -> None:
        seconds = max(_LEAST_PATIENCE_SECONDS, _PATIENCE_RATIO * self._slowest_load)
        self.vetting.state.patience_seconds = seconds + (0 if self.forks else _IMPORT_PATIENCE_SECONDS)

    def _on_setback(self, finding: Finding) -> None:
        """The feed is back under the user's settings."""
        running = self.controller.settings
        if finding.kind in _ABOUT_THE_COUNT:
            self._cap_workers(max(self.own.processes, running.processes // 2), finding)
        elif finding.scope == "processes" or (finding.kind == "fails_elsewhere" and running.processes):
            self.vetting.limit(finding, *(EVERYTHING if self.own.processes else ("count",)))
        elif finding.kind == "fails_elsewhere":
            self.vetting.limit(finding, "threads")
        else:
            self.vetting.limit(finding, *_ASPECTS.get(finding.kind, EVERYTHING))
        if running != self.own or finding.kind in _ABOUT_THE_COUNT:
            self._tell(finding, "back to your settings")
            self.controller.impose(self.own)

    def _cap_workers(self, most: int, finding: Finding) -> None:
        self._cap = most, time.perf_counter() + _FIRST_CAP_SECONDS * 2 ** min(self._caps, 10), finding
        self._caps += 1

    @property
    def has_added(self) -> bool:
        return self.controller.settings.batches_ahead > self.own.batches_ahead

    def shed(self, shortage: Finding) -> None:
        """Give up half of what was added."""
        running, own = self.controller.settings, self.own
        if not self.has_added:
            return
        count = own.processes + max(0, running.processes - own.processes) // 2
        count = min(count, running.processes)
        self._cap_workers(count, shortage)
        end(self.vetting.state.standby.workers)
        fewer = running.updated(num_workers=count, prefetch_factor=min(2, running.prefetch_factor or 2))
        self.controller.impose(settings := fewer if count > own.processes else own.updated(num_workers=count))
        self._tell(shortage, f"down to {settings.describe()}")

    def _vram_objection(self) -> Finding | None:
        if self._options.pin_memory == "allow" or not pinning.vram_can_spill():
            return None
        share = pinning.free_vram_share()
        return Finding("vram_is_full", share=share) if share is not None and share < LEAST_FREE_VRAM_SHARE else None

    def _mind_vram(self, reading: Reading) -> None:
        self._least_step = min(self._least_step, reading.step)
        is_pinning = self._may_pin and reading.settings.pin_memory and pinning.can_pin()
        if not (is_pinning and pinning.vram_can_spill()) or self._options.pin_memory == "allow":
            return
        ratio = reading.step / max(self._least_step, 1e-3)
        slowed = Finding("steps_slowed", ratio=ratio) if ratio > _SUDDEN_SLOWDOWN else None
        if finding := self._vram_objection() or slowed:
            self._may_pin = False
            self.controller.impose(replace(self.controller.kept, pin_memory=self.own.pin_memory))
            pinning.release_pinned_memory()
            self._tell(finding, "warning: no longer pinned")

    @property
    def _is_fed(self) -> bool:
        latest = self.controller.latest
        return latest is not None and self.controller.is_settled and not latest.is_starved

    def step_findings(self) -> list[Finding]:
        """What could help, if the step is the limit."""
        timeline = self._timeline
        is_the_limit = self._is_fed and timeline.step_seconds > timeline.wait_seconds
        return timeline.step_watch.findings() if is_the_limit else []

    def why_it_waits(self) -> Finding | None:
        """As far as that is known."""
        latest = self.controller.latest
        capped = self._cap[2] if self._cap and time.perf_counter() < self._cap[1] else None
        is_full = latest and latest.load and cores_are_full(latest, self.room().cores)
        limit = next(filter(None, self.vetting.limits.values()), self._unguarded)
        if latest and latest.has_busy_pools and self.vetting.is_exact:
            limit = limit or Finding("cap_under_exact")
        starting = Finding("workers_still_starting") if self.held_at else None
        return self.only_timed or limit or capped or starting or (Finding("cores_are_full") if is_full else None)


def _wording(change: Change, own: Settings) -> str:
    before, after = change.before, change.after
    action = "goes back to your settings" if after.settings == own else f"now uses {after.settings.describe()}"
    if not change.is_faster:
        return f"{action}, and is no slower" if not before.is_starved else f"{action}, and waits less"
    basis = f" (from a sample of only {before.batches})" if before.batches < _FEW_BATCHES else ""
    return f"{action}: {format_period(before.period)} a batch before{basis}, {format_period(after.period)} now"
