"""Memory that several processes map."""

import contextlib
import ctypes
import functools
import mmap
import os
import struct
import sys
import weakref
from collections.abc import Iterator
from multiprocessing import reduction
from typing import Any

import torch

from autotune.dataset.raw import bytes_at

if sys.platform == "linux":
    import fcntl

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length and pid
_CLOSE_ON_EXEC, _GET_LOCK, _SET_LOCK = 1, 36, 37  # MFD_CLOEXEC, F_OFD_GETLK and F_OFD_SETLK
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE


class SharedBlock:
    """Zeroed shared memory.

    On Linux it is an anonymous file: it takes RAM only where written, is not bound by the size of
    /dev/shm, and the kernel frees it however its processes end. Elsewhere it is torch's own.
    """

    def __init__(self, size: int, handle: Any = None) -> None:
        self.size = size
        self.descriptor: int | None = None
        self._storage: Any
        storages: Any = torch.UntypedStorage
        if isinstance(handle, torch.Tensor):
            self._storage = handle.untyped_storage()
        elif isinstance(handle, tuple):
            descriptor = handle[0].detach()
            self._storage = storages._new_shared_fd_cpu(descriptor, size)
            os.close(descriptor)
        elif isinstance(handle, int):
            self._map(handle)
        elif handle is not None:
            self._map(handle.detach())
        elif sys.platform != "linux":
            self._storage = storages._new_shared(size)
        elif not self._create_anonymous():
            self._storage = storages._new_using_fd_cpu(size)

    def _create_anonymous(self) -> bool:
        if sys.platform == "linux" and hasattr(_libc(), "memfd_create"):  # conda's Python lacks the one in `os`
            with contextlib.suppress(OSError, RuntimeError):  # a sandbox may forbid it, or have no /proc
                descriptor = _libc().memfd_create(b"autotune", _CLOSE_ON_EXEC)
                os.ftruncate(descriptor, self.size)
                self._map(descriptor)
                return True
        self.close_descriptor()
        return False

    def _map(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._closer = weakref.finalize(self, os.close, descriptor)
        self._closer.atexit = False
        # Unlike Python's mmap, this mapping holds no descriptor of its own.
        self._storage = torch.UntypedStorage.from_file(f"/proc/self/fd/{descriptor}", True, self.size)

    def view(self) -> memoryview:
        return bytes_at(self._storage.data_ptr(), self.size, self._storage)

    def handle(self) -> Any:
        """Return what one other process passes to the constructor. Send it through multiprocessing."""
        if sys.platform != "win32" and self.descriptor is not None:
            return reduction.DupFd(self.descriptor)
        if sys.platform == "linux":  # torch would move it from under our views if the script changed sharing strategy
            return (reduction.DupFd(self._storage._get_shared_fd()),)
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._storage)

    def close_descriptor(self) -> None:
        """Close the file. The mapping stays, but no more handles can be made."""
        if self.descriptor is not None:
            self._closer()
            self.descriptor = None

    def write(self, start: int, data: bytes | memoryview) -> None:
        """Write `data`. Into pages that nothing has touched, this is faster than through the mapping."""
        rest = memoryview(data)
        while rest and sys.platform == "linux" and self.descriptor is not None:
            count = os.pwrite(self.descriptor, rest, start)
            start, rest = start + count, rest[count:]
        if rest:
            self.view()[start : start + len(rest)] = rest

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Lock out other threads and processes, by the descriptor. The kernel frees it if its holder is killed."""
        assert sys.platform == "linux"
        with self._reopened() as own:
            fcntl.flock(own, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(own, fcntl.LOCK_UN)  # another thread's fork may have copied the descriptor

    def private_view(self, start: int, size: int) -> memoryview | None:
        """Return those bytes, copied only where they are written to. `release` spares them while the view lives."""
        if sys.platform != "linux" or self.descriptor is None:
            return None
        lead = start % mmap.PAGESIZE
        first, length = start - lead, _whole_pages(lead + size)
        with contextlib.suppress(OSError), self._reopened() as own:
            # The mapping inherits this lock, also across a fork. Python's mmap would hold a descriptor for each view.
            fcntl.fcntl(own, _SET_LOCK, _FLOCK.pack(fcntl.F_RDLCK, 0, first, length, 0))
            address = _libc().mmap(None, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, own, first)
            if address != -1:
                view = bytes_at(address + lead, size, None)
                weakref.finalize(view.obj, _libc().munmap, address, length).atexit = False
                return view
        return None

    def release(self, start: int, end: int) -> bool:
        """Give the whole pages between them back to the system, if that can be done here. They then read as zeros."""
        if sys.platform != "linux" or self.descriptor is None:
            return False
        gaps = [(_whole_pages(start), end - end % mmap.PAGESIZE)]
        while gaps:
            start, end = gaps.pop()
            if start < end:
                asked = _FLOCK.pack(fcntl.F_WRLCK, 0, start, end - start, 0)
                kind, _, held, length, _ = _FLOCK.unpack(fcntl.fcntl(self.descriptor, _GET_LOCK, asked))
                if kind == fcntl.F_UNLCK:
                    _libc().fallocate(self.descriptor, _PUNCH_HOLE, start, end - start)
                else:
                    gaps += [(start, held), (held + length, end)]
        return True

    @contextlib.contextmanager
    def _reopened(self) -> Iterator[int]:
        """Open the file again. Locks belong to an opening, which copies of a descriptor share."""
        own = os.open(f"/proc/self/fd/{self.descriptor}", os.O_RDONLY)
        try:
            yield own
        finally:
            os.close(own)


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


@functools.cache
def _libc() -> Any:
    libc, number, size = ctypes.CDLL(None), ctypes.c_int, ctypes.c_int64
    libc.mmap.argtypes, libc.mmap.restype = (ctypes.c_void_p, size, number, number, number, size), size
    libc.munmap.argtypes = ctypes.c_void_p, size
    libc.fallocate.argtypes = number, number, size, size
    return libc
