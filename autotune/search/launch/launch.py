"""One start of the workload, watched for hangs and for memory."""

import contextlib
import math
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.cache import place
from autotune.findings.finding import Finding
from autotune.probe.machine import ram_headroom_bytes
from autotune.search.launch.failures import KILLED, exit_ending
from autotune.search.launch.footprint import Footprint
from autotune.search.launch.unhooked import HOOK_DID_NOT_LOAD, unhooked_pids
from autotune.search.mailbox import FOLDER_VARIABLE, POLL_SECONDS, Briefing, Ending, Mailbox
from autotune.tuning.measure import OutOfTime

_MEMORY_CHECK_SECONDS = 0.05
_SLOW_CHECK_SECONDS = 0.5
_HOOK_CHECK_SECONDS = 0.1
_LOG_TAIL_BYTES = 20_000
# A tree that uses less of a core than this is waiting, not working.
_IDLE_CPU_SHARE = 0.1
# A loader that is busy gets this many times longer before it counts as hung.
_BUSY_PATIENCE = 20
# The script's own code may be compiling a large model.
_LONGEST_STEP_SECONDS = 1800.0
_SECONDS_BEFORE_A_WORD = 10.0
# Windows grows its page file on demand, so there RAM is short only if it stays so.
_LOW_READINGS = 100 if sys.platform == "win32" else 1


class LaunchEnded(Exception):
    """The launch cannot answer any more."""

    def __init__(self, ending: Ending) -> None:
        self.ending = ending


@dataclass(frozen=True)
class Watch:
    """The limits on a launch's memory."""

    ram_budget_bytes: int | None
    ram_reserve_bytes: int  # stop when the machine has less left, before the kernel kills something
    tasks_on_node: int = 1  # that each run a search like this one


