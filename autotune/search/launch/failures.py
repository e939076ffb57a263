"""Turning the way a launch ended into a finding."""

import re

from autotune.errors import AutotuneError
from autotune.findings.finding import Finding
from autotune.search.mailbox import Ending
from autotune.tuning.settings import Settings

_SHOWN_LINES = 12
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")

# What torch and the system print, by the kind of finding. The first match counts.
_KNOWN = {
    "no_main_guard": r"no main guard|bootstrapping phase",
    "cuda_in_fork": r"re-initialize CUDA in forked|CUDA error: initialization error",
    "out_of_shm": r"unable to allocate shared memory|[Bb]us error|out of shared memory|</torch_.*No space left",
    "out_of_files": r"Too many open files|received 0 items of ancdata",
    "pinning_failed": r"(?s)(pin memory thread|_pin_tensor).*out of memory",
    "out_of_vram": r"CUDA out of memory|CUDA error: out of memory|torch\.OutOfMemoryError",
    "out_of_ram": r"MemoryError|paging file is too small|error code: <1455>|can't allocate memory",
    "worker_killed": r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)",
}


def explain(ending: Ending, output: str, settings: Settings) -> Finding:
    if ending.kind == "memory" and ending.finding:
        return ending.finding
    # The output too: a worker that cannot send its batch only prints why, and the loader then hangs.
    if known := [kind for text in (ending.text, output) for kind in _KNOWN if re.search(_KNOWN[kind], text)]:
        found = Finding(known[0])
    elif ending.kind == "hung":
        found = Finding("hung", place=ending.text)
    else:
        error = _last_error(ending.text) or _last_error(output) or ending.text
        found = ending.finding or Finding("crashed", error=error)
    return found.scoped("setting") if found.scope == "this_many" and not settings.num_workers else found


def is_unexplained(ending: Ending, output: str) -> bool:
    return ending.kind == "failed" and not any(re.search(pattern, ending.text + output) for pattern in _KNOWN.values())


def _last_error(text: str) -> str | None:
    errors = re.findall(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*)$", text, re.MULTILINE)
    errors = [error for error in errors if "ChildFailedError" not in error]
    return errors[-1].strip()[:200] if errors else None


def with_last_lines(message: str, output: str, log: object) -> AutotuneError:
    lines = [line for line in re.split(r"[\r\n]+", output) if line.strip()][-_SHOWN_LINES:]
    shown = "".join("\n  | " + _ESCAPES.sub("", line)[:200] for line in lines)
    return AutotuneError(f"{message}\nIts last lines (all are in {log}):{shown}" if shown else message)
