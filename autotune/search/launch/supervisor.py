"""Measuring a real workload, over as many launches as that takes."""

import contextlib
import math
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from autotune.errors import AutotuneError
from autotune.model.measure import Check, Facts, LaunchTooShort, OutOfTime, Timing, TrialFailed, Window
from autotune.model.settings import Settings
from autotune.search.guard.journal import Journal, new_journal_dir
from autotune.search.launch.diagnose_start import why_it_never_trained
from autotune.search.launch.failures import explain, is_unexplained, with_last_lines
from autotune.search.launch.launch import Launch, LaunchEnded, Watch
from autotune.search.launch.target import Target
from autotune.search.mailbox import CheckOrder, Ending, FinishOrder, RestOrder

# A loader that is idle for this long, plus ten batches' time, has hung.
_LEAST_PATIENCE_SECONDS = 3.0
_PATIENCE_IN_BATCHES = 10
_PATIENCE_IN_LAUNCHES = 4
# Before a first batch has shown what is normal.
_FIRST_PATIENCE_SECONDS = 120.0
_LEAST_WINDOW_BATCHES = 4


class AnotherNodeLeads(Exception):
    """Rank 0 belongs to another node's supervisor."""


class Supervisor:
    """The real `Measure`."""

    def __init__(self, target: Target, start_method: str | None, watch: Watch) -> None:
        self.deadline = math.inf
        self.launches = 0
        self.launch_seconds = 0.0
        self.most_batches: int | None = None
        self.not_restored: list[str] = []
        self.current: Launch | None = None
        self.watch = watch
        self._target = target
        self._folder = Path(tempfile.mkdtemp(prefix="autotune-"))
        self.log = self._folder / "output.log"
        journal_folder = new_journal_dir() if target.is_command else None
        self._journal = Journal(journal_folder) if journal_folder else None
        self._briefing = replace(
            target.briefing, start_method=start_method, journal=str(journal_folder) if journal_folder else None
        )
        self._early: Launch | None = None
        self._started_at = 0.0
        self._facts: Facts | None = None
        self._safe_settings: Settings | None = None
        self._greeted_at = self._delivered = 0
        self._loaded_in_process = self._has_replayed = False
        self._workers_need_clean_launch = False
        self._patience_seconds = _FIRST_PATIENCE_SECONDS

    def now(self) -> float:
        return time.monotonic()

    def launch(self, settings: Settings | None = None) -> Facts:
        self._safe_settings = settings
        return self._greet(settings)

    def time(self, window: Window) -> Timing:
        needed = window.warm + window.batches + window.lead_batches
        timing: Timing = self._ask(window, window.settings, needed)
        assert self.current is not None
        footprint = self.current.footprint
        ram_bytes = footprint.ram_bytes()
        stop_seconds, self._delivered = self._ask(RestOrder(), window.settings, 0)
        return replace(timing, stop_seconds=stop_seconds, ram_bytes=ram_bytes, idle_ram_bytes=footprint.ram_bytes())

    def check(self, settings: Settings, reference: Settings) -> Check:
        check: Check = self._ask(CheckOrder(settings, reference), settings, 0)
        self._loaded_in_process = True
        return check

    def start(self, settings: Settings | None = None) -> Launch:
        self.end_launch()
        self.launches += 1
        self._started_at, self._has_replayed = self.now(), False
        read_before, self._delivered = self._briefing.batches_read_before + self._delivered, 0
        briefing = self._briefing = replace(self._briefing, warm_up_with=settings, batches_read_before=read_before)
        folder = self._folder / f"launch-{self.launches}"
        self.current = Launch(self._target.command, self._target.environment(), briefing, folder, self.log)
        return self.current

    def start_early(self) -> None:
        """Get the first launch going, for the caller to do other things while it loads."""
        self._early = self.start()

    def has_output(self) -> bool:
        return self.log.exists() and self.log.stat().st_size > 0

    def _greet(self, settings: Settings | None) -> Facts:
        launch, self._early = self._early or self.start(settings), None
        try:
            greeting = launch.ask(None, self.watch, self.deadline, _FIRST_PATIENCE_SECONDS)
        except LaunchEnded as ended:
            # Only a failure inside the loader can be the settings' fault.
            failed_under = launch.mailbox.all("loading-with-")
            if failed_under and failed_under[0].batches_ahead and ended.ending.kind in ("failed", "hung", "memory"):
                self._fail(ended.ending, failed_under[0])
            error = why_it_never_trained(ended.ending, launch, self._target, self.log)
            self.end_launch()
            raise error from None
        self.launch_seconds = self.now() - self._started_at
        if greeting is None:
            raise AnotherNodeLeads
        facts: Facts = greeting[0]
        self._facts, self._greeted_at, self._delivered = facts, greeting[1], greeting[1]
        self._loaded_in_process = not (settings or facts.own).processes
        waiting_seconds = _PATIENCE_IN_BATCHES * facts.batch_seconds * max(1, facts.own.num_workers)
        # A spawned worker repeats the script's imports, and on slow storage looks idle meanwhile.
        spawning_seconds = 0 if facts.start_method == "fork" else _PATIENCE_IN_LAUNCHES * self.launch_seconds
        self._patience_seconds = _LEAST_PATIENCE_SECONDS + waiting_seconds + spawning_seconds
        return facts

    def _ask(self, order: Any, settings: Settings, needed_batches: int) -> Any:
        while True:
            clean = self._workers_need_clean_launch and settings.processes > 0
            left = math.inf if self.most_batches is None else self.most_batches - self._delivered + self._greeted_at
            is_used = needed_batches > 0 and self._delivered > self._greeted_at
            if self.current is None or (left < needed_batches and is_used) or (clean and self._loaded_in_process):
                self._greet(settings if clean else self._safe_settings)
            assert self.current is not None
            was_fresh, was_spoilt = self._delivered == self._greeted_at, self._loaded_in_process
            had_replayed = self._has_replayed and not isinstance(order, RestOrder)
            self._has_replayed |= isinstance(order, Window) and order.replay
            self._loaded_in_process |= not settings.processes
            try:
                return self.current.ask(order, self.watch, self.deadline, self._patience_seconds)
            except LaunchEnded as ended:
                ending = ended.ending
            except (OutOfTime, KeyboardInterrupt):
                self.end_launch()
                raise
            if ending.kind in ("stopped", "finished") and needed_batches:
                self._ran_out(ending, was_fresh, needed_batches)
            elif self._may_be_spoilt(ending, settings) and was_spoilt and not clean:
                self._workers_need_clean_launch = True
            elif had_replayed and is_unexplained(ending, self.current.output()):
                self.end_launch()  # replayed batches can wreck a model, and the script may notice only now
            else:
                self._fail(ending, settings)

    def _may_be_spoilt(self, ending: Ending, settings: Settings) -> bool:
        """Loading in the training process can leave handles open that break the workers forked later."""
        return settings.processes > 0 and ending.kind == "failed" and "in DataLoader worker process" in ending.text

    def _ran_out(self, ending: Ending, was_fresh: bool, needed_batches: int) -> None:
        assert self.current is not None
        output = self.current.output()
        self.end_launch()
        lasted = max(ending.delivered, self._delivered) - self._greeted_at
        if not was_fresh:
            self.most_batches = max(lasted, _LEAST_WINDOW_BATCHES)
            return
        # Below what just failed and below the last limit, so that relaunching must end.
        self.most_batches = min(lasted, needed_batches - 1, (self.most_batches or needed_batches) - 1)
        if self.most_batches > _LEAST_WINDOW_BATCHES:
            raise LaunchTooShort
        what = f"was about to {ending.text}" if ending.kind == "stopped" else "ended"
        raise with_last_lines(
            f"The script {what} after only {ending.delivered} batches, too soon for a trial. Your files are "
            "as they were. For the search, let it train 50 batches or more before it saves or ends.",
            output,
            self.log,
        )

    def _fail(self, ending: Ending, settings: Settings) -> NoReturn:
        assert self.current is not None
        output = self.current.output()
        self.end_launch()
        if ending.kind == "refused":
            raise AutotuneError(ending.text)
        raise TrialFailed(explain(ending, output, settings))

    def tell_other_nodes(self, order: FinishOrder) -> None:
        if self._facts is None or not self._facts.summary.get("nodes"):
            return
        self.deadline = self.now() + max(_FIRST_PATIENCE_SECONDS, 3 * self.launch_seconds)
        with contextlib.suppress(AutotuneError, TrialFailed, OutOfTime):  # they give up by themselves
            self._ask(order, Settings(), 0)

    def end_launch(self) -> None:
        launch, self.current = self.current, None
        if launch is not None:
            launch.end()
            if self._journal:
                self.not_restored += self._journal.restore()
            shutil.rmtree(launch.mailbox.folder, ignore_errors=True)

    def close(self) -> None:
        self.end_launch()
        if self._journal and not self.not_restored:
            self._journal.discard()
        if not self.has_output():
            shutil.rmtree(self._folder, ignore_errors=True)
