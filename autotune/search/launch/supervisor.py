"""Measuring a real workload, over as many launches as that takes."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from autotune.errors import AutotuneError
from autotune.findings.kind import NEEDS_NONE
from autotune.search.guard import signals
from autotune.search.launch.diagnose_start import too_soon, why_it_never_trained
from autotune.search.launch.failures import explain, is_unexplained, with_last_lines
from autotune.search.launch.launch import LaunchEnded
from autotune.search.launch.launcher import Launcher
from autotune.search.mailbox import CheckOrder, Ending, FinishOrder, RestOrder, SurveyOrder
from autotune.tuning.measure import Check, Facts, LaunchTooShort, OtherLoader, OutOfTime, Timing, TrialFailed, Window
from autotune.tuning.settings import Settings

# A loader that is idle for this long, plus ten batches' time, has hung.
_LEAST_PATIENCE_SECONDS = 3.0
_PATIENCE_IN_BATCHES = 10
_PATIENCE_IN_LAUNCHES = 4
# Before a first batch has shown what is normal.
_FIRST_PATIENCE_SECONDS = 120.0
_LEAST_WINDOW_BATCHES = 4
_WHY = {"stopped": "since the script was about to {}", "finished": "since the script has ended"}


class AnotherNodeLeads(Exception):
    """Rank 0 belongs to another node's supervisor."""


class TrainsLater(Exception):
    """The loader that was being searched only came before the training."""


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
        """Return how many batches its windows have taken."""
        return self.delivered - self.greeted_at


