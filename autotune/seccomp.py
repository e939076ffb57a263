"""Having Linux hold each call that would change a file until we have seen it, in whatever program makes it.

A filter binds one thread and all that it starts. Unless it asks for them, reads never leave the kernel.
"""

import contextlib
import ctypes
import functools
import os
import re
import struct
import sys
import threading
from collections.abc import Callable
from typing import Literal, NamedTuple

OFF_VARIABLE = "AUTOTUNE_NO_SECCOMP"
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

Action = Literal["open", "truncate", "remove", "rename", "mkdir", "create", "link", "chmod", "date", "stat", "socket"]


class Call(NamedTuple):
    """A system call that the kernel is holding."""

    action: Action
    paths: list[str]  # absolute, with links not yet followed
    number: int  # open's flags, chmod's mode, or a socket's type


# Each call's number on x86-64 and on ARM64, and its arguments: d a folder's descriptor, p a path, n a number, s a
# structure that starts with one.
_CALLS: list[tuple[int, int | None, Action, str]] = [
    (2, None, "open", "pn"),
    (257, 56, "open", "dpn"),
    (437, 437, "open", "dps"),
    (85, None, "truncate", "p"),  # creat
    (76, 45, "truncate", "p"),
    (87, None, "remove", "p"),
    (84, None, "remove", "p"),
    (263, 35, "remove", "dp"),
    (82, None, "rename", "pp"),
    (264, 38, "rename", "dpdp"),
    (316, 276, "rename", "dpdp"),
    (83, None, "mkdir", "p"),
    (258, 34, "mkdir", "dp"),
    (88, None, "create", "-p"),  # symlink
    (266, 36, "create", "-dp"),
    (133, None, "create", "p"),  # mknod
    (259, 33, "create", "dp"),
    (86, None, "link", "pp"),
    (265, 37, "link", "dpdp"),
    (90, None, "chmod", "pn"),
    (268, 53, "chmod", "dpn"),
    (452, 452, "chmod", "dpn"),
    (280, 88, "date", "dp"),
]
# Held only for a filter that asks for reads. The number is a socket's type, or stat's flags.
_READING_CALLS: list[tuple[int, int | None, Action, str]] = [
    (4, None, "stat", "p"),
    (6, None, "stat", "p"),  # lstat
    (21, None, "stat", "p"),  # access
    (89, None, "stat", "p"),  # readlink
    (267, 78, "stat", "dp"),
    (262, 79, "stat", "dp-n"),
    (332, 291, "stat", "dpn"),
    (269, 48, "stat", "dp"),
    (439, 439, "stat", "dp"),
    (41, 198, "socket", "-n"),
]
_EMPTY_PATH, _UNIX_OR_NETLINK = 0x1000, 0x11  # AT_EMPTY_PATH; bits that no family of the internet has
# The column above, seccomp's own number, and the kernel's name for the architecture.
_MACHINES = {"x86_64": (0, 317, 0xC000003E), "aarch64": (1, 277, 0xC00000B7)}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _SKIP = 0x7FFF0000, 0x7FC00000, 0x00050000  # the last fails it with error 0
_FLOCK, _FCNTL, _LOCKING_COMMANDS = (73, 32), (72, 25), (6, 7, 37, 38)  # F_SETLK and its like
_SET_FILTER, _NEW_LISTENER, _IGNORE_SIGNALS_WHILE_HELD, _SET_NO_NEW_PRIVS = 1, 8, 32, 38
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_CONTINUE = _WAKE_ON_THIS_CORE = 1
_OLDEST_KERNEL = (5, 5)  # the first that can let a held call go on
_WORKING_FOLDER, _LONGEST_PATH = -100, 4096
# Every tensor that a worker sends passes here twice, and trials must not feel it.
_SHARED_TENSOR = "/dev/shm/torch_"


def is_available() -> bool:
    if sys.platform != "linux" or os.environ.get(OFF_VARIABLE) or os.uname().machine not in _MACHINES:
        return False
    if sys.maxsize < 2**32 or tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < _OLDEST_KERNEL:
        return False
    with contextlib.suppress(OSError), open("/proc/sys/kernel/yama/ptrace_scope") as setting:
        if int(setting.read()) > 1:  # even a parent may not read a call's arguments
            return False
    listeners = []

    def attempt() -> None:
        with contextlib.suppress(OSError):
            listeners.append(filter_this_thread())

    thread = threading.Thread(target=attempt)
    thread.start()
    thread.join()
    for listener in listeners:
        os.close(listener)
    return bool(listeners)


def filter_this_thread(*, with_reads: bool = False) -> int:
    """Return the descriptor to `serve`, from a thread that this one did not start."""
    verdicts = {number: _verdict(*call, with_reads) for number, call in _calls_here(with_reads).items()}
    # The first needs Linux 5.19.
    listener = _install(verdicts, (_NEW_LISTENER | _IGNORE_SIGNALS_WHILE_HELD, _NEW_LISTENER))
    ctypes.CDLL(None).ioctl(listener, ctypes.c_ulong(_SET_FLAGS), ctypes.c_ulong(_WAKE_ON_THIS_CORE))
    return listener


