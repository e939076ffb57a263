"""Handing batches from a worker to the trainer through reused shared buffers.

A buffer's first byte says whose it is. The worker lends it; the trainer's process frees it when the last tensor,
array or view in it dies. The buffers are pageable, and a copy from pageable memory to a CUDA device has read its
source by the time it returns, so no copy can outlast them either.
"""

import ctypes
import os
import weakref
from dataclasses import dataclass
from typing import Any

from autotune.dataset.raw import bytes_at
from autotune.handover.packing import ALIGNMENT, Packed, Span, aligned, pack, unpack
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


@dataclass
class _Draft:
    """The buffer that the next batch is being built in."""

    slot: int
    end: int = ALIGNMENT


class Outbox:
    """One worker's side of the hand-over."""

    def __init__(self) -> None:
        self._buffers: dict[int, memoryview] = {}
        self._draft: _Draft | None = None
        self._last_bytes = 0
        # The slot of each reservation that something in this process still points into.
        self._reserved: list[tuple[int, weakref.ref[Any]]] = []

    def reserve(self, size: int) -> memoryview | None:
        """Return memory for a part of the next batch, which then needs no copy. None if that would not pay or fit."""
        if size < _BORROW_FROM_BYTES:
            return None
        if self._draft is None:
            if (slot := self._free_slot(ALIGNMENT + max(size, self._last_bytes))) is None:
                return None
            self._draft = _Draft(slot)
        draft, buffer = self._draft, self._buffers[self._draft.slot]
        if draft.end + size > len(buffer):
            return None
        memory = bytes_at(_address(buffer) + draft.end, size, buffer)
        self._reserved.append((draft.slot, weakref.ref(memory.obj)))
        draft.end += aligned(size)
        return memory

    def send(self, batch: Any, most_buffers: int, *, like_torch: bool = False) -> tuple[Parcel, SharedBlock | None]:
        draft, self._draft = self._draft, None
        packed = pack(batch, for_one_reader=True, like_torch=like_torch)
        self._last_bytes = packed.buffer_bytes
        if draft and (spans := _finish(packed, self._buffers[draft.slot], draft.end)):
            return Parcel(packed.skeleton, spans, slot=draft.slot), None
        if packed.buffer_bytes > _INLINE_BYTES:
            try:
                return self._send_shared(packed, most_buffers)
            except (OSError, RuntimeError):  # out of shared memory or descriptors: slower, but it arrives
                pass
        return Parcel(packed.skeleton, [], [bytearray(buffer) for buffer in packed.buffers]), None

    def _send_shared(self, packed: Packed, most_buffers: int) -> tuple[Parcel, SharedBlock | None]:
        needed = ALIGNMENT + packed.buffer_bytes
        if (slot := self._free_slot(needed)) is not None:
            return Parcel(packed.skeleton, _lend(packed, self._buffers[slot]), slot=slot), None
        unused = [slot for slot, buffer in self._buffers.items() if buffer[0] != _LENT]
        if not unused and len(self._buffers) >= most_buffers:
            # With every buffer held by the caller, this batch gets memory of its own, as with torch.
            block = SharedBlock(needed)
            return Parcel(packed.skeleton, _lend(packed, block.view()), new_bytes=block.size), block
        slot, block = min(unused, default=len(self._buffers)), SharedBlock(int(needed * _GROWTH))
        self._buffers[slot] = block.view()
        return Parcel(packed.skeleton, _lend(packed, self._buffers[slot]), slot=slot, new_bytes=block.size), block

    def _free_slot(self, size: int) -> int | None:
        self._reserved = [(slot, memory) for slot, memory in self._reserved if memory() is not None]
        in_use = {slot for slot, _ in self._reserved}
        for slot, buffer in self._buffers.items():
            if buffer[0] == _FREE and len(buffer) >= size and slot not in in_use:
                return slot
        return None


def _finish(packed: Packed, buffer: memoryview, end: int) -> list[Span] | None:
    """Lend a buffer that holds some parts already, up to `end`. None if the others do not fit behind them."""
    spans = []
    for part in packed.buffers:
        if part and not part.readonly and 0 < (start := _address(part) - _address(buffer)) < len(buffer):
            spans.append((start, start + len(part)))
        elif end + len(part) <= len(buffer):
            buffer[end : end + len(part)] = part
            spans.append((end, end + len(part)))
            end += aligned(len(part))
        else:
            return None
    if spans:
        buffer[0] = _LENT
    return spans


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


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
