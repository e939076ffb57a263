"""Turning the calls that the kernel holds into calls for the judge.

The hook has recorded the changes to the user's files that it let through. What has no record comes from a shell, from
native code or from a Python without the hook.
"""

import contextlib
import os
from collections.abc import Callable
from typing import NoReturn

from autotune import seccomp
from autotune.search.guard.calls import CREATE_ONLY, OVERWRITE, Call, follows_links
from autotune.search.guard.judge import Judge
from autotune.search.guard.late import WitnessLedger
from autotune.search.guard.places import Places, resolve
from autotune.search.guard.rules import Rules


class _StopError(Exception):
    """The judge's reason to stop the launch."""


class Witness:
    """Answers for every program of a launch, from one thread outside it."""

    def __init__(self, ledger: WitnessLedger, places: Places, on_stop: Callable[[str], None]) -> None:
        self._ledger = ledger
        self._judge = Judge(ledger, places, Rules(ledger), _raise_stop)
        self._on_stop = on_stop

    def may_go_on(self, held: seccomp.Call) -> bool:
        try:
            if all(map(self._ledger.is_own_file, held.paths)):
                self._ledger.answer_if_bell(held.paths[-1])
            elif call := _call_for(held):
                self._judge.check(call)
        except _StopError as stop:
            self._on_stop(str(stop))
        except Exception as error:  # unanswered, every later write of the launch would hang
            self._on_stop(f"change {resolve(held.paths[-1])}, which could not be backed up ({error})")
        else:
            return True
        return False

    def on_unreadable(self, thread: int) -> None:
        with contextlib.suppress(OSError), open(f"/proc/{thread}/comm") as name:
            self._ledger.note_unseen(name.read().strip())


def _raise_stop(action: str) -> NoReturn:
    raise _StopError(action)


def _call_for(held: seccomp.Call) -> Call | None:
    """Return None for a call that is about to fail by itself."""
    name = held.paths[-1]
    match held.action:
        case "open" if _may_be_written(name):
            return Call("open", _real(name, follow=follows_links(held.number)), flags=held.number)
        case "truncate" if _may_be_written(name):  # or `creat`
            return Call("open", _real(name, follow=True), flags=OVERWRITE)
        case "date" if os.access(name, os.W_OK):
            return Call("date", _real(name, follow=True))
        case "chmod":
            return Call("chmod", _real(name, follow=True), mode=held.number)
        case "create":
            return Call("open", _real(name), flags=CREATE_ONLY)
        case "mkdir" | "remove":
            return Call(held.action, _real(name))
        case "rename":
            return Call("rename", _real(name), _real(held.paths[0]))
        case "link" if not os.path.lexists(name):
            return Call("link", _real(name), _real(held.paths[0]))
    return None


def _may_be_written(name: str) -> bool:
    return os.access(name, os.W_OK) or not os.access(name, os.F_OK)


def _real(name: str, *, follow: bool = False) -> str:
    return resolve(name, follow=follow) or os.devnull
