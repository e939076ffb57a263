"""How the HDF5 dataset that a stack is reading is stored."""

import math
from typing import Any, NamedTuple

from autotune.profiler.blame import Stack, module_of

_CHUNKED = 2
_SHUFFLE_AND_CHECKSUM = (2, 3)  # the filters that do not compress


class Layout(NamedTuple):
    """The storage of a chunked dataset."""

    chunk: tuple[int, ...]
    is_compressed: bool
    is_chunk_too_large: bool  # the read uses under half of one


class Read(NamedTuple):
    """A call of h5py's `Dataset.__getitem__`."""

    dataset_id: Any
    index: Any

    def layout(self) -> Layout | None:
        """This waits for h5py's lock. It goes through the low-level interface, which caches nothing."""
        properties = self.dataset_id.get_create_plist()
        if properties.get_layout() != _CHUNKED:
            return None
        chunk = properties.get_chunk()
        filters = [properties.get_filter(at)[0] for at in range(properties.get_nfilters())]
        is_compressed = any(one not in _SHUFFLE_AND_CHECKSUM for one in filters)
        return Layout(chunk, is_compressed, _used_share(self.index, chunk) < 0.5)


def read_in(stack: Stack) -> Read | None:
    frame = stack[-1][0]
    if frame.f_code.co_name != "__getitem__" or module_of(frame) != "h5py._hl.dataset":
        return None
    variables = frame.f_locals
    return Read(variables["self"].__dict__["_id"], variables["args"])


def _used_share(index: Any, chunk: tuple[int, ...]) -> float:
    """Return the most of a chunk that the index can select."""
    if type(index) is not tuple:
        index = (index,)
    counts: list[float] = []
    for one in index:
        if one is Ellipsis:
            counts += [math.inf] * (len(chunk) - len(index) + 1)
        else:
            counts.append(_count(one))
    return math.prod(min(1, count / size) for count, size in zip(counts, chunk, strict=False))


def _count(index: Any) -> float:
    if type(index) is slice:
        if index.stop is None or index.stop <= (index.start or 0):
            return math.inf
        return int(index.stop - (index.start or 0))
    if type(index) is str:  # a field
        return math.inf
    if type(index) is list:
        return len(index)
    return math.prod(getattr(index, "shape", ()))
