"""Keeping a batch that we pinned from being overwritten while the device may still read it.

Torch does so only for copies from the tensor itself or its views. It misses those from a slice that went through
NumPy or DLPack, which the plain run, with pageable memory, has finished by the time that `to` returns.
"""

import contextlib
import threading
from collections import deque
from typing import Any

import torch

from autotune.dataset.raw import is_dense
from autotune.handover.batches import tensors_in
from autotune.loading import accelerator, captures

# What the loop holds for longer than this many batches is left to it.
_FOLLOWED_BATCHES = 16


class PinnedBlocks:
    """Frees a block only once the loop has dropped it, and the device has done all that was queued by then."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lent: deque[list[torch.UntypedStorage]] = deque(maxlen=_FOLLOWED_BATCHES)
        self._dropped: deque[tuple[accelerator.Event, list[torch.UntypedStorage]]] = deque()

    def lend(self, batch: Any) -> None:
        """Call it in the thread that takes the batch."""
        if (device := accelerator.timed_device()) is None:
            return
        with torch._C.DisableTorchFunctionSubclass():
            blocks = [one.untyped_storage() for one in tensors_in(batch) if is_dense(one)]
        with self._lock, captures.unless_capturing() as is_clear:
            if is_clear and not device.is_capturing:
                with contextlib.suppress(Exception):  # the blocks then stay, and the job goes on
                    self._free(device)
            self._lent.append(blocks)

    def _free(self, device: accelerator.Device) -> None:
        while self._dropped and self._dropped[0][0].query():
            self._dropped.popleft()
        event = device.module.Event()
        event.record(device.module.current_stream(device.number))
        dropped = []
        for blocks in filter(None, self._lent):
            held = []
            for block in blocks:
                if torch._C._storage_Use_Count(block._cdata) > 1:
                    held.append(block)
                else:
                    dropped.append(block)
            blocks[:] = held
        self._dropped.append((event, dropped))


# One for the process, since a copy can outlast its epoch and its loader.
shared = PinnedBlocks()
