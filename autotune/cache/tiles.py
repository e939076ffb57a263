"""Slices of an array that a library holds in compressed chunks, put together from kept tiles."""

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from autotune.cache.parts import Parts, serving
from autotune.dataset.contents import MISSING

# A hit reads whole pieces. At this size, copying one costs about as much as looking it up.
PIECE_BYTES = 1 << 18
# Each worker may hold this much while it inflates.
_MOST_CHUNK_BYTES = 1 << 29

Shape = tuple[int, ...]


class NotKept(Exception):
    """The library must do the read."""


class _Overlap(NamedTuple):
    """What a selection takes of one tile, along one axis."""

    corner: int
    within: int | slice
    target: slice | None  # in the result, which has no axis for a single index


def joined(chunks: Shape, shape: Shape, dtype: Any) -> Shape:
    """Return a multiple of small chunks that is worth a look-up."""
    lengths = list(chunks)
    for axis in reversed(range(len(shape))):
        while lengths[axis] < shape[axis] and 8 * math.prod(lengths) * dtype.itemsize <= PIECE_BYTES:
            lengths[axis] *= 2
    return tuple(lengths)


@dataclass
class Tiles:
    """One read of an array. A chunk that is missing is inflated, and kept in tiles along its first axis."""

    parts: Parts
    shape: Shape
    chunks: Shape
    dtype: Any
    read: Callable[[tuple[slice, ...]], Any]  # as the library does
    key_at: Callable[[Shape], bytes]  # of all that the chunk at this corner is made from
    _is_new: bool = False

    def select(self, selection: Any, make: Callable[[], Any]) -> Any:
        """Return what `make` would."""
        is_plain = self.dtype.kind in "iuf" and self.dtype.isnative and not self.dtype.metadata
        if not is_plain or self._chunk_bytes > _MOST_CHUNK_BYTES or not (axes := _per_axis(selection, self.shape)):
            return make()
        size = math.prod(len(one) for one in axes if isinstance(one, range))
        if self.parts.keeps_only_slices and size >= math.prod(self.chunks):
            return make()
        with contextlib.suppress(NotKept):
            values = self._assemble(axes)
            return values if self._is_new else self.parts.checked(values, make)
        self.parts.survey.misses += 1
        return make()

    @property
    def _chunk_bytes(self) -> int:
        return int(math.prod(self.chunks) * self.dtype.itemsize)

    def _assemble(self, axes: list[int | range]) -> Any:
        rows = self.chunks[0]
        height = max(1, min(rows, PIECE_BYTES * rows // self._chunk_bytes))
        while rows % height:
            height -= 1
        values = sys.modules["numpy"].empty([len(one) for one in axes if isinstance(one, range)], self.dtype)
        for overlaps in itertools.product(*map(_overlaps, axes, (height, *self.chunks[1:]))):
            tile = self._tile(tuple(one.corner for one in overlaps), height)
            values[tuple(one.target for one in overlaps if one.target)] = tile[tuple(one.within for one in overlaps)]
        return values

    def _tile(self, corner: Shape, height: int) -> Any:
        parts, row = self.parts, corner[0] % self.chunks[0]
        corner = (corner[0] - row, *corner[1:])
        source = self.key_at(corner)

        def key_of_row(first: int) -> bytes:
            return source + ascii((corner, first, height, self.chunks)).encode()

        if (tile := parts.get(key_of_row(row))) is not MISSING:
            return tile
        if not parts.store.has_room(self._chunk_bytes):
            raise NotKept
        try:
            with serving(None):
                chunk = self.read(tuple(slice(at, at + length) for at, length in zip(corner, self.chunks, strict=True)))
        except Exception:  # the damage may lie outside what is asked for
            raise NotKept from None
        if self.key_at(corner) != source:
            raise NotKept
        self._is_new = True
        parts.survey.misses += 1
        for first in range(0, len(chunk), height):
            parts.survey.kept_bytes += parts.note(key_of_row(first), chunk[first : first + height])
        return chunk[row : row + height]


def _overlaps(wanted: int | range, length: int) -> Iterator[_Overlap]:
    if isinstance(wanted, int):
        yield _Overlap(wanted - wanted % length, wanted % length, None)
        return
    done = 0
    while rest := wanted[done:]:
        corner = rest[0] - rest[0] % length
        within = range(rest[0] - corner, min(length, rest.stop - corner), rest.step)
        yield _Overlap(corner, slice(within.start, within.stop, within.step), slice(done, done + len(within)))
        done += len(within)


def _per_axis(selection: Any, shape: Shape) -> list[int | range] | None:
    """Return what is taken along each axis. None for a single number, for nothing, and for all but plain slices."""
    indices = list(selection) if type(selection) is tuple else [selection]
    gaps = [at for at, one in enumerate(indices) if one is Ellipsis]
    if len(gaps) > 1 or len(indices) > len(shape):
        return None
    gap = gaps[0] if gaps else len(indices)
    indices[gap : gap + 1] = [slice(None)] * (len(shape) - len(indices) + len(gaps))
    if not all(type(one) in (int, slice) or isinstance(one, sys.modules["numpy"].integer) for one in indices):
        return None
    try:
        axes: list[int | range] = [range(length)[one] for length, one in zip(shape, indices, strict=True)]
    except (IndexError, TypeError, ValueError):
        return None
    ranges = [one for one in axes if isinstance(one, range)]
    if not ranges or not all(one and one.step > 0 for one in ranges):
        return None
    return axes
