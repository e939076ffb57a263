"""Turning the way a launch ended into a finding."""

import os
import re
import signal

from autotune.errors import AutotuneError
from autotune.findings.finding import Finding
from autotune.search.mailbox import Ending
from autotune.tuning.settings import Settings

KILLED = -9
_SHOWN_LINES, _SHOWN_COLUMNS = 12, 200
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CRASHED_FRAME = re.compile(r'Current thread .*\n +File "(?P<file>.*)", line (?P<line>\d+) in (?P<function>\S+)')

# What torch and the system print, by the kind of finding. The first match counts.
_KNOWN = {
    "no_main_guard": r"no main guard|bootstrapping phase",
    "cuda_in_fork": r"re-initialize CUDA in forked|CUDA error: initialization error",
    "out_of_shm": r"(unable to allocate|out of) shared memory|signal: Bus error|bus error|</torch_.*No space left",
    "out_of_files": r"Too many open files|received 0 items of ancdata",
    "pinning_failed": r"(?s)(pin memory thread|_pin_tensor).*out of memory",
    "out_of_vram": r"CUDA out of memory|CUDA error: out of memory|torch\.OutOfMemoryError",
    "out_of_ram": r"MemoryError|paging file is too small|error code: <1455>|can't allocate memory",
    "worker_killed": r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)",
}


def exit_ending(code: int) -> Ending:
    """Return the ending of a launch that failed with this exit code. A negative one is a signal."""
    if code == KILLED:
        return Ending("failed", "SIGKILL", finding=Finding("trainer_killed"))
    if code < 0:
        return Ending("failed", f"signal {-code} ({signal.strsignal(-code)})")
    return Ending("failed", f"exit code {code}")


def explain(ending: Ending, output: str, settings: Settings) -> Finding:
    found = _finding(ending, output)
    if found.scope == "this_many" and not settings.num_workers:
        return found.scoped("setting")
    return found


def is_unexplained(ending: Ending, output: str) -> bool:
    return ending.kind == "failed" and _known_kind(ending.text + output) is None


def _finding(ending: Ending, output: str) -> Finding:
    if ending.kind == "memory" and ending.finding:
        return ending.finding
    # The output too: a worker that cannot send its batch only prints why, and the loader then hangs.
    if kind := _known_kind(ending.text) or _known_kind(output):
        return Finding(kind)
    if ending.kind == "hung":
        return Finding("hung", place=ending.text)
    if ending.finding:
        return ending.finding
    if ending.text.startswith("signal "):  # an error that was printed earlier did not end it
        return Finding("crashed", error=_native_crash(output) or ending.text)
    error = _last_error(ending.text) or _native_crash(output) or _last_error(output)
    return Finding("crashed", error=error or ending.text)


def _known_kind(text: str) -> str | None:
    return next((kind for kind, pattern in _KNOWN.items() if re.search(pattern, text)), None)


def _native_crash(output: str) -> str | None:
    """Return what Python's fault handler printed, in a phrase."""
    crash = re.search(r"Fatal Python error: (.*)", output)
    if crash is None:
        return None
    phrase = f"a crash in native code ({crash[1].strip()})"
    if frame := _CRASHED_FRAME.search(output, crash.end()):
        phrase += f" at {os.path.basename(frame['file'])}:{frame['line']} in {frame['function']}"
    return phrase


def _last_error(text: str) -> str | None:
    for error in reversed(re.findall(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*)$", text, re.MULTILINE)):
        if "ChildFailedError" not in error:
            return str(error).strip()[:_SHOWN_COLUMNS]
    return None


def with_last_lines(message: str, output: str, log: object) -> AutotuneError:
    lines = [line for line in re.split(r"[\r\n]+", output) if line.strip()][-_SHOWN_LINES:]
    shown = "".join("\n  | " + _ESCAPES.sub("", line)[:_SHOWN_COLUMNS] for line in lines)
    if shown:
        message += f"\nIts last lines (all are in {log}):{shown}"
    return AutotuneError(message)
