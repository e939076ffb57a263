"""Taking a batch of small samples in one call a field, where the dataset only indexes tensors or arrays."""

import array
import sys
import types
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset, default_collate
from torch.utils.data._utils import collate
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from autotune.dataset.fetching import Fetch, Ticket
from autotune.dataset.indexing import Index, Path, Row, sample_of

# Beyond this, copying a row outweighs the calls that gathering saves.
_MOST_ROW_BYTES = 16_384
# Stacking rows of more dimensions can give the channels-last layout.
_MOST_DIMENSIONS = 4
# NumPy's codes for the types that default_collate keeps, for both rows and scalars.
_DTYPES = "?Bbhilqefd"
_USUAL_WAYS = {kind: way for kind, way in collate.default_collate_fn_map.items() if way in vars(collate).values()}


class NotGatherable(Exception):
    """Only torch's own way is known to give this batch."""


class Gatherer:
    """A quicker way than `plain` to the same batches, for one epoch in the trainer's process.

    Each batch looks at the dataset anew, so the loop may swap or edit anything. That runs none of the user's code.
    """

    def __init__(self, plain: Fetch) -> None:
        self._plain = plain
        fetcher: Any = getattr(plain, "__self__", None)
        self._fetcher = fetcher
        is_torchs = type(fetcher) is _MapDatasetFetcher
        self._is_possible = is_torchs and fetcher.auto_collation and fetcher.collate_fn is default_collate

    def gathered(self, ticket: Ticket) -> Any:
        """Return the batch, which has drawn no random number, or None."""
        if not self._is_possible:
            return None
        try:
            return gather(self._fetcher.dataset, ticket)
        except Exception:  # such as a bad index, for which torch's way has its own words
            self._is_possible = False
            return None

    def fetch(self, ticket: Ticket) -> Any:
        """Return the batch, or raise, as `plain` would."""
        if (batch := self.gathered(ticket)) is not None:
            return batch
        return self._plain(ticket)


def gather(dataset: Any, indices: Ticket) -> Any:
    """Return what `default_collate` makes of those samples, or raise."""
    _require(type(indices) is list and _is_torch_as_usual())
    while _is_torchs(dataset, Subset, "__getitem__") and _is_torchs(dataset, Subset, "__getitems__"):
        chosen = _attribute(dataset, "indices")
        _require(_are_integers(indices) and (type(chosen) in (list, tuple, range) or _is_plain_array(chosen)))
        dataset, indices = _attribute(dataset, "dataset"), [chosen[index] for index in indices]
    _require(_are_integers(indices))
    positions = torch.frombuffer(array.array("q", indices), dtype=torch.int64)
    kind: Any = type(dataset)
    if kind is torch.Tensor or _is_plain_array(dataset):
        return _rows(dataset, indices, positions)
    _require(not (hasattr(kind, "__getattr__") or hasattr(kind, "__getitems__")))
    _require(kind.__getattribute__ is object.__getattribute__ and "__getitems__" not in vars(dataset))
    if _is_torchs(dataset, TensorDataset, "__getitem__"):
        columns = _attribute(dataset, "tensors")
        _require(type(columns) in (tuple, list))
        return [_rows(column, indices, positions) for column in columns]
    method = next(vars(base)["__getitem__"] for base in kind.__mro__ if "__getitem__" in vars(base))
    _require(type(method) is types.FunctionType)
    return _filled(sample_of(method.__code__), dataset, indices, positions)


def _filled(sample: Any, dataset: Any, indices: list[int], positions: torch.Tensor) -> Any:
    if type(sample) is Row:
        return _rows(_follow(dataset, sample.path), indices, positions)
    if type(sample) is list:
        return [_filled(one, dataset, indices, positions) for one in sample]
    if type(sample) is dict:
        return {key: _filled(one, dataset, indices, positions) for key, one in sample.items()}
    _require(sample is Index)
    return default_collate(indices)


def _rows(column: Any, indices: list[int], positions: torch.Tensor) -> Any:
    if type(column) is list:
        numbers = [column[index] for index in indices]
        _require(set(map(type, numbers)) <= {int, float, bool})
        return default_collate(numbers)
    _require(type(column) is torch.Tensor or _is_plain_array(column))
    _require(0 < column.ndim <= _MOST_DIMENSIONS and 0 < column.nbytes <= _MOST_ROW_BYTES * column.shape[0])
    if type(column) is torch.Tensor:
        is_special = column.requires_grad or column.is_quantized or column.is_complex() or column.is_neg()
        _require(column.is_cpu and column.layout is torch.strided and not is_special)
        return torch.index_select(column, 0, positions)
    # Torch refuses rows with odd strides.
    _require(all(stride >= 0 and not stride % column.itemsize for stride in column.strides))
    return torch.from_numpy(column[indices]).clone(memory_format=torch.contiguous_format)


def _follow(holder: Any, path: Path) -> Any:
    for key, is_attribute in path:
        if is_attribute:
            holder = _attribute(holder, str(key))
        else:
            _require(type(holder) in (dict, list, tuple))
            holder = holder[key]
    return holder


def _attribute(holder: Any, name: str) -> Any:
    """Return one that the object simply stores."""
    kind: Any = type(holder)
    _require(kind.__getattribute__ is object.__getattribute__ and not any(name in vars(one) for one in kind.__mro__))
    return vars(holder)[name]


def _is_torchs(dataset: Any, base: type, name: str) -> bool:
    method = getattr(type(dataset), name, None)
    if method is not getattr(base, name) or name in vars(dataset):
        return False
    return getattr(method, "__globals__", None) is vars(sys.modules[base.__module__])  # the script may have patched it


def _is_torch_as_usual() -> bool:
    """A mode, such as a default device, would see other calls, and the user may have registered ways to collate."""
    if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack() or torch.is_autocast_enabled("cpu"):
        return False
    return collate.default_collate_fn_map == _USUAL_WAYS


def _are_integers(indices: list[Any]) -> bool:
    numpy = sys.modules.get("numpy")
    return set(map(type, indices)) <= {int, getattr(numpy, "int64", int)}


def _is_plain_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and type(value) is numpy.ndarray and value.dtype.isnative and value.dtype.char in _DTYPES


def _require(condition: object) -> None:
    if not condition:
        raise NotGatherable
