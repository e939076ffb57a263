"""Stretches of memory that several tensors or arrays view. Each travels once, so an edit still reaches them all."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from autotune.dataset.raw import bytes_at, extent

# A region begins at a multiple of the largest element's size, which is never on an earlier page.
_ELEMENT_BYTES = 16
# Beyond this, the views are of the dataset's own table, which must not travel with every batch.
_MOST_BYTES_A_VIEWED_BYTE = 1024


class _Region(NamedTuple):
    """The addresses that its parts cover, and a tensor of those bytes."""

    span: range
    whole: torch.Tensor


class Regions:
    """Those in which some of the given parts overlap."""

    def __init__(self, parts: Iterable[Any], *, by_storage: bool) -> None:
        """With `by_storage`, only the tensors of one storage are tied, as in a batch from torch's own workers."""
        self._by_storage = by_storage
        kin: defaultdict[int, list[Any]] = defaultdict(list)
        for part in parts:
            if not by_storage or isinstance(part, torch.Tensor):
                kin[self._key(part)].append(part)
        self._regions = {key: list(_regions_of(same)) for key, same in kin.items() if len(same) > 1}

    def __bool__(self) -> bool:
        return any(self._regions.values())

    def whole_of(self, part: Any) -> torch.Tensor | None:
        """Return the bytes of the region that it lies in."""
        if self._by_storage and not isinstance(part, torch.Tensor):
            return None
        regions, span = self._regions.get(self._key(part), []), extent(part)
        at = bisect.bisect_right(regions, span.start, key=lambda one: one.span.start)
        if at and span.stop <= regions[at - 1].span.stop:
            return regions[at - 1].whole
        return None

    def _key(self, part: Any) -> int:
        if self._by_storage:
            return int(part.untyped_storage()._cdata)
        return 0


def _regions_of(parts: list[Any]) -> Iterator[_Region]:
    for span, members in _overlapping(parts):
        if len(members) > 1 and len(span) <= _MOST_BYTES_A_VIEWED_BYTE * sum(one.nbytes for one in members):
            start = span.start - span.start % _ELEMENT_BYTES
            yield _Region(span, torch.frombuffer(bytes_at(start, span.stop - start, members), dtype=torch.uint8))


def _overlapping(parts: list[Any]) -> list[tuple[range, list[Any]]]:
    """Return them in groups, each with the addresses that it covers."""
    groups: list[tuple[range, list[Any]]] = []
    for span, part in sorted(((extent(one), one) for one in parts), key=lambda pair: pair[0].start):
        if groups and span.start < groups[-1][0].stop:
            covered, members = groups.pop()
            members.append(part)
            groups.append((range(covered.start, max(covered.stop, span.stop)), members))
        else:
            groups.append((span, [part]))
    return groups