class Supervisor:
    """The real `Measure`. It decides when a launch is spent, and what the end of one means."""

    def __init__(self, launcher: Launcher, say: Callable[[str], None] = lambda text: None) -> None:
        self.deadline = math.inf
        self.excuses_slow_steps = False  # whether its clock stops for them, as it may if the user set no budget
        self._say = say
        self._excused_seconds = 0.0
        self._why_relaunch = ""
        self._earlier_launches = launcher.launches - bool(launcher.current)
        self.launch_seconds = 0.0
        self.most_batches: int | None = None
        self._launcher = launcher
        self._history = _History()
        self._facts: Facts | None = None
        self._safe_settings: Settings | None = None
        self._workers_need_clean_launch = False

    @property
    def launches(self) -> int:
        return self._launcher.launches - self._earlier_launches

    def now(self) -> float:
        return time.monotonic() - self._excused_seconds

    def _excuse(self, seconds: float) -> None:
        self._excused_seconds += seconds * self.excuses_slow_steps

    def _real_deadline(self) -> float:
        return self.deadline + self._excused_seconds

    def launch(self, settings: Settings | None = None, why: str = "") -> Facts:
        self._why_relaunch = why or self._why_relaunch
        self._safe_settings = settings
        return self._greet(settings)

    def turn_to(self, why: str, **briefing: Any) -> None:
        """Forget this loader. The next launch looks for another."""
        self._launcher.end()
        self._launcher.briefing = replace(self._launcher.briefing, batches_read_before=0, **briefing)
        self._history, self._why_relaunch, self._earlier_launches = _History(), why, self._launcher.launches
        self.most_batches, self._workers_need_clean_launch = None, False

    def time(self, window: Window) -> Timing:
        needed = window.warm + window.batches + window.lead_batches
        timing: Timing = self._ask(window, window.settings, needed)
        assert self._launcher.current is not None
        footprint = self._launcher.current.footprint
        ram_bytes = footprint.ram_bytes()
        stop_seconds, files_kept, self._history.delivered = self._ask(RestOrder(), window.settings, 0)
        timing = replace(timing, stop_seconds=stop_seconds, files_kept=files_kept)
        return replace(timing, ram_bytes=ram_bytes, idle_ram_bytes=footprint.ram_bytes())

    def other_loaders(self) -> tuple[OtherLoader, ...]:
        others: tuple[OtherLoader, ...] = self._ask(SurveyOrder(), Settings(), 0)
        return others

    def check(self, settings: Settings, reference: Settings) -> Check:
        check: Check = self._ask(CheckOrder(settings, reference), settings, 0)
        self._history.loaded_in_process = True
        return check

    def _greet(self, settings: Settings | None) -> Facts:
        launcher = self._launcher
        if self._why_relaunch:
            self._say(f"launching again, {self._why_relaunch}")
        # The caller may have started the first launch, to do other things while it loads.
        # A job that does not train may write a file for each sample, so it keeps to its own order.
        read = 0
        if self._facts and self._facts.trains:
            read = self._history.delivered
        launch = (self._facts is None and launcher.current) or launcher.start(settings, read)
        self._history, self._why_relaunch = _History(), ""
        launch.on_waiting, launch.on_slow_step = self._say, self._excuse
        try:
            greeting = launch.ask(None, self._real_deadline, _FIRST_PATIENCE_SECONDS)
        except LaunchEnded as ended:
            # Only a failure inside the loader can be the settings' fault.
            failed_under = launch.mailbox.all("loading-with-")
            if failed_under and failed_under[0].batches_ahead and ended.ending.kind in ("failed", "hung", "memory"):
                self._fail(ended.ending, failed_under[0])
            error = why_it_never_trained(ended.ending, launch, launcher.target, launcher.log)
            self._launcher.end()
            raise error from None
        self.launch_seconds = time.monotonic() - launch.started_at
        if greeting is None:
            raise AnotherNodeLeads
        facts: Facts = greeting[0]
        self._facts, delivered = facts, greeting[1]
        waiting_seconds = _PATIENCE_IN_BATCHES * facts.batch_seconds * max(1, facts.own.num_workers)
        # A spawned worker repeats the script's imports, and on slow storage looks idle meanwhile.
        if facts.start_method != "fork":
            waiting_seconds += _PATIENCE_IN_LAUNCHES * self.launch_seconds
        self._history = _History(
            greeted_at=delivered,
            delivered=delivered,
            loaded_in_process=not (settings or facts.own).processes,
            patience_seconds=_LEAST_PATIENCE_SECONDS + waiting_seconds,
        )
        return facts

    def _ask(self, order: Any, settings: Settings, needed_batches: int) -> Any:
        while True:
            clean = self._workers_need_clean_launch and settings.processes > 0
            used = self._history.used
            is_spent = needed_batches > 0 and used > 0 and used + needed_batches > (self.most_batches or math.inf)
            if self._launcher.current is None or is_spent or (clean and self._history.loaded_in_process):
                if is_spent:
                    self._why_relaunch = f"since the script saves or ends after about {self.most_batches} batches"
                self._why_relaunch = self._why_relaunch or "since loading without workers leaves state that breaks them"
                self._greet(settings if clean else self._safe_settings)
            launch, history = self._launcher.current, self._history
            assert launch is not None
            was_spoilt = history.loaded_in_process
            had_replayed = history.has_replayed and not isinstance(order, RestOrder)
            history.has_replayed |= isinstance(order, Window) and order.replay
            history.loaded_in_process |= not settings.processes
            try:
                signals.interrupt_if_signalled()
                return launch.ask(order, self._real_deadline, history.patience_seconds)
            except LaunchEnded as ended:
                ending = ended.ending
            except (OutOfTime, KeyboardInterrupt):
                self._launcher.end()
                raise
            self._why_relaunch = _WHY.get(ending.kind, "since the last trial ended it").format(ending.text)
            if ending.kind == "trains_later":
                self._launcher.end()
                raise TrainsLater
            if ending.kind in ("stopped", "finished") and needed_batches:
                self._ran_out(ending, needed_batches)
            elif self._may_be_spoilt(ending, settings) and was_spoilt and not clean:
                self._workers_need_clean_launch = True
            elif had_replayed and is_unexplained(ending, launch.output()):
                self._launcher.end()  # replayed batches can wreck a model, and the script may notice only now
            else:
                self._fail(ending, settings)

    def _may_be_spoilt(self, ending: Ending, settings: Settings) -> bool:
        """Return whether a handle that loading in the training process left open may have broken the workers."""
        return settings.processes > 0 and ending.kind == "failed" and "in DataLoader worker process" in ending.text

    def _ran_out(self, ending: Ending, needed_batches: int) -> None:
        output = self._launcher.end()
        if self.most_batches is None and self._launcher.target.is_command:
            self._say(f"the script saves or ends early, so this search will launch it often. {NEEDS_NONE}")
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
