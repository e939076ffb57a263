"""Cutting a worker off from what it shares with the trainer: descriptors, memory and devices."""

import contextlib
import ctypes
import functools
import mmap
import os
import socket
import stat
import sys
from collections.abc import Callable
from typing import Any

import torch

from autotune.guess.sandbox.judge import is_used_up_by_reading
from autotune.guess.state.memory import shared_mappings

Descriptors = dict[int, int]  # each one's inode

# Locks and counters are written even to read them. Larger shared memory becomes read-only, and a write ends the worker.
_MOST_COPIED_BYTES = 1 << 16
_OURS = "/memfd:autotune"
_MAY_MOVE_TO = 3  # MREMAP_MAYMOVE | MREMAP_FIXED


def open_descriptors() -> Descriptors:
    found: Descriptors = {}
    for descriptor in () if sys.platform == "win32" else map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            found[descriptor] = os.fstat(descriptor).st_ino
    return found


class Trap:
    """Stands in for the trainer's sockets, pipes and output files. It reads as closed, and shows what is written."""

    def __init__(self, inherited: Descriptors) -> None:
        self._ours, self._theirs = socket.socketpair()
        self._ours.shutdown(socket.SHUT_WR)
        self._ours.setblocking(False)
        self._theirs.setblocking(False)
        for descriptor, inode in inherited.items():
            with contextlib.suppress(OSError):
                if descriptor not in (1, 2) and (status := os.fstat(descriptor)).st_ino == inode:
                    self._replace(descriptor, status)

    def _replace(self, descriptor: int, status: os.stat_result) -> None:
        assert sys.platform != "win32"
        import fcntl

        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        is_file = stat.S_ISREG(status.st_mode)
        has_position = is_file or stat.S_ISDIR(status.st_mode)  # a folder has one while it is being listed
        if has_position and flags & os.O_ACCMODE != os.O_WRONLY and sys.platform == "linux":
            if not os.readlink(path := f"/proc/self/fd/{descriptor}").startswith(_OURS):
                # For a position of its own, no share in a lock, and no way to write.
                own = os.open(path, os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)
        elif is_file or stat.S_ISSOCK(status.st_mode) or is_used_up_by_reading(status):
            os.dup2(self._theirs.fileno(), descriptor, inheritable=descriptor == 0)

    def was_written_to(self) -> bool:
        try:
            return bool(self._ours.recv(1 << 20))
        except BlockingIOError:
            return False


def unshare_memory() -> list[range]:
    """Keep this process's writes from reaching any other. Return the spans that were shared."""
    spans = [one.span for one in shared_mappings() if one.is_writable and not one.name.startswith(_OURS)]
    if not spans or sys.platform != "linux":
        return spans
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    libc = _libc()
    for span in spans:
        if len(span) > _MOST_COPIED_BYTES or not _copy_in_place(span):
            libc.mprotect(span.start, len(span), mmap.PROT_READ)
    return spans


def _copy_in_place(span: range) -> bool:
    assert sys.platform == "linux"
    libc, size = _libc(), len(span)
    copy = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    # Through the kernel, which refuses a device's memory or the end of a shortened file where a plain read would crash.
    with contextlib.suppress(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:
        content = os.pread(memory.fileno(), size, span.start)
        if copy != -1 and len(content) == size:
            ctypes.memmove(copy, content, size)
            return bool(libc.mremap(copy, size, size, _MAY_MOVE_TO, span.start) == span.start)
    return False


@functools.cache
def _libc() -> Any:
    libc, number, word = ctypes.CDLL(None), ctypes.c_int, ctypes.c_int64
    libc.mmap.argtypes, libc.mmap.restype = (ctypes.c_void_p, word, number, number, number, word), word
    libc.mremap.argtypes, libc.mremap.restype = (word, word, word, number, word), word
    libc.mprotect.argtypes = word, word, number
    return libc


def forbid_devices(refuse: Callable[[str], None]) -> None:
    """A context takes hundreds of megabytes of VRAM. Torch calls these functions before it makes one."""
    for backend in (torch.cuda, torch.xpu):
        backend._lazy_init = functools.partial(refuse, "uses the accelerator")  # type: ignore[attr-defined]
    # Putting off their seeding formats a traceback for each, which takes milliseconds.
    for name in ("cuda", "xpu", "mtia"):
        vars(getattr(torch, name))["manual_seed_all"] = lambda seed: None
