"""Handing batches from a worker to the trainer through reused shared buffers.

A buffer's first byte says whose it is. The worker lends it; the trainer's process frees it when the last tensor,
array or view in it dies. The buffers are pageable, and a copy from pageable memory to a CUDA device has read its
source by the time it returns, so no copy can outlast them either.
"""

import os
import weakref
from dataclasses import dataclass
from typing import Any

from autotune.handover.packing import ALIGNMENT, Packed, Span, pack, unpack
from autotune.handover.shared import SharedBlock

# A buffer that was lent when the trainer forked is given up: the child may read it for as long as it likes.
_FREE, _LENT, _GIVEN_UP = range(3)
# A batch this small goes through the pipe in one write.
_INLINE_BYTES = 16_384
# Smaller tensors are copied out on arrival, so that keeping the labels does not hold the images' buffer.
_BORROW_FROM_BYTES = 131_072
# Room to grow, so that ragged batches soon stop needing new buffers.
_GROWTH = 1.25

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


@dataclass(frozen=True)
class Parcel:
    """What goes through the pipe for one batch: its pickle, and its buffers or where they lie."""

    skeleton: bytes
    spans: list[Span]
    inline: list[bytearray] | None = None
    slot: int | None = None  # None for memory that serves this batch alone
    new_bytes: int = 0  # the size of the block that comes with it, if one does


class Outbox:
    """One worker's side of the hand-over."""

    def __init__(self) -> None:
        self._buffers: dict[int, memoryview] = {}

    def send(self, batch: Any, most_buffers: int) -> tuple[Parcel, SharedBlock | None]:
        packed = pack(batch, for_one_reader=True)
        if packed.buffer_bytes > _INLINE_BYTES:
            try:
                return self._send_shared(packed, most_buffers)
            except (OSError, RuntimeError):  # out of shared memory or descriptors: slower, but it arrives
                pass
        return Parcel(packed.skeleton, [], [bytearray(buffer) for buffer in packed.buffers]), None

    def _send_shared(self, packed: Packed, most_buffers: int) -> tuple[Parcel, SharedBlock | None]:
        needed = ALIGNMENT + packed.buffer_bytes
        for slot, buffer in self._buffers.items():
            if buffer[0] == _FREE and len(buffer) >= needed:
                return Parcel(packed.skeleton, _lend(packed, buffer), slot=slot), None
        unused = [slot for slot, buffer in self._buffers.items() if buffer[0] != _LENT]
        if not unused and len(self._buffers) >= most_buffers:
            # With every buffer held by the caller, this batch gets memory of its own, as with torch.
            block = SharedBlock(needed)
            return Parcel(packed.skeleton, _lend(packed, block.view()), new_bytes=block.size), block
        slot, block = min(unused, default=len(self._buffers)), SharedBlock(int(needed * _GROWTH))
        self._buffers[slot] = block.view()
        return Parcel(packed.skeleton, _lend(packed, self._buffers[slot]), slot=slot, new_bytes=block.size), block


def _lend(packed: Packed, buffer: memoryview) -> list[Span]:
    spans = packed.write(buffer, ALIGNMENT)
    buffer[0] = _LENT
    return spans


class Inbox:
    """The trainer's side of the hand-over, for one worker."""

    def __init__(self) -> None:
        self._blocks: dict[int | None, SharedBlock] = {}

    def open(self, parcel: Parcel, handle: Any) -> Any:
        if parcel.inline is not None:
            return unpack(parcel.skeleton, parcel.inline)
        if parcel.new_bytes:
            block = SharedBlock(parcel.new_bytes, handle)
            block.close_descriptor()
        else:
            block = self._blocks[parcel.slot]
        least = block.size  # a loop that keeps every batch must not run the process out of mappings
        if parcel.slot is not None:
            self._blocks[parcel.slot], least = block, _BORROW_FROM_BYTES
        loan = block.view()
        weakref.finalize(loan.obj, _give_back, block, os.getpid(), _forks).atexit = False
        views = (loan[start:end] for start, end in parcel.spans)
        return unpack(parcel.skeleton, [view if len(view) >= least else bytearray(view) for view in views])


def _give_back(block: SharedBlock, borrower_pid: int, forks: int) -> None:
    if os.getpid() == borrower_pid:  # a forked child dropping its copy says nothing about ours
        block.view()[0] = _FREE if forks == _forks else _GIVEN_UP
