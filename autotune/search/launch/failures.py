"""Turning the way a launch ended into a cause and a fix."""

import re

from autotune.errors import AutotuneError
from autotune.model.measure import Scope, Veto
from autotune.model.settings import Settings
from autotune.search.mailbox import Ending

_SHOWN_LINES = 12
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_KNOWN: list[tuple[str, str, str, Scope]] = [
    (
        r"no main guard|bootstrapping phase",
        "the script has no main guard, so every spawned worker would run it again",
        'Put its training code under `if __name__ == "__main__":`.',
        "processes",
    ),
    (
        r"re-initialize CUDA in forked|CUDA error: initialization error",
        "the dataset uses CUDA, which a forked worker cannot",
        "Keep the dataset on the CPU and move batches in the step, or try --start-method spawn.",
        "processes",
    ),
    (
        r"unable to allocate shared memory|[Bb]us error|out of shared memory|</torch_.*No space left",
        "/dev/shm filled up",
        "Give the container more with --shm-size (or --ipc=host).",
        "setting",
    ),
    (
        r"Too many open files|received 0 items of ancdata",
        "it ran out of file descriptors",
        "Raise the limit, such as with `ulimit -n 8192`.",
        "setting",
    ),
    (
        r"(?s)pin memory thread.*out of memory",
        "the driver could not pin that much memory",
        "Use fewer workers or less prefetch, or leave pinning off.",
        "pinning",
    ),
    (
        r"CUDA out of memory|CUDA error: out of memory|torch\.OutOfMemoryError",
        "CUDA ran out of memory",
        "Free VRAM, or use a smaller batch; keep the dataset's tensors on the CPU.",
        "setting",
    ),
    (
        r"MemoryError|paging file is too small|error code: <1455>|can't allocate memory",
        "it ran out of RAM",
        "Free RAM (on Windows, enlarge the page file), or make samples smaller.",
        "this_many",
    ),
    (
        r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)",
        "a worker was killed",
        "Look for the kernel's out-of-memory killer in `dmesg`, or a crash in native code in the log.",
        "this_many",
    ),
]


def explain(ending: Ending, output: str, settings: Settings) -> Veto:
    by_count: Scope = "this_many" if settings.num_workers else "setting"
    if ending.kind == "memory":
        return Veto(f"it was stopped because {ending.text}", "Free RAM, or raise --ram-budget.", "setting")
    # The output too: a worker that cannot send its batch only prints why, and the loader then hangs.
    for text in (ending.text, output):
        for pattern, cause, fix, scope in _KNOWN:
            if re.search(pattern, text):
                return Veto(cause, fix, by_count if scope == "this_many" else scope)
    if ending.kind == "hung":
        where = f" at {ending.text}" if ending.text else ""
        fix = "Look there for a lock, connection or thread pool that was made before the workers started."
        return Veto(f"it hung{where}", fix, by_count)
    if ending.text == "exit code -9":
        return Veto("the training process was killed", "Look for the kernel's out-of-memory killer in `dmesg`.")
    reason = _last_error(ending.text) or _last_error(output) or ending.text
    return Veto(f"it failed with {reason}", "The traceback is in the log.", by_count)


def is_unexplained(ending: Ending, output: str) -> bool:
    return ending.kind == "failed" and not any(re.search(known[0], ending.text + output) for known in _KNOWN)


def _last_error(text: str) -> str | None:
    errors = re.findall(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*)$", text, re.MULTILINE)
    errors = [error for error in errors if "ChildFailedError" not in error]
    return errors[-1].strip()[:200] if errors else None


def with_last_lines(message: str, output: str, log: object) -> AutotuneError:
    lines = [line for line in re.split(r"[\r\n]+", output) if line.strip()][-_SHOWN_LINES:]
    shown = "".join("\n  | " + _ESCAPES.sub("", line)[:200] for line in lines)
    return AutotuneError(f"{message}\nIts last lines (all are in {log}):{shown}" if shown else message)
