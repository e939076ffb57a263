"""Memory that several processes map."""

import contextlib
import os
import sys
import weakref
from multiprocessing import reduction
from typing import Any

import torch

from autotune.dataset.raw import bytes_at


class SharedBlock:
    """Zeroed shared memory.

    On Linux it is an anonymous file: it takes RAM only where written, is not bound by the size of
    /dev/shm, and the kernel frees it however its processes end. Elsewhere it is torch's own.
    """

    def __init__(self, size: int, handle: Any = None) -> None:
        self.size = size
        self.descriptor: int | None = None
        self._storage: Any
        if isinstance(handle, torch.Tensor):
            self._storage = handle.untyped_storage()
        elif handle is not None:
            self._map(handle if isinstance(handle, int) else handle.detach())
        elif not self._create_anonymous():
            self._storage = torch.UntypedStorage._new_shared(size)

    def _create_anonymous(self) -> bool:
        if sys.platform == "linux" and hasattr(os, "memfd_create"):
            with contextlib.suppress(OSError, RuntimeError):  # a sandbox may forbid it, or have no /proc
                descriptor = os.memfd_create("autotune")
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
        """What one other process passes to the constructor. Send it through multiprocessing."""
        if sys.platform != "win32" and self.descriptor is not None:
            return reduction.DupFd(self.descriptor)
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._storage)

    def close_descriptor(self) -> None:
        """The mapping stays, but no more handles can be made."""
        if self.descriptor is not None:
            self._closer()
            self.descriptor = None
