"""On Linux, programs that a script starts while it trains may write only to free places.

Landlock grants rights on whole folders, so it cannot tell a log from the checkpoint beside it and would break the
training process itself. But it binds a single thread, and children inherit it: each program is started from a
short-lived thread that has confined itself.
"""

import contextlib
import functools
import os
import struct
import sys
import threading
from collections.abc import Callable
from typing import Any

from autotune.imports import when_imported
from autotune.search.guard.commands import is_judged_otherwise
from autotune.search.guard.places import called_from
from autotune.search.guard.policy import Policy

_THREAD_NAME = "autotune-confined"
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _SET_NO_NEW_PRIVS = 1, 1, 38
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
# Compilers write caches and temporary files of their own choosing.
_COMPILING_CODE = ("torch._inductor", "torch.utils.cpp_extension", "triton", "cupy", "numba", "deepspeed.ops", "ctypes")


def watch(policy: Policy) -> None:
    if sys.platform != "linux":
        return
    system = os.system

    def needs_confining(command: Any) -> bool:
        if not policy.ledger.training or called_from(*_COMPILING_CODE):
            return False
        words = [command] if isinstance(command, str | bytes | os.PathLike) else command
        return not is_judged_otherwise(" ".join(map(os.fsdecode, words)))

    @functools.wraps(system)
    def confined_system(command: Any) -> int:
        call = functools.partial(system, command)
        return int(_run_in_own_thread(call) if needs_confining(command) else call())

    def wrap_popen(subprocess: Any) -> None:
        start = subprocess.Popen._execute_child

        @functools.wraps(start)
        def confined_start(popen: Any, command: Any, *arguments: Any, **options: Any) -> Any:
            command = command if isinstance(command, str | bytes | os.PathLike) else list(command)
            call = functools.partial(start, popen, command, *arguments, **options)
            return _run_in_own_thread(call) if needs_confining(command) else call()

        subprocess.Popen._execute_child = confined_start

    os.system = confined_system
    when_imported("subprocess", wrap_popen)


def confine_if_due(policy: Policy) -> None:
    """Called once a command has been judged, so that the files it may write are known."""
    if threading.current_thread().name == _THREAD_NAME:
        _confine_this_thread(_writable_places(policy))


def abi_version() -> int:
    """0 where the kernel has no Landlock."""
    return max(0, _system_call(_CREATE_RULESET, 0, 0, _ASK_VERSION)) if sys.platform == "linux" else 0


def _run_in_own_thread(call: Callable[[], Any]) -> Any:
    results: list[Any] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(call())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name=_THREAD_NAME, daemon=True)
    thread.start()
    thread.join()
    if errors:
        raise errors[0]
    return results[0]


def _writable_places(policy: Policy) -> list[str]:
    granted = [record.path for record in policy.ledger.records() if record.kind != "new folder"]
    return ["/dev", "/proc", *policy.free.own_folders, *policy.free.caches, *granted]


def _confine_this_thread(writable: list[str]) -> None:
    import ctypes

    version = abi_version()
    if version < 2:  # the first version forbids every move between folders
        return
    file_rights = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    folder_rights = file_rights | _REMOVE_AND_MAKE | _REFER
    ruleset = _system_call(_CREATE_RULESET, struct.pack("=Q", folder_rights), 8, 0)
    if ruleset < 0:
        return
    for path in writable:
        with contextlib.suppress(OSError):
            descriptor = os.open(path, getattr(os, "O_PATH", 0))
            rule = struct.pack("=Qi", folder_rights if os.path.isdir(path) else file_rights, descriptor)
            _system_call(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
            os.close(descriptor)
    ctypes.CDLL(None).prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _system_call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _system_call(*arguments: int | bytes) -> int:
    import ctypes

    return int(
        ctypes.CDLL(None).syscall(*(ctypes.c_long(part) if isinstance(part, int) else part for part in arguments))
    )
