"""Reaching every tensor in a batch, whatever holds it."""

import copy
import enum
import types
import weakref
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import Dataset

from autotune.dataset.contents import attributes_of
from autotune.dataset.raw import is_array, overlap

# A batch may refer to these, but their tensors are not part of it.
_OPAQUE = (str, bytes, int, float, type, enum.Enum, types.ModuleType, types.FunctionType, torch.nn.Module, Dataset)


def map_tensors(
    batch: Any,
    change: Callable[[torch.Tensor], torch.Tensor],
    own_way: Callable[[Any], Any] | None = None,
    *,
    copy_containers: bool = False,
) -> Any:
    """Return `batch` with each tensor changed, in copies of the containers that hold one. Types are kept.

    `own_way` is offered each container first, and answers NotImplemented to decline it.
    """
    mapper = _Mapper(change, own_way, copy_containers)
    mapped = mapper.visit(batch)
    mapper.redirect_back_references()
    return mapped


@dataclass
class _Mapper:
    """One walk of a batch.

    A closure that called itself would be a cycle, and hold both batches until a garbage collection.
    """

    change: Callable[[torch.Tensor], torch.Tensor]
    own_way: Callable[[Any], Any] | None
    copy_containers: bool
    done: dict[int, tuple[Any, Any]] = field(default_factory=dict)

    def visit(self, value: Any) -> Any:
        if value is None or isinstance(value, _OPAQUE):
            return value
        if id(value) not in self.done:
            self.done[id(value)] = value, value  # a cycle ends at the original
            if isinstance(value, torch.Tensor):
                result = self.change(value)
            elif self.own_way is None or (result := self.own_way(value)) is NotImplemented:
                result = _rebuilt(value, self.visit, always=self.copy_containers)
            self.done[id(value)] = value, result
        return self.done[id(value)][1]

    def redirect_back_references(self) -> None:
        """Make a part that refers to its whole, as PyG's stores do, refer to the whole's copy."""
        for original, clone in self.done.values():
            if clone is original or type(clone) in (list, tuple, dict) or isinstance(clone, torch.Tensor):
                continue
            for name, attribute in attributes_of(clone).items():
                if type(attribute) is weakref.ref:
                    if (copied := self._copy_of(attribute())) is not attribute():
                        object.__setattr__(clone, name, weakref.ref(copied))
                elif (copied := self._copy_of(attribute)) is not attribute:
                    object.__setattr__(clone, name, copied)

    def _copy_of(self, value: Any) -> Any:
        return self.done.get(id(value), (value, value))[1]


def tensors_in(batch: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(batch, note)
    return found


def has_tied_parts(batch: Any) -> bool:
    """Whether an edit of one of its tensors or arrays would reach another."""
    parts: list[Any] = []

    def note(part: Any) -> Any:
        parts.append(part)
        return part

    map_tensors(batch, note, lambda value: note(value) if is_array(value) else NotImplemented)
    return overlap(parts)


def _rebuilt(value: Any, visit: Callable[[Any], Any], *, always: bool) -> Any:
    if isinstance(value, list | tuple | deque):
        items = [visit(item) for item in value]
        if not always and all(new is old for new, old in zip(items, value, strict=True)):
            return value
        if isinstance(value, tuple):
            return getattr(value, "_make", type(value))(items)
        sequence = copy.copy(value)
        sequence.clear()
        sequence.extend(items)
        return sequence

    def changes(pairs: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key: new for key, old in pairs.items() if (new := visit(old)) is not old}

    if isinstance(value, dict):
        entries = changes(value)
    elif isinstance(value, types.MappingProxyType):
        return types.MappingProxyType({**value, **changes(value)})
    else:
        entries = {}  # other mappings keep their entries in an attribute
    attributes = changes(attributes_of(value))
    if not (entries or attributes or (always and isinstance(value, MutableMapping))):
        return value
    clone = _shallow_copy(value)
    for key, entry in entries.items():
        clone[key] = entry
    _set_attributes(clone, attributes)
    return clone


def _set_attributes(value: Any, attributes: Mapping[str, Any]) -> None:
    """Set them past frozen dataclasses, and past properties of the same name."""
    for name, attribute in attributes.items():
        if isinstance(getattr(type(value), name, None), types.MemberDescriptorType):
            object.__setattr__(value, name, attribute)
        else:
            object.__getattribute__(value, "__dict__")[name] = attribute


def _shallow_copy(value: Any) -> Any:
    try:
        return copy.copy(value)
    except (KeyError, RecursionError):  # an attribute-style dictionary or proxy with a careless __getattr__
        kind: Any = type(value)
        clone = kind.__new__(kind)
        if isinstance(value, dict):
            dict.update(clone, value)
        _set_attributes(clone, attributes_of(value))
        return clone
