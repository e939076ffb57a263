"""Handing batches from a worker to the trainer through reused shared buffers.

A buffer's first byte says that it is lent. The worker sets it; the trainer's process clears it when the
last tensor, array or view in the buffer dies. The buffers are pageable, and a copy from pageable memory to
a CUDA device has read its source by the time it returns, so no copy can outlast them either.
"""

import itertools
import os
import weakref
from dataclasses import dataclass
from typing import Any

from autotune.loading.packing import ALIGNMENT, Packed, Span, pack, unpack
from autotune.loading.shared import SharedBlock

# A batch this small goes through the pipe in one write.
_INLINE_BYTES = 16_384
# Smaller tensors are copied out on arrival, so that keeping the labels does not hold the images' buffer.
_BORROW_FROM_BYTES = 131_072
# Room to grow, so that ragged batches soon stop needing new buffers.
_GROWTH = 1.25

_inboxes: "weakref.WeakValueDictionary[int, Inbox]" = weakref.WeakValueDictionary()
_inbox_numbers = itertools.count()


class Inbox:
    """The trainer's side: the buffers that one set of workers has sent so far."""

    def __init__(self) -> None:
        self.number = next(_inbox_numbers)
        self.blocks: dict[tuple[int, int], SharedBlock] = {}
        _inboxes[self.number] = self


@dataclass(frozen=True)
class _Parcel:
    """Turns back into the batch as it is unpickled, so torch's iterator never sees a difference."""

    opener: Any
    contents: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.opener, self.contents


class Pool:
    """One worker's side."""

    def __init__(self, inbox: int, worker: int, most_buffers: int) -> None:
        self._inbox = inbox
        self._worker = worker
        self._most_buffers = most_buffers
        self._buffers: list[memoryview] = []

    def send(self, batch: Any) -> _Parcel:
        packed = pack(batch, for_one_reader=True)
        if packed.buffer_bytes > _INLINE_BYTES:
            try:
                return self._send_shared(packed)
            except (OSError, RuntimeError):  # out of shared memory or descriptors: slower, but it arrives
                pass
        return _Parcel(unpack, (packed.skeleton, [bytearray(buffer) for buffer in packed.buffers]))

    def _send_shared(self, packed: Packed) -> _Parcel:
        needed = ALIGNMENT + packed.buffer_bytes
        free = [slot for slot, buffer in enumerate(self._buffers) if not buffer[0]]
        slot = next((slot for slot in free if len(self._buffers[slot]) >= needed), None)
        handle = None
        if slot is not None:
            memory = self._buffers[slot]
        else:
            # With every buffer held by the caller, this batch gets memory of its own, as with torch.
            slot = free[0] if free else len(self._buffers) if len(self._buffers) < self._most_buffers else None
            block = SharedBlock(needed if slot is None else int(needed * _GROWTH))
            memory, handle = block.view(), block.handle()
            if slot is not None:
                self._buffers[slot : slot + 1] = [memory]
        spans = packed.write(memory, ALIGNMENT)
        memory[0] = 1
        key = None if slot is None else (self._worker, slot)
        return _Parcel(_receive, (self._inbox, key, len(memory), handle, packed.skeleton, spans))


def _receive(
    inbox: int, key: tuple[int, int] | None, size: int, handle: Any, skeleton: bytes, spans: list[Span]
) -> Any:
    blocks = _inboxes[inbox].blocks
    if handle is None and key is not None:
        block = blocks[key]
    else:
        block = SharedBlock(size, handle)
        block.close_descriptor()
        if key is not None:
            blocks[key] = block
    loan = block.view()
    weakref.finalize(loan.obj, _give_back, block, os.getpid()).atexit = False
    views = (loan[start:end] for start, end in spans)
    return unpack(skeleton, [view if len(view) >= _BORROW_FROM_BYTES else bytearray(view) for view in views])


def _give_back(block: SharedBlock, borrower_pid: int) -> None:
    if os.getpid() == borrower_pid:  # a forked child dropping its copy says nothing about ours
        block.view()[0] = 0
