"""Memory that several processes map."""

import contextlib
import ctypes
import functools
import os
import sys
import weakref
from multiprocessing import reduction
from typing import Any

import torch

from autotune.dataset.raw import bytes_at

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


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


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None)