def take_no_locks() -> None:
    """From now on, a lock on a file seems to this thread to be granted, and keeps nobody out."""
    column, granted = _MACHINES[os.uname().machine][0], (_RETURN, 0, 0, _SKIP)
    on_fcntl = [(_LOAD, 0, 0, 24)]
    for command in _LOCKING_COMMANDS:
        on_fcntl += [(_IF_EQUAL, 0, 1, command), granted]
    _install({_FLOCK[column]: [granted], _FCNTL[column]: [*on_fcntl, (_RETURN, 0, 0, _ALLOW)]}, (0,))


def _install(verdicts: dict[int, list[tuple[int, int, int, int]]], choices: tuple[int, ...]) -> int:
    """Return what the kernel does, under the first of those options that it knows."""
    _, seccomp, architecture = _MACHINES[os.uname().machine]
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), (_RETURN, 0, 0, _ALLOW), (_LOAD, 0, 0, 0)]
    for number, verdict in verdicts.items():
        program += [(_IF_EQUAL, 0, len(verdict), number), *verdict]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    for options in choices:
        result: int = libc.syscall(*map(ctypes.c_long, (seccomp, _SET_FILTER, options)), header)
        if result >= 0:
            return result
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _verdict(action: Action, layout: str, with_reads: bool) -> list[tuple[int, int, int, int]]:
    """Return the part of a filter that decides on one call."""
    hold, allow = (_RETURN, 0, 0, _NOTIFY), (_RETURN, 0, 0, _ALLOW)
    if "n" not in layout:
        return [hold]
    load_flags = (_LOAD, 0, 0, 16 + 8 * layout.index("n"))
    if action == "open" and not with_reads:
        return [load_flags, (_IF_ANY_BIT, 0, 1, WRITING), hold, allow]
    if action == "stat":
        return [load_flags, (_IF_ANY_BIT, 0, 1, _EMPTY_PATH), allow, hold]
    if action == "socket":
        return [(_LOAD, 0, 0, 16), (_IF_ANY_BIT, 0, 1, _UNIX_OR_NETLINK), allow, hold]
    return [hold]


def serve(listener: int, may_go_on: Callable[[Call], bool], on_unreadable: Callable[[int], None]) -> None:
    """Answer for good. A call that may not go on stays held until its process is killed."""
    while True:
        answer_one(listener, lambda call: 0 if may_go_on(call) else None, on_unreadable)


def answer_one(listener: int, judge: Callable[[Call], int | None], on_unreadable: Callable[[int], None]) -> None:
    """Answer a call. `judge` gives 0 to let it go on, the error that it is to fail with, or None to leave it held."""
    import fcntl

    message = bytearray(80)
    try:
        fcntl.ioctl(listener, _RECEIVE, message)
    except OSError:  # the caller was killed meanwhile
        return
    ticket, thread, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", message)
    call = None
    try:
        call = _read_call(thread, *_calls_here(True)[number], arguments)
    except PermissionError:
        on_unreadable(thread)
    except (OSError, OverflowError, struct.error):  # killed, or a bad address that the kernel will refuse
        pass
    answer = struct.pack("QqiI", ticket, 0, 0, _CONTINUE)
    if call is not None:
        if (error := judge(call)) is None:
            return
        if error:
            answer = struct.pack("QqiI", ticket, 0, -error, 0)
    with contextlib.suppress(OSError):
        fcntl.ioctl(listener, _SEND, answer)


@functools.cache
def _calls_here(with_reads: bool) -> dict[int, tuple[Action, str]]:
    column = _MACHINES[os.uname().machine][0]
    rows = list(_CALLS)
    if with_reads:
        rows += _READING_CALLS
    return {number: (row[2], row[3]) for row in rows if (number := row[:2][column]) is not None}


def _read_call(thread: int, action: Action, layout: str, arguments: list[int]) -> Call | None:
    process, paths, number, folder = f"/proc/{thread}", [], 0, "cwd"
    memory = os.open(process + "/mem", os.O_RDONLY)
    try:
        for role, argument in zip(layout, arguments, strict=False):
            if role == "d":
                descriptor = ctypes.c_int(argument).value
                folder = "cwd" if descriptor == _WORKING_FOLDER else f"fd/{descriptor}"
            elif role == "n":
                number = argument & 0xFFFFFFFF
            elif role == "s":
                [number] = struct.unpack("Q", os.pread(memory, 8, argument))
            elif role == "p":
                name = os.fsdecode(os.pread(memory, _LONGEST_PATH, argument).partition(b"\0")[0])
                if name.startswith(_SHARED_TENSOR):
                    return None
                paths.append(_as_seen_by(process, os.path.join(process, folder, name)))
    finally:
        os.close(memory)
    return Call(action, paths, number)


def _as_seen_by(process: str, path: str) -> str:
    if not path.startswith(("/dev/", "/proc/")):
        return path
    for stream, descriptor in (("stdin", 0), ("stdout", 1), ("stderr", 2)):
        if path == f"/dev/{stream}":
            return f"{process}/fd/{descriptor}"
    return re.sub(r"^/proc/(thread-)?self(?=/)|^/dev(?=/fd/)", process, path)
