"""Measuring a real workload, over as many launches as that takes."""

import contextlib
import math
import time
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from autotune.errors import AutotuneError
from autotune.model.measure import Check, Facts, LaunchTooShort, OutOfTime, Timing, TrialFailed, Window
from autotune.model.settings import Settings
from autotune.search.launch.diagnose_start import too_soon, why_it_never_trained
from autotune.search.launch.failures import explain, is_unexplained, with_last_lines
from autotune.search.launch.launch import LaunchEnded
from autotune.search.launch.launcher import Launcher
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


@dataclass
class _History:
    """What one launch has been through."""

    greeted_at: int = 0  # batches delivered by then
    delivered: int = 0
    loaded_in_process: bool = False
    has_replayed: bool = False
    patience_seconds: float = _FIRST_PATIENCE_SECONDS

    @property
    def used(self) -> int:
        """Batches, by windows."""
        return self.delivered - self.greeted_at


class Supervisor:
    """The real `Measure`. It decides when a launch is spent, and what the end of one means."""

    def __init__(self, launcher: Launcher) -> None:
        self.deadline = math.inf
        self.launch_seconds = 0.0
        self.most_batches: int | None = None
        self._launcher = launcher
        self._history = _History()
        self._facts: Facts | None = None
        self._safe_settings: Settings | None = None
        self._workers_need_clean_launch = False

    @property
    def launches(self) -> int:
        return self._launcher.launches

    def now(self) -> float:
        return time.monotonic()

    def launch(self, settings: Settings | None = None) -> Facts:
        self._safe_settings = settings
        return self._greet(settings)

    def time(self, window: Window) -> Timing:
        needed = window.warm + window.batches + window.lead_batches
        timing: Timing = self._ask(window, window.settings, needed)
        assert self._launcher.current is not None
        footprint = self._launcher.current.footprint
        ram_bytes = footprint.ram_bytes()
        stop_seconds, self._history.delivered = self._ask(RestOrder(), window.settings, 0)
        return replace(timing, stop_seconds=stop_seconds, ram_bytes=ram_bytes, idle_ram_bytes=footprint.ram_bytes())

    def check(self, settings: Settings, reference: Settings) -> Check:
        check: Check = self._ask(CheckOrder(settings, reference), settings, 0)
        self._history.loaded_in_process = True
        return check

    def _greet(self, settings: Settings | None) -> Facts:
        launcher = self._launcher
        # The caller may have started the first launch, to do other things while it loads.
        launch = (self._facts is None and launcher.current) or launcher.start(settings, self._history.delivered)
        self._history = _History()
        try:
            greeting = launch.ask(None, self.deadline, _FIRST_PATIENCE_SECONDS)
        except LaunchEnded as ended:
            # Only a failure inside the loader can be the settings' fault.
            failed_under = launch.mailbox.all("loading-with-")
            if failed_under and failed_under[0].batches_ahead and ended.ending.kind in ("failed", "hung", "memory"):
                self._fail(ended.ending, failed_under[0])
            error = why_it_never_trained(ended.ending, launch, launcher.target, launcher.log)
            self._launcher.end()
            raise error from None
        self.launch_seconds = self.now() - launch.started_at
        if greeting is None:
            raise AnotherNodeLeads
        facts: Facts = greeting[0]
        self._facts, delivered = facts, greeting[1]
        waiting_seconds = _PATIENCE_IN_BATCHES * facts.batch_seconds * max(1, facts.own.num_workers)
        # A spawned worker repeats the script's imports, and on slow storage looks idle meanwhile.
        spawning_seconds = 0 if facts.start_method == "fork" else _PATIENCE_IN_LAUNCHES * self.launch_seconds
        patience = _LEAST_PATIENCE_SECONDS + waiting_seconds + spawning_seconds
        self._history = _History(delivered, delivered, not (settings or facts.own).processes, False, patience)
        return facts

    def _ask(self, order: Any, settings: Settings, needed_batches: int) -> Any:
        while True:
            clean = self._workers_need_clean_launch and settings.processes > 0
            used = self._history.used
            is_spent = needed_batches > 0 and used > 0 and used + needed_batches > (self.most_batches or math.inf)
            if self._launcher.current is None or is_spent or (clean and self._history.loaded_in_process):
                self._greet(settings if clean else self._safe_settings)
            launch, history = self._launcher.current, self._history
            assert launch is not None
            was_spoilt = history.loaded_in_process
            had_replayed = history.has_replayed and not isinstance(order, RestOrder)
            history.has_replayed |= isinstance(order, Window) and order.replay
            history.loaded_in_process |= not settings.processes
            try:
                return launch.ask(order, self.deadline, history.patience_seconds)
            except LaunchEnded as ended:
                ending = ended.ending
            except (OutOfTime, KeyboardInterrupt):
                self._launcher.end()
                raise
            if ending.kind in ("stopped", "finished") and needed_batches:
                self._ran_out(ending, needed_batches)
            elif self._may_be_spoilt(ending, settings) and was_spoilt and not clean:
                self._workers_need_clean_launch = True
            elif had_replayed and is_unexplained(ending, launch.output()):
                self._launcher.end()  # replayed batches can wreck a model, and the script may notice only now
            else:
                self._fail(ending, settings)

    def _may_be_spoilt(self, ending: Ending, settings: Settings) -> bool:
        """Loading in the training process can leave handles open that break the workers forked later."""
        return settings.processes > 0 and ending.kind == "failed" and "in DataLoader worker process" in ending.text

    def _ran_out(self, ending: Ending, needed_batches: int) -> None:
        output = self._launcher.end()
        lasted = max(ending.delivered, self._history.delivered) - self._history.greeted_at
        if self._history.used:
            self.most_batches = max(lasted, _LEAST_WINDOW_BATCHES)
            return
        # Below what just failed and below the last limit, so that relaunching must end.
        self.most_batches = min(lasted, needed_batches - 1, (self.most_batches or needed_batches) - 1)
        if self.most_batches > _LEAST_WINDOW_BATCHES:
            raise LaunchTooShort
        raise with_last_lines(too_soon(ending, f"after only {ending.delivered} batches"), output, self._launcher.log)

    def _fail(self, ending: Ending, settings: Settings) -> NoReturn:
        output = self._launcher.end()
        if ending.kind == "refused":
            raise AutotuneError(ending.text)
        raise TrialFailed(explain(ending, output, settings))

    def tell_other_nodes(self, order: FinishOrder) -> None:
        if self._facts is None or not self._facts.summary.get("nodes"):
            return
        self.deadline = self.now() + max(_FIRST_PATIENCE_SECONDS, 3 * self.launch_seconds)
        with contextlib.suppress(AutotuneError, TrialFailed, OutOfTime):  # they give up by themselves
            self._ask(order, Settings(), 0)
