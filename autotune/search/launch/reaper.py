"""Runs a launch's command under the kernel's watch, and ends every process of it once standard input closes.

The supervisor holds the other end of that pipe, so this also happens when it is killed.
Usage: python reaper.py EXIT_CODE_FILE COMMAND...
"""

import contextlib
import ctypes
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from autotune import seccomp
from autotune.search.guard.late import WitnessLedger
from autotune.search.guard.places import Places
from autotune.search.guard.signals import FATAL
from autotune.search.guard.witness import Witness
from autotune.search.mailbox import Ending, Mailbox

REAPER_VARIABLE = "AUTOTUNE_REAPER"
_PR_SET_CHILD_SUBREAPER = 36
_COULD_NOT_START = 127
_JANITOR_SECONDS = 1
_DYING_SECONDS = 20  # a process that waits for a lost network disk never dies


def main(exit_file: str, *command: str) -> None:
    _adopt_descendants()
    os.environ[REAPER_VARIABLE] = str(os.getpid())
    # A scheduler signals every process of a job. Ours must outlive the others, or they would write on unseen.
    for number in FATAL:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    mailbox = Mailbox(Path(exit_file).parent)
    ledger = WitnessLedger(os.path.realpath(mailbox.get("briefing").journal))
    listeners: queue.SimpleQueue[int] = queue.SimpleQueue()
    has_started = threading.Event()

    def run() -> None:
        try:
            if ledger.scope.is_witnessed:
                listeners.put(seccomp.filter_this_thread())
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        except OSError as error:
            print(f"Cannot start {command[0]}: {error.strerror}", flush=True)
            _record(exit_file, _COULD_NOT_START)
            return
        finally:
            has_started.set()
        _record(exit_file, child.wait())

    def serve() -> None:
        seccomp.serve(listeners.get(), witness.may_go_on, witness.on_unreadable)

    witness = _witness(ledger, mailbox)
    threading.Thread(target=serve, daemon=True).start()
    threading.Thread(target=run, daemon=True).start()
    has_started.wait()
    sys.stdin.buffer.read()
    _kill_descendants()


def _witness(ledger: WitnessLedger, mailbox: Mailbox) -> Witness:
    def stop(action: str) -> None:
        with contextlib.suppress(OSError):
            delivered = min(mailbox.all("delivered-"), default=0)
            mailbox.put(f"ending-{time.time_ns()}-kernel", Ending("stopped", action, delivered))

    return Witness(ledger, Places(ledger.scope, [os.path.dirname(ledger.folder), mailbox.folder.parent]), stop)


def _record(exit_file: str, code: int) -> None:
    with contextlib.suppress(OSError):
        Path(exit_file + ".draft").write_text(str(code))
        os.replace(exit_file + ".draft", exit_file)


def _adopt_descendants() -> None:
    """Keep hold of processes whose parent dies, or that start a session of their own, as torchrun's ranks do."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    elif sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits[4] = 0x2000  # LimitFlags: end all processes when the job's last handle, ours, closes
        kernel.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(-1))


def _kill_descendants() -> None:
    _kill_those_in_sight()
    if sys.platform == "linux":
        # A list of processes can miss one whose parent exits meanwhile. Only the kernel knows when none is left.
        deadline = time.monotonic() + _DYING_SECONDS
        while _has_living_children() and time.monotonic() < deadline:
            _kill_those_in_sight()
    elif sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)  # without a subreaper, orphans are only found by their group


def _has_living_children() -> bool:
    """Collect the dead ones, and return whether any others remain."""
    assert sys.platform == "linux"
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _kill_those_in_sight() -> None:
    me = psutil.Process()
    frozen: dict[int, psutil.Process] = {}
    janitors: list[psutil.Process] = []
    # A fork that is under way ends even in a frozen parent, so look again after killing.
    while found := _freeze_new(me, frozen):
        janitors += filter(_is_janitor, found)
        _kill([process for process in found if process not in janitors])
    for process in janitors:
        with contextlib.suppress(psutil.Error):
            process.resume()
    _wait_until_dead(janitors, _JANITOR_SECONDS)
    _kill(janitors)


def _freeze_new(me: psutil.Process, frozen: dict[int, psutil.Process]) -> list[psutil.Process]:
    """Freeze all before killing any, or a shell would run its next line when its child dies."""
    known = len(frozen)
    while found := [process for process in me.children(recursive=True) if process.pid not in frozen]:
        for process in found:
            frozen[process.pid] = process
            with contextlib.suppress(psutil.Error, OSError):
                process.suspend()
    return list(frozen.values())[known:]


def _is_janitor(process: psutil.Process) -> bool:
    """Return whether it removes the others' semaphores and shared files, and then exits by itself."""
    if sys.platform == "win32":
        return False
    with contextlib.suppress(psutil.Error, OSError):
        line = " ".join(process.cmdline())
        return "multiprocessing.resource_tracker" in line or "torch_shm_manager" in line
    return False


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            process.kill()
    _wait_until_dead(processes, _DYING_SECONDS)


def _wait_until_dead(processes: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            while process.is_running() and not _is_husk(process) and time.monotonic() < deadline:
                time.sleep(0.005)


def _is_husk(process: psutil.Process) -> bool:
    return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1


if __name__ == "__main__":
    main(*sys.argv[1:])