class Launch:
    """A running command under its reaper, and the mailbox through which it takes orders."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        briefing: Briefing,
        folder: Path,
        log: Path,
        watch: Watch,
    ) -> None:
        folder.mkdir()
        self.mailbox = Mailbox(folder)
        self.mailbox.put("briefing", briefing)
        self.started_at = time.monotonic()
        self._log = log
        self._watch = watch
        self._orders = 0
        self.on_slow_step: Callable[[float], None] = lambda seconds: None  # told of each further stretch
        self.on_waiting: Callable[[str], None] = lambda what: None
        # Its own group, so that Ctrl-C reaches only us and the script's `finally` never runs.
        apart: dict[str, Any] = {"start_new_session": True}
        if sys.platform == "win32":
            apart = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        # runpy, because running the file would put its folder on the import path.
        reaper = [sys.executable, "-c", "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"]
        with log.open("ab") as output:
            self._log_start = output.tell()
            self._reaper = subprocess.Popen(
                [*reaper, str(Path(__file__).with_name("reaper.py")), str(folder / "exit"), *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**environment, FOLDER_VARIABLE: str(folder)},
                **apart,
            )
        self.footprint = Footprint(self._reaper.pid, watch.tasks_on_node)
        if briefing.journal:
            # A thread, because the supervisor is busy importing at just this time.
            threading.Thread(target=self._stop_if_unhooked, daemon=True).start()

    def _stop_if_unhooked(self) -> None:
        seen_before: set[int] = set()
        with contextlib.suppress(OSError):  # the folder goes when the launch ends
            while not self.mailbox.has("stepped") and self._reaper.poll() is None:
                seen = unhooked_pids(self.footprint.processes())
                # Twice, since a wrapper's one-line probe is over sooner than any training starts.
                if seen & seen_before and not self.mailbox.all("loader-"):
                    self.mailbox.put("ending-unhooked", Ending("refused", HOOK_DID_NOT_LOAD))
                    self.end()
                seen_before = seen
                time.sleep(_HOOK_CHECK_SECONDS)

    def ask(self, order: Any, deadline: float | Callable[[], float], patience_seconds: float = math.inf) -> Any:
        """Send an order and wait for its reply. None asks for the greeting that a launch starts with."""
        if order is not None:
            self.mailbox.put(f"order-{self._orders}", order)
            self._orders += 1
        return self.wait_for([f"reply-{self._orders}", "follower"], deadline, patience_seconds)

    def wait_for(
        self, names: Sequence[str], deadline: float | Callable[[], float], patience_seconds: float = math.inf
    ) -> Any:
        memory_checked = slow_checked = time.monotonic()
        stall, low_readings = _Stall(self, patience_seconds), 0
        while True:
            for name in names:
                if self.mailbox.has(name):
                    return self.mailbox.get(name)
            now = time.monotonic()
            if now - memory_checked > _MEMORY_CHECK_SECONDS:
                memory_checked = now
                if now > (deadline() if callable(deadline) else deadline):
                    raise OutOfTime
                self._raise_if_ended()
                low_readings += 1
                if (left := ram_headroom_bytes()) >= self._reserve_bytes:
                    low_readings = 0
                if low_readings >= _LOW_READINGS:
                    raise LaunchEnded(Ending("memory", finding=Finding("ram_ran_low", left=left)))
            if now - slow_checked > _SLOW_CHECK_SECONDS:
                slow_checked = now
                if (budget := self._watch.ram_budget_bytes) and self.footprint.exceeds(budget):
                    raise LaunchEnded(Ending("memory", finding=Finding("over_ram_budget", budget=budget)))
                if stall.is_hung(now):
                    raise LaunchEnded(Ending("hung", self.where_it_is()))
            time.sleep(POLL_SECONDS)

    @property
    def _reserve_bytes(self) -> int:
        """Return 0 while the script starts as it would without us, and where the user has set the limit."""
        if not self._orders or self._watch.ram_budget_bytes:
            return 0
        return self._watch.ram_reserve_bytes

    def _raise_if_ended(self) -> None:
        exited = self.mailbox.has("exit") or self._reaper.poll() is not None
        # A recorded reason outranks the exit code: stopping one rank makes its peers crash.
        if endings := self.mailbox.all("ending-"):
            raise LaunchEnded(endings[0])
        if not exited:
            return
        code = KILLED  # unless the reaper lived to record another
        if self.mailbox.has("exit"):
            code = int((self.mailbox.folder / "exit").read_text())
        if code:
            raise LaunchEnded(exit_ending(code))
        raise LaunchEnded(Ending("finished", delivered=min(self.mailbox.all("delivered-"), default=0)))

    def where_it_is(self) -> str:
        self.mailbox.put("tell-stacks")
        time.sleep(_SLOW_CHECK_SECONDS)
        (self.mailbox.folder / "tell-stacks").unlink()
        places = [place for places in self.mailbox.all("stack-") for place in places]
        # A thread that is loading comes first, and then the place where most threads are.
        _, line = max(places, key=lambda place: (place[0], places.count(place)), default=(False, ""))
        return str(line)

    def output(self) -> str:
        """Return the end of what this launch printed."""
        with contextlib.suppress(FileNotFoundError), self._log.open("rb") as log:  # a cleaner may empty /tmp
            log.seek(max(self._log_start, self._log.stat().st_size - _LOG_TAIL_BYTES))
            return log.read().decode(errors="replace")
        return ""

    def end(self) -> None:
        """Return once the reaper has ended every process of the launch."""
        assert self._reaper.stdin is not None
        self._reaper.stdin.close()
        while True:
            try:
                self._reaper.wait()
                place.sweep()
                return
            except KeyboardInterrupt:  # files must not be restored while something can still write them
                continue


@dataclass(frozen=True)
class _CpuReading:
    """The CPU time that a launch had used at one moment."""

    at: float
    cpu_seconds: float


class _Stall:
    """Tells a hung launch from a slow one, by its heartbeats and its CPU time."""

    def __init__(self, launch: Launch, patience_seconds: float) -> None:
        self._launch = launch
        self._patience_seconds = patience_seconds
        self._beats: list[tuple[int, bool]] = []
        self._since = time.monotonic()
        self._last_work: _CpuReading | None = None
        self._checked, self._next_word = self._since, _SECONDS_BEFORE_A_WORD

    def is_hung(self, now: float) -> bool:
        beats = self._launch.mailbox.all("beat-")
        if beats != self._beats:
            self._beats, self._since, self._last_work = beats, now, None
        quiet_seconds, stretch, self._checked = now - self._since, now - self._checked, now
        is_loading = any(loading for _, loading in beats)
        if quiet_seconds > self._next_word:
            self._next_word *= 3
            self._launch.on_waiting(f"{quiet_seconds:.0f} s of waiting for {self._awaited(is_loading)}")
        if not is_loading:
            if quiet_seconds > self._patience_seconds:
                self._launch.on_slow_step(stretch)
            return bool(beats) and quiet_seconds > max(_LONGEST_STEP_SECONDS, self._patience_seconds * _BUSY_PATIENCE)
        if quiet_seconds > self._patience_seconds * _BUSY_PATIENCE:
            return True
        if quiet_seconds < self._patience_seconds / 2:
            return False
        cpu_seconds, last = self._launch.footprint.cpu_seconds(), self._last_work
        if last is None or cpu_seconds - last.cpu_seconds > _IDLE_CPU_SHARE * (now - last.at):
            last = self._last_work = _CpuReading(now, cpu_seconds)
        return now - last.at > self._patience_seconds / 2

    def _awaited(self, is_loading: bool) -> str:
        if is_loading:
            what = "a batch"
        elif self._beats:
            what = "the script's own code"
        else:
            what = "the script's first batch"
        if place := self._launch.where_it_is():
            return f"{what}, at {place}"
        return what
